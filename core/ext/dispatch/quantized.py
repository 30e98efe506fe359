"""The quantized kind of tensor: a scheme, and the dense tensors that hold its packed values and scales."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ext.backend.layout import Layout
from ext.compiler.arguments import Binding, Key
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import KindMismatch


class Scheme(Key, Protocol):
    """How values are packed. It is also the compile key of a kernel argument: (values, scales, *shape)."""

    @property
    def name(self) -> str:
        """Such as "int4"."""


class PackedTensor(DispatchTensor):
    """A `DispatchTensor` of kind "quantized". Its layout has the shape and dtype that it stands for."""

    __slots__ = ("scheme", "values", "scales")

    def __init__(
        self,
        scheme: Scheme,
        values: DispatchTensor,
        scales: DispatchTensor,
        shape: tuple[int, ...],
        dtype: DType,
    ) -> None:
        super().__init__(values.device, values._storage, Layout.of(shape, dtype))
        self.scheme = scheme
        self.values = values
        self.scales = scales

    @property
    def kind(self) -> str:
        return "quantized"

    def numpy(self) -> NDArray[Any]:
        raise KindMismatch(f"this {self.scheme.name} tensor is packed; call ext.quant.dequantize on it first")

    def _version(self) -> int:
        return self.values._version() + self.scales._version()

    def __kernel_binding__(self) -> Binding:
        return Binding(self.scheme, (self.values, self.scales, *self.shape))

    def __repr__(self) -> str:
        return f"tensor({self.scheme}, shape={self.shape}, dtype={self.dtype}, device='{self.device}')"


class PackedArrays(NamedTuple):
    """A quantized tensor as a native implementation sees it: `values` and `scales` are the backend's arrays."""

    scheme: Scheme
    values: Any
    scales: Any
    shape: tuple[int, ...]
    dtype: DType
