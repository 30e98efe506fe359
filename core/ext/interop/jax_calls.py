"""An op's call from JAX, split into its arrays and a function of those."""

from __future__ import annotations

import itertools
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from ext import ops
from ext.backend import lookup
from ext.backend.device import Device
from ext.cache import Memo
from ext.dispatch import declare, trees
from ext.dispatch.schema import Schema
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.errors import InvalidArgument, KindMismatch
from ext.interop.programs import Described, Tensors, placed

_ARRAYS = (jax.Array, np.ndarray)
_FLOATS = frozenset({numbers.Real, numbers.Complex})
_ANY_NUMBER = 0.5  # the value of a traced number during shape inference


@attrs.frozen
class _Operand:
    """A placeholder for an array in a call."""

    position: int


class JaxCall:
    """An op's call without its arrays. The arrays at `numbers` represent Python floats."""

    def __init__(self, caller: Callable[..., Any], tree: Any, floats: list[int], device: Device | str | None) -> None:
        self.caller, self.name, self.numbers = caller, declare.op_of(caller).name, floats
        held = trees.leaves(tree, DispatchTensor)  # such as quantized weights, which decide the device
        self.where = lookup.device(device) if device is not None else held[0].device if held else None
        self.tapes: Memo[Any, Any] = Memo(64)
        self._tree = trees.map_leaves(weakref.ref, tree, DispatchTensor)
        self._held = {id(weakref.ref(x)) for x in held}
        self._samples: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return self.name

    def result(self, tensors: Tensors) -> Any:
        """What the op returns."""
        blank = tensors[0].device.backend == "meta"

        def filled(place: Any) -> Any:
            if isinstance(place, _Operand):
                x = tensors[place.position]
                return x if place.position not in self.numbers else _ANY_NUMBER if blank else float(x.item())
            if id(place) not in self._held:
                return place
            if place() is None:
                raise InvalidArgument(
                    f"{self.name}: an ext tensor among its arguments no longer exists; keep a reference"
                )
            return place().to("meta") if blank else place()

        args, kwargs = trees.map_leaves(filled, self._tree, (_Operand, weakref.ref))
        return self.caller(*args, **kwargs)

    def __call__(self, tensors: Tensors) -> Tensors:
        return trees.leaves(self.result(tensors), DispatchTensor)

    def sample(self, given: Sequence[Described]) -> Any:
        """The result on `meta`."""
        key = tuple((tuple(shape), dtype) for shape, dtype in given)
        if key not in self._samples:
            self._samples[key] = self.result(on_meta(given))
        return self._samples[key]

    def described(self, given: Sequence[Described]) -> list[Described]:
        """The results' shapes and dtypes. JAX's dtypes have 32 bits, unless its 64-bit mode is on."""
        samples = trees.leaves(self.sample(given), DispatchTensor)
        return [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype.dtype)) for x in samples]


def on_meta(given: Sequence[Described]) -> list[DispatchTensor]:
    return [ops.empty(tuple(shape), dtype=dtype, device="meta") for shape, dtype in given]


def taken_apart(op: Op, args: Any, kwargs: Any) -> tuple[Any, list[Any], list[int]]:
    """A call's arguments with an `_Operand` for each array, the arrays, and the positions of those that are numbers."""
    arrays: list[Any] = []
    floats, either = list[int](), list[int]()

    def taken(path: trees.Path, schema: Schema | None, value: Any) -> Any:
        if not isinstance(value, _ARRAYS):
            inner: Any = (schema and schema._inner(value)) or itertools.repeat(None)
            found = ((k, x, taken((*path, k), each, x)) for (k, x), each in zip(trees.children(value), inner))
            return trees.rebuilt(value, {k: new for k, old, new in found if new is not old})
        takes_float = schema is not None and not _FLOATS.isdisjoint(schema.plain) and not value.ndim
        if schema and not schema.kinds and not schema.opaque:
            if not isinstance(value, jax.core.Tracer):
                return value if value.ndim else value.item()
            if not takes_float or jnp.iscomplexobj(value):
                raise KindMismatch(
                    f"{op.name}: {trees.show(path)} is traced, and only a real scalar for a float parameter can be; "
                    "name it in static_argnums"
                )
            floats.append(len(arrays))
        elif takes_float and getattr(value, "weak_type", False) and jnp.issubdtype(value.dtype, jnp.floating):
            either.append(len(arrays))
        arrays.append(jnp.asarray(value))
        return _Operand(len(arrays) - 1)

    bound, schemas = op.signature.bind(*args, **kwargs), dict(zip(op.parameters, op.schemas))
    bound.arguments.update({name: taken((name,), schemas[name], value) for name, value in bound.arguments.items()})
    # A Python float that `jax.jit` has traced must not promote the other arrays.
    real = {x.dtype for n, x in enumerate(arrays) if n not in floats + either and jnp.issubdtype(x.dtype, jnp.floating)}
    if len(real) == 1:
        arrays = placed([arrays[n].astype(*real) for n in either], either, arrays)
    return (bound.args, bound.kwargs), arrays, floats
