"""An op as a JAX function: through DLPack on concrete arrays, and through a callback on the host in a computation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ext import dtypes, ops
from ext.backend import opened
from ext.backend.opened import Device
from ext.dispatch import trees
from ext.dispatch.tensor import DispatchTensor
from ext.errors import KindMismatch, Unsupported
from ext.interop import sharing
from ext.interop.dlpack import from_dlpack
from ext.interop.flat import Callee


def _through_ext(function: Callable[..., list[DispatchTensor]], likes: Any, arrays: Sequence[Any], device: Any) -> Any:
    """Call a function of tensors on arrays that may be traced. `likes` describes its results."""
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        home = [from_dlpack(array) for array in arrays]
        found = function(*(x if device is None else x.to(device) for x in home))
        own = (
            ops.astype(x, dtypes.as_dtype(like.dtype), copy=False).to(home[0].device) for x, like in zip(found, likes)
        )
        # JAX's arrays never change and have no gaps, so a view of an argument, which may be donated later, is copied.
        compact = (
            x
            if x._layout.contiguous and not any(x._storage is each._storage for each in home)
            else ops.asarray(x, copy=True)
            for x in own
        )
        return [jax.dlpack.from_dlpack(x) for x in compact]
    target = sharing.device_for((sharing.HOST, 0)) if device is None else opened.device(device)

    def on_host(*given: Any) -> list[Any]:
        found = function(*(ops.asarray(np.asarray(array), device=target) for array in given))
        return [x.numpy().astype(like.dtype, copy=False) for x, like in zip(found, likes)]

    return jax.pure_callback(on_host, likes, *arrays, vmap_method="sequential")


def wrap(caller: Callable[..., Any], device: Device | str | None) -> Callable[..., Any]:
    """See `ext.interop.to_jax`."""
    callee = Callee(caller)
    if callee.op.writes:
        raise Unsupported(f"{callee.op.name} writes in place, and JAX's arrays cannot change")
    foreign = (jax.Array, np.ndarray)

    def function(*args: Any, **kwargs: Any) -> Any:
        arrays = [jax.numpy.asarray(array) for array in trees.leaves((args, kwargs), foreign)]
        if not arrays:
            raise KindMismatch(f"{callee.op.name}: no argument is a JAX array, so nothing says where it runs")
        held = trees.leaves((args, kwargs), DispatchTensor)  # such as quantized weights, which say where it runs
        where = held[0].device if held and device is None else device

        def filled(tensors: Sequence[DispatchTensor], call: Any = (args, kwargs)) -> Any:
            given = iter(tensors)
            return trees.map_leaves(lambda _: next(given), call, foreign)

        def results(*tensors: DispatchTensor) -> list[DispatchTensor]:
            given, named = filled(tensors)
            return trees.leaves(caller(*given, **named), DispatchTensor)

        blank = [ops.empty(array.shape, dtype=array.dtype, device="meta") for array in arrays]
        given, named = filled(blank, trees.map_leaves(lambda x: x.to("meta"), (args, kwargs), DispatchTensor))
        sample = caller(*given, **named)
        samples = trees.leaves(sample, DispatchTensor)
        # JAX's dtypes have 32 bits, unless its 64-bit mode is on.
        likes = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype.dtype)) for x in samples]
        floats = [x.kind == "float" for x in samples]

        @jax.custom_vjp  # type: ignore[untyped-decorator]
        def run(*inputs: Any) -> Any:
            return _through_ext(results, likes, inputs, where)

        def forward(*inputs: Any) -> Any:
            values = [each.value for each in inputs]
            outputs = run(*values)
            wanted = {n: () for n, each in enumerate(inputs) if each.perturbed}  # keys are static, as leaves are not
            return outputs, (values, outputs * callee.keeps_result, wanted)

        def backward(kept: Any, cotangents: Any) -> Any:
            inputs, outputs, wanted = kept
            # JAX's cotangent of a complex number is the conjugate of our gradient.
            zero = jax.custom_derivatives.SymbolicZero
            grads = [
                jax.numpy.zeros(c.shape, c.dtype) if isinstance(c, zero) else c.conj()
                for c, f in zip(cotangents, floats)
                if f
            ]

            def shares(*tensors: DispatchTensor) -> list[DispatchTensor]:
                own, rest = tensors[: len(inputs)], iter(tensors[len(inputs) + len(outputs) :])
                results = tensors[len(inputs) : len(inputs) + len(outputs)]
                weights = [next(rest) if is_float else None for is_float in floats]
                return list(callee.pull_back(filled(own), [own[n] for n in wanted], results, weights))

            shapes = [jax.ShapeDtypeStruct(inputs[n].shape, inputs[n].dtype) for n in wanted]
            found = dict(zip(wanted, _through_ext(shares, shapes, [*inputs, *outputs, *grads], where)))
            return tuple(found[n].conj() if n in found else None for n in range(len(inputs)))

        run.defvjp(forward, backward, symbolic_zeros=True)
        outputs = iter(run(*arrays))
        return trees.map_leaves(lambda _: next(outputs), sample, DispatchTensor)

    return functools.wraps(caller, updated=())(function)
