"""`DispatchTensor`: storage, a layout, and perhaps a place in an autodiff graph."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ext import dtypes, late
from ext.backend import shortage
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch.families import Family, family_of
from ext.dispatch.methods import Methods
from ext.dispatch.operators import binary
from ext.dispatch.watching import measured, tell, watchers
from ext.dtypes import DType
from ext.errors import InvalidArgument, KindMismatch, ShapeError, Unsupported

if TYPE_CHECKING:
    from ext.dispatch.quantized import Scheme


API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Storage:
    """A buffer and its version counter, shared by all its views."""

    __slots__ = ("buffer", "version", "rewritten", "kept", "__weakref__")

    #: Whether a tensor with another storage stands for the same memory, inside or outside a transform.
    aliased = False

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.version = 0
        #: The autograd timestamp of the latest differentiable write.
        self.rewritten = 0
        #: What backward rules keep of this memory, if anything.
        self.kept: Any = None

    @property
    def identity(self) -> int:
        """The same number for all storages of one buffer."""
        return id(self.buffer)


class DispatchTensor(Methods):
    """A tensor on some device. Make one with `ext.asarray`, `ext.empty` and their like.

    >>> x = ext.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> isinstance(x, ext.DispatchTensor), x.shape, x.strides
    (True, (2, 2), (2, 1))
    >>> (x[:, ::-1] * 2 + 1).tolist()
    [[5.0, 3.0], [9.0, 7.0]]
    """

    __slots__ = ("device", "_storage", "_layout", "_node", "_native", "_family", "_plain", "_recipe", "__weakref__")
    __array_ufunc__ = None  # NumPy must not copy a tensor to the host to compute with it

    _plain: DispatchTensor  # the untracked twin; set only on a tracked tensor
    _recipe: Any  # set only under balanced checkpointing

    def __init__(self, device: Device, storage: Storage, layout: Layout) -> None:
        self.device = device
        self._storage = storage
        self._layout = layout
        self._node: Any = None
        self._native: Any = None
        self._family: Family | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return measured(self, self._layout.shape) if watchers else self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements. It may be zero or negative."""
        return self._layout.strides

    @property
    def dtype(self) -> DType:
        """The element type; for a quantized tensor, the one that it stands for."""
        return self._layout.dtype

    @property
    def kind(self) -> str:
        """One of "float" (complex too), "int", "bool" and "quantized"."""
        return self._layout.kind

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape) if watchers else self._layout.size

    @property
    def T(self) -> DispatchTensor:
        """A matrix, transposed."""
        if self.ndim != 2:
            raise ShapeError(f"T needs a matrix, got shape {self.shape}; use mT or ext.permute_dims")
        return self.mT

    @property
    def mT(self) -> DispatchTensor:
        """A view with the last two axes swapped."""
        return late.matrix_transpose(self)

    if TYPE_CHECKING:  # only a quantized tensor has these
        scheme: Scheme
        values: DispatchTensor
        scales: DispatchTensor
        parts: dict[str, DispatchTensor]

    @property
    def tracked(self) -> bool:
        """Whether ops on this tensor are recorded for `ext.gradients`."""
        return self._node is not None

    @property
    def checkpointing(self) -> str | None:
        """The strategy that this tensor is tracked under; None if it is not tracked."""
        return None if self._node is None else str(self._node.checkpointing)

    def track(self, checkpointing: str = "none") -> DispatchTensor:
        """The same data as a new leaf of the autodiff graph, with no history.

        Under "balanced" checkpointing, cheap results are recomputed in the backward pass instead of being kept.
        """
        return late.track(self, checkpointing)

    def detach(self) -> DispatchTensor:
        """The same memory, untracked. It sees later writes to this tensor, and never their gradients."""
        if self.kind != "float":
            return self
        return self._unrecorded() if self.device.level is None else self.device.level.detach(self)

    def _unrecorded(self) -> DispatchTensor:
        """`detach` for the innermost gradient only. An enclosing transform still tracks the result."""
        if self.kind != "float":
            return self
        alias = DispatchTensor(self.device, self._storage, self._layout)
        if self._node is None:
            alias._family = Family(self._layout, None, family_of(self).relatives)
            alias._family.relatives.add(alias)
        return alias

    def _untracked(self) -> DispatchTensor:
        """A cheap `detach` for internal use. It creates no object, and may return this tensor."""
        return self if self._node is None else self._plain

    def _followed(self) -> bool:
        """Whether some derivative is being taken through this tensor: it is tracked, here or outside a transform."""
        return self._node is not None or (self.device.level is not None and self.device.level.followed(self))

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the work that produces the tensor."""
        layout = self._layout
        if not layout.size:
            return np.empty(layout.shape, layout.dtype.dtype)
        if self.device.level is not None:
            return self.device.level.read(self).numpy()  # type: ignore[no-any-return]
        if watchers:
            tell("reading", self)
        if layout.end - layout.start > 2 * layout.size + 4096:
            compact: DispatchTensor = late.copy(self._untracked())
            return compact.numpy()
        try:
            return self._read()
        except MemoryError as error:
            array: NDArray[Any] = shortage.recover(self.device, "a read", error, self._read)
            return array

    def _read(self) -> NDArray[Any]:
        layout, device = self._layout, self.device
        size = layout.dtype.itemsize
        data = device.engine.read(self._storage.buffer, layout.start * size, (layout.end - layout.start) * size)
        if check := device._reports.check:
            check()
        if layout.contiguous:
            return data.view(layout.dtype.dtype).reshape(layout.shape)
        strides = [stride * size for stride in layout.strides]
        return np.ndarray(layout.shape, layout.dtype.dtype, data, (layout.offset - layout.start) * size, strides).copy()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; index or reduce it first")
        return self.numpy().item()

    def _version(self) -> int:
        return self._storage.version

    def to(self, device: Device | str) -> DispatchTensor:
        """The tensor on a device: itself if it is there already, else a copy, through which gradients flow back."""
        return late.moved(self, device)

    def to_device(self, device: Device | str, /, *, stream: Any = None) -> DispatchTensor:
        """`to`, under its name in the Array API."""
        if stream is not None:
            raise Unsupported("to_device takes no stream; a device's work is always in order")
        return self.to(device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise InvalidArgument(f"the Array API version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return sys.modules["ext"]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return late.host_array(self, dtype, copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return late.to_capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.engine.dlpack_device or (12, self.device.index)  # DLPack's code for any other kind

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return late.cuda_interface(self)

    def __copy__(self) -> DispatchTensor:
        return late.duplicate(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> DispatchTensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return late.pickled(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.kind != "int" or self.ndim:
            raise KindMismatch(f"only an integer tensor with no axes is an index, not {self.dtype}{list(self.shape)}")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise KindMismatch("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DispatchTensor]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        found = self == value
        return bool(late.any(found) if isinstance(found, DispatchTensor) else found)

    def __getitem__(self, key: Any) -> DispatchTensor:
        return late.getitem(self, key)

    def __setitem__(self, key: Any, value: DispatchTensor | complex) -> None:
        late.setitem(self, key, value)

    def __repr__(self) -> str:
        return late.shown(self)

    def __neg__(self) -> DispatchTensor:
        return late.negative(self)

    def __pos__(self) -> DispatchTensor:
        return late.positive(self)

    def __abs__(self) -> DispatchTensor:
        return late.abs(self)

    def __invert__(self) -> DispatchTensor:
        return late.bitwise_invert(self)

    def __divmod__(self, other: DispatchTensor | float) -> tuple[DispatchTensor, DispatchTensor]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[DispatchTensor, DispatchTensor]:
        return other // self, other % self

    __add__, __radd__, __iadd__ = binary("add")
    __sub__, __rsub__, __isub__ = binary("subtract")
    __mul__, __rmul__, __imul__ = binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = binary("floor_divide")
    __mod__, __rmod__, __imod__ = binary("remainder")
    __pow__, __rpow__, __ipow__ = binary("pow")
    __matmul__, __rmatmul__, __imatmul__ = binary("matmul")
    __and__, __rand__, __iand__ = binary("bitwise_and")
    __or__, __ror__, __ior__ = binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = binary("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = binary("bitwise_right_shift")
    __lt__, __gt__, __le__, __ge__ = (binary(op)[0] for op in ("less", "greater", "less_equal", "greater_equal"))
    __eq__, __ne__ = (binary(op)[0] for op in ("equal", "not_equal"))  # type: ignore[assignment]
    __hash__ = object.__hash__


class Kinds(NamedTuple):
    """The mark that says which kinds of tensor a parameter takes."""

    names: frozenset[str]


WRITTEN = "ext: written"
_T = TypeVar("_T")

FloatTensor: TypeAlias = Annotated[DispatchTensor, Kinds(frozenset({"float"}))]
IntTensor: TypeAlias = Annotated[DispatchTensor, Kinds(frozenset({"int"}))]
BoolTensor: TypeAlias = Annotated[DispatchTensor, Kinds(frozenset({"bool"}))]
QuantizedTensor: TypeAlias = Annotated[DispatchTensor, Kinds(frozenset({"quantized"}))]
DenseTensor: TypeAlias = Annotated[DispatchTensor, Kinds(frozenset({"float", "int", "bool"}))]
Mut: TypeAlias = Annotated[_T, WRITTEN]


class Like:
    """A shape and a dtype with no data: what a shape rule returns, and what a rule keeps of `x: ext.Like`.

    >>> like = ext.Like((2, 3), ext.float32)
    >>> like.ndim, like.size
    (2, 6)
    """

    __slots__ = ("shape", "dtype")

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape = tuple(shape)
        self.dtype = dtypes.as_dtype(dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return Layout.of(self.shape, self.dtype).size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Like) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"ext.Like({self.shape}, {self.dtype!r})"
