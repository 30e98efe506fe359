"""The quantized kind of tensor: a scheme, and the dense tensors that hold its packed values, scales and the rest."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ext.backend.layout import Layout
from ext.compiler.arguments import Binding
from ext.dispatch.tensor import DispatchTensor, Like
from ext.dtypes import DType
from ext.errors import KindMismatch, ShapeError, Unsupported


class Scheme(Protocol):
    """How values are packed. `ext.quant` has the schemes."""

    @property
    def name(self) -> str:
        """Such as "int4"."""

    @property
    def block(self) -> int | str:
        """How many values share a scale, or "channel" for a row and "tensor" for all."""

    @property
    def shared(self) -> frozenset[str]:
        """The parts that belong to the whole tensor. The others have all its axes but the last."""

    def parts(self, shape: tuple[int, ...]) -> Mapping[str, Like]:
        """What a tensor of this shape is made of."""

    def bind(self, parts: Mapping[str, DispatchTensor], shape: tuple[int, ...]) -> Binding:
        """The tensor as a kernel's argument."""


#: The live quantized tensors by key. Another library's graph can hold a string, but not an object.
LIVE: weakref.WeakValueDictionary[str, PackedTensor] = weakref.WeakValueDictionary()
_PROCESS, _serials = os.urandom(4).hex(), itertools.count()


class PackedTensor(DispatchTensor):
    """A `DispatchTensor` of kind "quantized". Its layout has the dequantized shape and dtype."""

    __slots__ = ("scheme", "parts", "values", "scales", "structure", "storages", "handle", "_binding")

    def __init__(
        self, scheme: Scheme, parts: Mapping[str, DispatchTensor], shape: tuple[int, ...], dtype: DType
    ) -> None:
        wanted, given = scheme.parts(shape), {name: Like(part.shape, part.dtype) for name, part in parts.items()}
        if given != wanted or not dtype.is_float:
            raise ShapeError(f"a {dtype} tensor of shape {shape} in {scheme} is made of {wanted}, not of {given}")
        self.scheme, self.parts = scheme, {name: parts[name] for name in wanted}
        self.values, self.scales = parts["values"], parts["scales"]
        self._binding: Binding | None = None
        super().__init__(self.values.device, self.values._storage, Layout.of(shape, dtype))
        #: Everything that identifies it, except its storages.
        self.structure = (scheme, self._layout, *(part._layout for part in self.parts.values()))
        #: Its key in `LIVE`.
        self.handle = f"{_PROCESS}{next(_serials)}"
        LIVE[self.handle] = self
        self.storages = [part._storage for part in self.parts.values()]

    @property
    def kind(self) -> str:
        return "quantized"

    def rows(self, select: Callable[[DispatchTensor], DispatchTensor]) -> PackedTensor:
        """Apply `select` to each per-row part. It must leave the last axis unchanged."""
        return self.joined([], lambda parts: select(parts[0]))

    def joined(
        self, others: Sequence[DispatchTensor], join: Callable[[list[DispatchTensor]], DispatchTensor]
    ) -> PackedTensor:
        """Like `rows`, for several tensors. Their schemes and shared parts must be equal."""
        remedy = "call ext.quant.dequantize first"
        for other in others:
            if not isinstance(other, PackedTensor) or (other.scheme, other.dtype) != (self.scheme, self.dtype):
                theirs = f"{other.dtype} in {other.scheme}" if isinstance(other, PackedTensor) else other.dtype
                raise KindMismatch(f"{self.dtype} in {self.scheme} cannot be joined with {theirs}; {remedy}")
            for name in self.scheme.shared:
                a, b = self.parts[name], other.parts[name]
                same = a._storage == b._storage and a._layout is b._layout
                if not same and a.numpy().tobytes() != b.numpy().tobytes():
                    raise KindMismatch(f"tensors in {self.scheme} that differ in {name!r} cannot be joined; {remedy}")
        parts = {
            name: part if name in self.scheme.shared else join([part, *(each.parts[name] for each in others)])
            for name, part in self.parts.items()
        }
        return PackedTensor(self.scheme, parts, (*parts["values"].shape[:-1], self.shape[-1]), self.dtype)

    def numpy(self) -> NDArray[Any]:
        raise KindMismatch(f"this {self.scheme.name} tensor is packed; call ext.quant.dequantize on it first")

    def _version(self) -> int:
        return sum(part._version() for part in self.parts.values())

    def __kernel_binding__(self, written: bool) -> Binding:
        if written:
            raise KindMismatch(f"a kernel cannot write a tensor in {self.scheme}; write its .values and .scales")
        if self._binding is None:
            self._binding = self.scheme.bind(self.parts, self.shape)
        return self._binding

    def __repr__(self) -> str:
        return f"tensor({self.scheme}, shape={self.shape}, dtype={self.dtype}, device='{self.device}')"


def cuts_rows(subject: str) -> Unsupported:
    """The error for an op that would cut or move the packed axis."""
    return Unsupported(
        f"{subject}: a quantized tensor is packed along its last axis, which must stay whole and last; "
        "call ext.quant.dequantize first"
    )


class PackedArrays(NamedTuple):
    """A quantized tensor as a native implementation sees it: its parts are the backend's arrays."""

    scheme: Scheme
    parts: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: DType

    @property
    def values(self) -> Any:
        """The packed words."""
        return self.parts["values"]

    @property
    def scales(self) -> Any:
        """The finest scales."""
        return self.parts["scales"]
