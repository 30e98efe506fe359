"""The backward kernels of a launch, and the host code that runs them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ext import late
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.compiler import Properties, walk
from ext.compiler.blocks.host import Host
from ext.compiler.derivatives import blocks, threads
from ext.compiler.derivatives.memories import Temp
from ext.compiler.derivatives.scratch import Setting, piece_sizes
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.errors import ResourceLimit
from ext.lang.blocks.specialise import Blocks
from ext.lang.derived.calls import KernelCall
from ext.lang.derived.schedules import for_matmul
from ext.lang.derived.sources import Rewritten, Source, derived

#: A launch's tensors by position, and its scratch tensors.
Values: TypeAlias = dict[int | Temp, DispatchTensor]
Run: TypeAlias = Callable[[KernelCall], None]


class Kernels:
    """The derived kernels for one class of launch, and one choice of tensors that want a gradient."""

    def __init__(self, source: Source, varying: Sequence[int]) -> None:
        self.source, self.varying = source, varying
        context, origin = source.context, source.origin
        if source.trace and isinstance(origin.blocks, Blocks):
            given, steps = dict(origin.blocks.schedule.sizes), origin.blocks.start(source.trace).steps
            sizes = piece_sizes(source.body, steps, context.properties)
            sizes |= {dim.site: given[dim.name] for dim in steps if dim.site and dim.name in given}
            found = blocks.derive(
                source.body, varying, Setting(source.tensors, source.facts, context.properties, sizes, source.offset)
            )
        else:
            shape = threads.LaunchShape(context.extents, context.group, context.index, context.properties)
            found = threads.derive(source.body, source.tensors, varying, shape, source.facts)
        self.temps, self.passing, self.slabs = found.temps, found.passing, found.slabs
        #: Replaces the launch, to save values for the backward pass. Empty if the launch can run unchanged.
        self.forward = [Rewritten.of(source, "forward", body) for body in found.forward]
        self.backward = [Rewritten.of(source, f"backward{n or ''}", body) for n, body in enumerate(found.backward)]
        self.backward = [kernel for kernel in self.backward if kernel.written]
        self.multiplies = any(node.op == "dot" for body in found.backward for node in walk(body))
        #: The scratch tensors that the forward pass saves, and the tensors whose old values the backward pass reads.
        self.left = {each for kernel in self.forward for each in kernel.written if isinstance(each, Temp)}
        self.needed = {k for kernel in self.backward for k in kernel.operands if isinstance(k, int)}
        self.needed |= {temp.tensor for temp in self.temps if temp.kind == "copy" and temp.tensor is not None}
        #: The written tensors that the kernel also reads.
        self.reloaded = source.tensors.written & source.tensors.used_by(
            [n for n in walk(source.body) if n.op == "load"]
        )


class Gradient:
    """The derived kernels, bound to one launch's sizes. It holds no tensor."""

    def __init__(self, call: KernelCall, kernels: Kernels, host: Host) -> None:
        self.kernels, self._grid = kernels, call.origin.grid
        self.layouts = [tensor._layout for tensor in call.tensors]
        self._shapes = [layout.shape for layout in self.layouts]
        self._schedules: dict[Rewritten, Any] = {}
        if call.origin.blocks:
            properties = kernels.source.context.properties
            self._schedules = dict.fromkeys(kernels.forward, call.origin.blocks.schedule)
            self._schedules |= {kernel: for_matmul(kernel.body, host, properties) for kernel in kernels.backward}
        self.temps = {temp: self._layout_of(temp, host) for temp in kernels.temps}
        stop, width = map(host, kernels.slabs) if kernels.slabs else (1, 1)
        self.offsets = range(0, stop, width)
        #: The scratch tensors that the last slab fills only partly, and the part that it fills.
        last, self._ends = host.given(kernels.source.offset, self.offsets[-1]), dict[Temp, tuple[slice, ...]]()
        for temp, layout in self.temps.items() if kernels.slabs else ():
            if (shape := self._layout_of(temp, last).shape) != layout.shape:
                self._ends[temp] = tuple(map(slice, shape))

    @classmethod
    def of(cls, call: KernelCall, varying: tuple[int, ...], properties: Properties | None = None) -> Gradient:
        """The gradient for some of a launch's tensors, on its device or on a target with these properties."""
        return cls(call, *derived(call, ("gradient", varying), lambda source: Kernels(source, varying), properties))

    def _layout_of(self, temp: Temp, host: Host) -> Layout:
        own = None if temp.tensor is None else self.layouts[temp.tensor]
        shape = own.shape if own and temp.kind != "spread" else tuple(map(host, temp.shape))
        return Layout.of((*map(host, temp.parts), *shape), temp.dtype or own.dtype)  # type: ignore[union-attr]

    def call_of(
        self, kernel: Rewritten, values: Values, numbers: Sequence[Any], device: Device, offset: int = 0
    ) -> KernelCall:
        """The launch of one kernel. Missing scratch tensors are allocated, and added to `values`."""
        for temp in kernel.operands:
            if isinstance(temp, Temp) and temp not in values:
                layout = self.temps[temp]
                values[temp] = (_zeros if temp.zeroed else _padded if temp.kind == "scratch" else _empty)(
                    layout, device
                )
        if offset == self.offsets[-1] and self._ends:
            values = values | {temp: values[temp][part] for temp, part in self._ends.items() if temp in kernel.operands}
        schedule = self._schedules.get(kernel)
        return kernel.call(
            [values[each] for each in kernel.operands], numbers, self._shapes, self._grid, schedule, offset
        )

    def forward(self, values: Values, numbers: Sequence[Any], device: Device, run: Run) -> Values:
        """Run the forward kernels, and return what they save for the backward pass."""
        for kernel in self.kernels.forward:
            run(self.call_of(kernel, values, numbers, device))
        return {temp: values[temp] for temp in self.kernels.left}

    def backward(
        self, values: Values, seeds: Mapping[int, DispatchTensor], numbers: Sequence[Any], device: Device, run: Run
    ) -> dict[int, DispatchTensor]:
        """The inputs' gradients, given those of the written tensors. A missing gradient is zero."""
        kernels, shares = self.kernels, dict[int, DispatchTensor]()
        for temp in kernels.temps:
            if temp.kind == "seed":
                values[temp] = self._seed(temp, seeds.get(temp.tensor), device)  # type: ignore[arg-type]
            elif temp.kind == "copy":
                values[temp] = late.asarray(values[temp.tensor], copy=True)  # type: ignore[index]
        for offset, kernel in itertools.product(self.offsets, kernels.backward):
            try:
                run(self.call_of(kernel, values, numbers, device, offset))
            except ResourceLimit:  # it needs more memory than a plain matmul, so let the compiler choose the tiles
                if self._schedules.pop(kernel, None) is None:
                    raise
                run(self.call_of(kernel, values, numbers, device, offset))
        terms = [
            (temp.tensor, self._term(temp, values[temp])) for temp in kernels.temps if _ends(temp, values, kernels)
        ]
        for k in kernels.passing & seeds.keys():
            owners = next((temp for temp in kernels.left if (temp.kind, temp.tensor) == ("owners", k)), None)
            terms.append((k, seeds[k] if owners is None else late.where(values[owners] == 0, seeds[k], 0)))
        for position, term in terms:
            assert position is not None
            shares[position] = late.add(shares[position], term) if position in shares else term
        dtypes = {k: self.layouts[k].dtype for k in shares}
        return {k: x if x.dtype is dtypes[k] else late.astype(x, dtypes[k]) for k, x in shares.items()}

    def _seed(self, temp: Temp, given: DispatchTensor | None, device: Device) -> DispatchTensor:
        layout = self.temps[temp]
        if given is None:
            return _zeros(layout, device)
        if temp.result or (self.kernels.multiplies and given._layout.overlaps_itself):
            return late.astype(given, layout.dtype, copy=True)
        return given

    def _term(self, temp: Temp, value: DispatchTensor) -> Any:
        if temp.kind != "spread":
            return late.sum(value, axis=tuple(range(len(temp.parts)))) if temp.parts else value
        corner, shape = late.sum(value, axis=-1), self._shapes[temp.tensor]  # type: ignore[index]
        if corner.shape == shape:
            return corner
        whole, common = late.zeros(shape, dtype=value.dtype, device=value.device), map(min, shape, corner.shape)
        place = tuple(map(slice, common))
        whole[place] = corner[place]
        return whole


def _empty(layout: Layout, device: Device) -> DispatchTensor:
    return memory.allocate(device, layout)


def _padded(layout: Layout, device: Device) -> DispatchTensor:
    """Pad long rows to multiples of 16 bytes, which vectorised accesses and TMA need."""
    *rows, length = layout.shape or (0,)
    spare = -length % max(16 // layout.dtype.itemsize, 1) if rows and length > 64 else 0
    if not spare:
        return _empty(layout, device)
    whole = _empty(Layout.of((*rows, length + spare), layout.dtype), device)
    return memory.view(whole, layout.shape, whole.strides)


def _zeros(layout: Layout, device: Device) -> DispatchTensor:
    return late.full(layout.shape, 0, dtype=layout.dtype, device=device)


def _ends(temp: Temp, values: Values, kernels: Kernels) -> bool:
    return temp.result and temp in values and temp.tensor in kernels.varying
