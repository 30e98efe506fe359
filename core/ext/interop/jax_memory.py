"""Running a function of tensors on JAX's memory: on concrete arrays, or on XLA's buffers as a custom call."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from ext import dtypes, ops
from ext.backend import lookup
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import memory
from ext.dispatch.memory import Borrowed, ReadOnly
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import ShapeError
from ext.interop import sharing, xla_ffi
from ext.interop.dlpack import from_dlpack
from ext.interop.programs import Function, Tensors

#: For each of JAX's platforms, XLA's name for it and DLPack's.
PLATFORMS = {"cpu": ("cpu", sharing.HOST), "cuda": ("CUDA", sharing.CUDA), "rocm": ("ROCM", sharing.ROCM)}
_TARGET = "ext"
_numbers = itertools.count()
_calls: dict[int, _CustomCall] = {}


def layout_of(array: Any) -> Layout:
    """The layout of an array or an abstract value."""
    return Layout.of(tuple(array.shape), dtypes.as_dtype(array.dtype))


def _results(name: str, function: Function, tensors: Tensors, layouts: Sequence[Layout], where: Device | None) -> Any:
    """The function's results, in the dtypes that JAX expects and on the arguments' device."""
    home = tensors[0].device
    found = function(tensors if where in (None, home) else [x.to(where) for x in tensors])
    shapes, expected = [x.shape for x in found], [layout.shape for layout in layouts]
    if shapes != expected:
        raise ShapeError(f"{name}: its results have the shapes {shapes}, and had {expected} when JAX traced it")
    cast = (x if x.dtype is layout.dtype else ops.astype(x, layout.dtype) for x, layout in zip(found, layouts))
    return [x if x.device is home else x.to(home) for x in cast]


def on_arrays(name: str, function: Function, arrays: Sequence[Any], likes: Sequence[Any], where: Device | None) -> Any:
    """Call a function on concrete arrays, through DLPack."""
    tensors = [from_dlpack(array) for array in arrays]
    taken, found = {x._storage for x in tensors}, []
    for x in _results(name, function, tensors, list(map(layout_of, likes)), where):
        # JAX's arrays are immutable and contiguous, and an argument may be donated later. So a view of one is copied.
        x = x if x._layout.contiguous and x._storage not in taken else ops.asarray(x, copy=True)
        taken.add(x._storage)
        found.append(jax.dlpack.from_dlpack(x, device=arrays[0].device))
    return found


class _CustomCall:
    """One call in a compiled computation. It learns which allocations become results, and gives them XLA's buffers."""

    def __init__(self, name: str, function: Function, given: Any, made: Any, where: Device | None, kind: int) -> None:
        self._name, self._function, self._where = name, function, where
        self._device_name = functools.cache(lambda index: str(sharing.device_for((kind, index))))
        self._given, self._made = list(map(layout_of, given)), list(map(layout_of, made))
        #: The sizes that the latest call allocated, in order, each with the position of its result, if it became one.
        self._allocations: list[tuple[int, int | None]] = []

    def __call__(self, call: xla_ffi.CallFrame) -> None:
        index, stream = call.gpu or (0, None)
        device = lookup.device(self._device_name(index))
        with nullcontext() if stream is None else device.engine.use_stream(stream):
            tensors = [_over(device, ReadOnly, *each) for each in zip(call.arguments, self._given)]
            self._run(device, tensors, [_over(device, Borrowed, *each) for each in zip(call.results, self._made)])
            if device._check:  # no later read of ours would report a bad index, so do it now
                device._check()

    def _run(self, device: Device, tensors: Tensors, targets: Tensors) -> None:
        expected, sizes, ordinals = self._allocations, list[int](), dict[int, int]()
        lent: dict[int, weakref.ref[Storage]] = {}  # a tape counts the references to a storage

        def allocate(asked: Device, layout: Layout) -> Storage | None:
            nonlocal expected
            if asked is not device:
                return None
            size, position = expected[len(sizes)] if len(sizes) < len(expected) else (None, None)
            if size != layout.nbytes:
                expected, position = [], None
            if position is None or targets[position]._layout.offset:
                storage = Storage(device.engine.allocate(layout.nbytes))
            else:
                lent[position] = weakref.ref(storage := Storage(targets[position]._storage.buffer))
            ordinals[id(storage)] = len(sizes)
            sizes.append(layout.nbytes)
            return storage

        with memory.allocating_with(allocate):
            found = _results(self._name, self._function, tensors, self._made, self._where)
        whole = {n: x._storage for n, x in enumerate(found) if x._layout.contiguous and not x._layout.offset}
        written = {n for n, storage in whole.items() if n in lent and lent[n]() is storage}
        if len(written) == len(found):
            return
        for position in lent.keys() - written:
            if storage := lent[position]():  # it did not become that result, so it must move out of XLA's memory
                storage.buffer = ops.asarray(targets[position], copy=True)._storage.buffer
        for position, (x, target) in enumerate(zip(found, targets)):
            if position not in written:
                target[...] = DispatchTensor(device, x._storage, x._layout)
        became = {ordinals.get(id(storage)): position for position, storage in whole.items()}
        fitting = {n: p for n, p in became.items() if n is not None and sizes[n] == targets[p]._layout.nbytes}
        self._allocations = [(size, fitting.get(n)) for n, size in enumerate(sizes)]


def _over(device: Device, kind: type[Borrowed], address: int, layout: Layout) -> DispatchTensor:
    if not layout.size:
        return memory.allocate(device, layout)
    shift = address % 16
    shifted = Layout.of(layout.shape, layout.dtype, None, shift // layout.dtype.itemsize) if shift else layout
    return DispatchTensor(device, kind(device, range(address - shift, address + layout.nbytes), None), shifted)


@functools.cache
def _register(platform: str) -> Any:
    handler = xla_ffi.handler(lambda call: _calls[call.attribute](call), on_gpu=platform != "cpu")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform=PLATFORMS[platform][0])
    return handler


def lowered(name: str, function: Function, context: Any, operands: Any, where: Device | None, platform: str) -> Any:
    """Lower a function to a custom call. XLA does not say when it last runs, so the function is never freed."""
    _register(platform)
    number = next(_numbers)
    _calls[number] = _CustomCall(name, function, context.avals_in, context.avals_out, where, PLATFORMS[platform][1])
    return jax.ffi.ffi_lowering(_TARGET)(context, *operands, call=np.int64(number))
