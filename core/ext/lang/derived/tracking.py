"""A launch with tracked tensors: its autograd node, and how its outputs become tracked."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ext import late
from ext.autodiff import saving, writes
from ext.autodiff.calls import ResultNode
from ext.autodiff.graph import AutogradNode, attach
from ext.autodiff.saving import Saved
from ext.autodiff.transforms import vjp
from ext.autodiff.views import node_of
from ext.backend.device import Device
from ext.backend.layout import are_disjoint
from ext.compiler.derivatives.dataflow import reads_before_writing
from ext.compiler.derivatives.memories import RULE, Temp
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import NoGradient, TrackingMismatch
from ext.lang.derived.calls import KernelCall
from ext.lang.derived.gradients import Gradient, Run, Values
from ext.lang.frontend.context import compiling


def launch_tracked(call: KernelCall, run: Run) -> None:
    """Run a launch and record it for autodiff. `run` makes the untracked launches."""
    tensors, subject, device = call.tensors, call.origin.subject, call.device
    varying = tuple(k for k, tensor in enumerate(tensors) if tensor._node is not None)
    key = ("gradient", varying, *call.key)
    gradient = device.root._plans.get(key)
    if gradient is None or not gradient.kernels.source.context.guards.hold():
        gradient = device.root._plans.put(key, Gradient.of(call, varying))
    kernels, parents = gradient.kernels, [node_of(tensors[k]) for k in varying]
    if len({parent.checkpointing for parent in parents}) > 1:
        raise TrackingMismatch(f"{subject}: its tensors are tracked with different checkpointing; use one strategy")
    written = sorted(kernels.source.tensors.written)
    values = {k: tensor._untracked() for k, tensor in enumerate(tensors)}
    for k in _overwritten(call, gradient):
        values[k] = late.copy(values[k])
    node = _LaunchNode(parents, parents[0].layout, parents[0].checkpointing)
    node.gradient, node.numbers, node.device, node.run = gradient, call.numbers, device, run
    # A second derivative reruns the forward kernels, so it needs their inputs.
    again = (k for kernel in kernels.forward for k in kernel.operands if isinstance(k, int))
    read = kernels.needed.union(k for k in again if k not in written or k in kernels.reloaded)
    node.kept = {k: Saved(tensors[k]) for k in read}
    for k in written:
        if tensors[k].kind == "float":
            writes.prepare(subject, tensors[k], tensors[varying[0]])
        else:
            saving.preserve(tensors[k]._storage)
    if kernels.forward:
        left = gradient.forward(dict(values.items()), call.numbers, device, run)
        node.left = {temp: Saved(tensor) for temp, tensor in left.items()}
    else:
        node.left = {}
        run(call.on(list(values.values())))
    for k in written:
        if tensors[k].kind == "float":
            writes.record(tensors[k], ResultNode(node, tensors[k]._layout, k))


def _overwritten(call: KernelCall, gradient: Gradient) -> set[int]:
    """The inputs that overlap an output. The derived kernels assume that there is no overlap."""
    source, found = gradient.kernels.source, set[int]()
    if len({x._storage for x in call.tensors if x._storage.__class__ is Storage}) == len(call.tensors):
        return found
    for out, k in itertools.product(source.tensors.written, range(len(call.tensors))):
        if k == out or not _overlap(call.tensors[out], call.tensors[k]):
            continue
        with compiling(source.context):
            safe = k not in source.tensors.written and reads_before_writing(source.body, source.tensors, k, out)
        if not safe:
            names = " and ".join(call.roles()[each].name for each in sorted((k, out)))
            raise NoGradient(
                f"{call.origin.subject}: {names} overlap, so a gradient cannot tell which values it reads; "
                f"pass the tensor once as kl.InOut, pass a copy, {RULE}"
            )
        found.add(k)
    return found


def _overlap(a: DispatchTensor, b: DispatchTensor) -> bool:
    return not are_disjoint(a._layout, b._layout) if a._storage == b._storage else memory.may_overlap(a, b)


class _LaunchNode(AutogradNode):
    """A launch's autograd node. Its gradient is a dict, keyed by the position of each written tensor."""

    __slots__ = ("gradient", "numbers", "device", "run", "kept", "left")
    copyable = True

    gradient: Gradient
    numbers: Sequence[Any]
    device: Device
    run: Run
    kept: dict[int, Saved]
    left: dict[Temp, Saved]

    def restored(self, positions: Any, tracked: bool) -> dict[int, DispatchTensor]:
        """Some of the launch's tensors, as they were before it."""
        subject = f"{self.gradient.kernels.source.origin.subject}: an argument"
        return {k: self.kept[k].restore(subject, tracked) for k in positions}

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        kernels, seeds = self.gradient.kernels, {k: seed._untracked() for k, seed in gradient.items()}
        values: Values = {temp: saved.restore("a launch's scratch", False) for temp, saved in self.left.items()}
        values.update(self.restored(kernels.needed, False).items())
        shares = self.gradient.backward(values, seeds, self.numbers, self.device, self.run)
        if tracked and shares:
            node = _BackwardNode(self, gradient)
            if node.parents:
                shares = {k: attach(share, ResultNode(node, share._layout, k)) for k, share in shares.items()}
        return [shares.get(k) for k in kernels.varying]

    def again(self, tensors: Mapping[int, DispatchTensor], seeds: Mapping[int, DispatchTensor]) -> Any:
        """The gradients, as a differentiable function of the launch's tensors and the output gradients."""
        gradient, values = self.gradient, dict[int | Temp, DispatchTensor](tensors.items())
        own = dict(values)
        for k in gradient.kernels.source.tensors.written if gradient.kernels.forward else ():
            blank = late.zeros(gradient.layouts[k].shape, dtype=gradient.layouts[k].dtype, device=self.device)
            own[k] = late.asarray(tensors[k], copy=True) if k in tensors else blank
        values |= gradient.forward(own, self.numbers, self.device, self.run)
        return gradient.backward(values, seeds, self.numbers, self.device, self.run)


class _BackwardNode(AutogradNode):
    """The autograd node of a launch's backward pass. Its kernels are derived only if a second derivative is taken."""

    __slots__ = ("launch", "seeds", "inputs")

    def __init__(self, launch: _LaunchNode, seeds: Mapping[int, DispatchTensor]) -> None:
        self.launch, self.seeds = launch, {k: Saved(seed) for k, seed in seeds.items()}
        both = enumerate((launch.kept, self.seeds))
        nodes = {(side, k): saved.node for side, group in both for k, saved in group.items() if saved.node}
        super().__init__(list(nodes.values()), launch.layout, launch.checkpointing)
        self.inputs = list(nodes)

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        launch = self.launch
        seeds = {k: saved.restore("a launch's gradient", tracked) for k, saved in self.seeds.items()}
        sides = launch.restored(launch.kept, tracked), seeds
        chosen = list(itertools.compress(self.inputs, wanted))

        def shares(*given: DispatchTensor) -> list[DispatchTensor]:
            for (side, k), tensor in zip(chosen, given):
                sides[side][k] = tensor
            found = launch.again(*sides)
            return [found[k] for k in gradient]

        pullback = vjp(shares, *(sides[side][k] for side, k in chosen), checkpointing=self.checkpointing)[1]
        found = dict(zip(chosen, pullback(list(gradient.values()))))
        return [found.get(each) for each in self.inputs]
