"""NumPy's methods on tensors, each over the op of the same meaning."""

# mypy: disable-error-code="misc"
# The methods name their one subclass as the type of `self`, which mypy otherwise refuses.

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ext import late
from ext.errors import InvalidArgument
from ext.suggestions import hint_at_functions

if TYPE_CHECKING:
    from ext.dispatch.tensor import DispatchTensor


def _without_out(name: str, out: Any) -> None:
    """`np.mean(x)` and its like call the method, with `out=None`."""
    if out is not None:
        raise InvalidArgument(f"{name}: there is no out=; write out[...] = x.{name}(...)")


def _reduction(name: str) -> Callable[..., DispatchTensor]:
    def method(self: DispatchTensor, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Any:
        _without_out(name, out)
        return getattr(late, name)(self, axis=axis, keepdims=keepdims)

    method.__name__, method.__doc__ = name, f"`ext.{name}` of this tensor."
    return method


def _spread(name: str) -> Callable[..., DispatchTensor]:
    def method(
        self: DispatchTensor,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        *,
        keepdims: bool = False,
        correction: float | None = None,
    ) -> Any:
        _without_out(name, out)
        if ddof and correction is not None:
            raise InvalidArgument(f"{name}: ddof and correction mean the same; pass one")
        x = self if dtype is None else late.astype(self, dtype, copy=False)
        return getattr(late, name)(
            x, axis=axis, keepdims=keepdims, correction=ddof if correction is None else correction
        )

    method.__name__, method.__doc__ = name, f"`ext.{name}` of this tensor. `ddof` is NumPy's name for `correction`."
    return method


def _one_tuple(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 and (items[0] is None or isinstance(items[0], Sequence)) else items


class Methods:
    """The base of `DispatchTensor` that holds them."""

    __slots__ = ()

    max, min, argmax, argmin, any, all = map(_reduction, ("max", "min", "argmax", "argmin", "any", "all"))
    var, std = map(_spread, ("var", "std"))

    def sum(
        self: DispatchTensor, axis: Any = None, dtype: Any = None, out: None = None, *, keepdims: bool = False
    ) -> DispatchTensor:
        """`ext.sum` of this tensor."""
        _without_out("sum", out)
        return late.sum(self, axis, dtype, keepdims=keepdims)

    def mean(
        self: DispatchTensor, axis: Any = None, dtype: Any = None, out: None = None, *, keepdims: bool = False
    ) -> DispatchTensor:
        """`ext.mean` of this tensor, after converting it to `dtype`."""
        _without_out("mean", out)
        x = self if dtype is None else late.astype(self, dtype, copy=False)
        return late.mean(x, axis, keepdims=keepdims)

    def reshape(self: DispatchTensor, *shape: int | Sequence[int], copy: bool | None = None) -> DispatchTensor:
        """`ext.reshape`, with the extents as a tuple or one by one."""
        return late.reshape(self, _one_tuple(shape), copy=copy)

    def flatten(self) -> DispatchTensor:
        """A copy with one axis."""
        return self.reshape(-1, copy=True)

    def transpose(self: DispatchTensor, *axes: int | Sequence[int] | None) -> DispatchTensor:
        """A view with all the axes in this order, as in NumPy; by default reversed."""
        order = _one_tuple(axes) or range(self.ndim)[::-1]
        return late.permute_dims(self, order)

    def squeeze(self: DispatchTensor, axis: int | tuple[int, ...] | None = None) -> DispatchTensor:
        """`ext.squeeze` of this tensor."""
        return late.squeeze(self, axis)

    def astype(self: DispatchTensor, dtype: Any, *, copy: bool = True) -> DispatchTensor:
        """`ext.astype` of this tensor."""
        return late.astype(self, dtype, copy=copy)

    def copy(self: DispatchTensor) -> DispatchTensor:
        """A contiguous copy, through which gradients flow back."""
        return late.asarray(self, copy=True)

    def tolist(self: DispatchTensor) -> Any:
        """The elements as nested lists of Python numbers. It waits for the device."""
        return self.numpy().tolist()


hint_at_functions(Methods)
