"""The values of kernel code at compile time, and how they convert and promote.

A value is a Python object known at compile time, an IR node, a `Weak` node, a `Complex` pair, a view, or a tuple of
values. Python numbers are weakly typed, as in JAX: they take the dtype of the other operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ext import dtypes
from ext.compiler import build
from ext.compiler.arguments import View
from ext.compiler.ir import Node
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.lang.frontend.context import MAX_UNROLL, current, error, needs_number


class Weak:
    """A weakly typed run-time number, such as an id or a `float` argument. It takes the other operand's dtype.

    A weak integer is never negative, so it converts to uint32 or uint64 with no loss. It is never narrowed.
    """

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node


class Complex(NamedTuple):
    """A complex number, as two real values."""

    real: Any
    imag: Any


class Handle:
    """A library's compile-time handle to a run-time object. Its public methods run as the kernel compiles."""

    def _describe(self) -> str | None:
        return None


class Indexed(Handle):
    """A handle that takes subscripts."""

    def _subscript(self, key: Any, default: Any = None) -> Any:
        """`self[key]`; with a `default`, `kl.load`."""
        raise NotImplementedError

    def _assign(self, key: Any, value: Any, how: str = "store") -> None:
        """`self[key] = value`. `how` may also be "intended", for `kl.store`, or the kind of an atomic."""
        raise error(f"cannot assign to an item of {describe(self)}; choose its elements with kl.where")


class Carrier:
    """A value with its own representation in IR variables, or the form of such values."""

    def _joined(self, options: Sequence[Any]) -> Carrier | str:
        """The form that can hold all these values or forms, or else the reason why none can."""
        raise NotImplementedError

    def _declared(self) -> Any:
        """Emit a variable of this form, and return an object with `set` and `get`."""
        raise NotImplementedError


class Lifted:
    """A container of numbers, such as a tile, on which operators and maths functions work elementwise."""

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Apply a function of numbers or vectors to `operands`, of which this is one."""
        raise NotImplementedError

    def _matmul(self, a: Any, b: Any) -> Any:
        raise error("@ is not supported on these values; it multiplies small matrices, and a @kl.block's tiles")


class Aggregate(Lifted, tuple[Any, ...]):
    """A library's record of numbers. Its first item is a compile-time layout, which says where each number is."""

    @classmethod
    def common_layout(cls, layouts: Sequence[Any]) -> Any:
        """A common layout for records that merge in one variable, in the first one's order.

        It may raise `CompileError`.
        """
        raise NotImplementedError

    def arranged(self, layout: Any) -> Aggregate:
        """The same numbers in a layout that `common_layout` gave."""
        raise NotImplementedError

    def _rows(self) -> Sequence[Any] | None:
        """The items that a loop over it yields; None if it is not iterable."""
        return None


def lifted_in(operands: Sequence[Any]) -> Lifted | None:
    """The first `Lifted` among some values."""
    return next((operand for operand in operands if isinstance(operand, Lifted)), None)


class Table(tuple[Any, ...]):
    """A captured NumPy array, as nested tuples."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return (len(self), *getattr(next(iter(self), None), "shape", ()))


class Form(NamedTuple):
    """The type of a real run-time number."""

    dtype: DType
    width: int = 1
    weak: bool = False

    def wrap(self, node: Node) -> Node | Weak:
        """A node of this form as a value."""
        return Weak(node) if self.weak else node


def is_literal(value: Any) -> bool:
    """Whether this is a real number known at compile time."""
    return isinstance(value, int | float)


def is_real(value: Any) -> bool:
    """Whether this is a real number, or a vector of them."""
    return isinstance(value, int | float | Node | Weak)


def is_static(value: Any) -> bool:
    """Whether all of a value is known at compile time."""
    if isinstance(value, tuple):
        return all(map(is_static, value))
    return not isinstance(value, Node | Weak | View | Handle)


def describe(value: Any) -> str:
    """A value's type, for an error message."""
    if isinstance(value, Node | Weak):
        dtype, width, _ = common([value])
        return f"a run-time {dtype}" if width == 1 else f"a vector of {width} {dtype}"
    if isinstance(value, View):
        return f"a {len(value.shape)}-D array"
    if isinstance(value, Handle) and (own := value._describe()):
        return own
    if isinstance(value, tuple) and not isinstance(value, Aggregate):
        return "a complex number" if isinstance(value, Complex) else f"a tuple of {len(value)}"
    return repr(value) if value is None or isinstance(value, int | float | str | DType) else f"a {type(value).__name__}"


def adopt(value: Any) -> Any:
    """A Python object from outside the kernel, as a kernel value."""
    if isinstance(value, DispatchTensor):
        raise error("a kernel cannot capture a tensor; pass it as an argument")
    if isinstance(value, np.generic):
        # NumPy's default types say nothing about precision: np.sqrt(2) must not make a kernel float64.
        if value.dtype.name in dtypes.BY_NAME.keys() - {
            "float64",
            "int64",
            "bool",
            "complex64",
            "complex128",
        }:
            dtype = dtypes.as_dtype(value.dtype)
            return build.const(value.item(), dtypes.widened(dtype))
        value = value.item()
    if isinstance(value, np.ndarray):
        if value.size > MAX_UNROLL:
            raise error(f"a kernel cannot capture an array of over {MAX_UNROLL} elements; pass it as a tensor")
        return Table(map(adopt, value)) if value.ndim else adopt(value[()])
    if isinstance(value, complex):
        return Complex(value.real, value.imag)
    if isinstance(value, list | tuple) and not isinstance(value, Table):
        return retuple(value, [adopt(item) for item in value])
    return {key: adopt(item) for key, item in value.items()} if isinstance(value, dict) else value


def retuple(like: Any, items: Sequence[Any]) -> Any:
    """A tuple of `items`, of the same named-tuple type as `like`."""
    return getattr(type(like), "_make", tuple)(items)


def common(values: Sequence[Any]) -> Form:
    """The form that some real values, or forms, promote to."""
    forms = [_form(value) for value in values if not is_literal(value)]
    literals = [value for value in values if is_literal(value)]
    widths = {form.width for form in forms} - {1}
    if len(widths) > 1:
        raise error(f"vectors of widths {' and '.join(map(str, sorted(widths)))} cannot be combined")
    width = max(widths, default=1)
    floats = [form for form in forms if form.dtype.is_float]
    if strong := [form.dtype for form in floats if not form.weak]:
        return Form(reduce(dtypes.promote, strong), width)
    if floats or any(isinstance(value, float) for value in literals):
        return Form(current().real, width, weak=True)
    dtype = reduce(dtypes.promote, (form.dtype for form in forms if not form.weak), dtypes.bool)
    weak = dtype is dtypes.bool and all(value >= 0 for value in literals)
    if dtype not in (dtypes.uint32, dtypes.uint64):
        dtype = reduce(_promote_weak, (form.dtype for form in forms if form.weak), dtype)
    for value in literals:
        if not isinstance(value, bool) and not (dtype.is_integer and dtypes.fits(value, dtype)):
            dtype = (_promote_weak if weak else dtypes.promote)(dtype, integer_for(value))
    return Form(dtype, width, weak and dtype.is_integer)


def _promote_weak(a: DType, b: DType) -> DType:
    return dtypes.uint64 if dtypes.uint64 in (a, b) else dtypes.promote(a, b)


def bare(value: Any) -> Any:
    """The value, no longer weakly typed."""
    return value.node if isinstance(value, Weak) else value


def integer_for(value: int) -> DType:
    """The default dtype of a Python int: the index dtype, or a wider one if the value needs it."""
    for dtype in (current().index, dtypes.int64, dtypes.uint64):
        if dtypes.fits(value, dtype):
            return dtype
    raise error("this integer does not fit in 64 bits")


def _form(value: Any) -> Form:
    if isinstance(value, Form):
        return value
    if isinstance(value, Weak):
        return Form(value.node.dtype, value.node.width, weak=True)
    if isinstance(value, Node):
        return Form(value.dtype, value.width)
    raise error(f"expected a real number, got {describe(value)}" + "; index it first" * isinstance(value, View))


def convert(value: Any, dtype: DType, width: int | None = None) -> Node:
    """A real value as a node of this dtype and, if given, this width."""
    if isinstance(value, float):
        folded = build.const(value, dtypes.float64)
        node = build.const(_evaluated(folded, dtype), dtype)
    elif isinstance(value, int):
        if dtype.is_float and abs(value) >> 1023:
            raise error("this integer is too large for a float")
        node = convert(float(value), dtype) if dtype.is_float else build.const(value, dtype)
    else:
        _form(value)
        node = bare(value)
        if node.dtype is not dtype and node in current().truncated:
            node = build.apply("trunc", current().truncated[node])
        node = build.cast(node, dtype)
    if width is not None and node.width not in (1, width):
        raise error(f"expected {'a scalar' if width == 1 else f'{width} lanes'}, got {describe(node)}")
    return build.splat(node, width or node.width)


def _evaluated(constant: Node, dtype: DType) -> Any:
    if dtype in (dtypes.float32, dtypes.float64):
        return constant.attr
    from ext.compiler.evaluate import convert as convert_array

    return convert_array(np.float64(constant.attr), dtype).item()


def node_of(value: Any) -> Node:
    """A real value as a node of its own dtype."""
    return convert(value, common([value]).dtype)


def cast(value: Any, dtype: DType) -> Any:
    """Cast a real or complex number."""
    if isinstance(value, Lifted):
        return value.lift(lambda each: cast(each, dtype), [value])
    if dtype.is_complex:
        parts = value if isinstance(value, Complex) else (value, convert(0, dtypes.float32, common([value]).width))
        return Complex(*(convert(part, dtypes.component(dtype)) for part in parts))
    if isinstance(value, Complex):
        if dtype is not dtypes.bool:
            raise error(f"converting a complex number to {dtype} would drop a part; take .real or .imag")
        return convert(value.real, dtype) | convert(value.imag, dtype)
    return convert(value, dtype)


def dtype_of(value: Any) -> DType:
    """The dtype of any number."""
    if isinstance(value, Complex):
        return dtypes.complex_of(common(value).dtype)
    return common([value]).dtype


def truth(value: Any) -> bool | Node:
    """A condition: a Python bool if it is known at compile time, else a scalar node."""
    if isinstance(value, Node | Weak | Complex):
        node: Node = cast(value, dtypes.bool)
        if node.width != 1:
            raise error("a vector cannot be a condition; choose lanes with kl.where, or reduce it with any() or all()")
        return bool(node.attr) if node.op == "const" else node
    if isinstance(value, Lifted):
        raise needs_number(f"{describe(value)} cannot be a condition; choose elements with kl.where")
    if isinstance(value, View):
        raise error("an array cannot be a condition; index it, or write `is not None`")
    return bool(value)


def static_int(value: Any, what: str) -> int:
    """An integer that must be known at compile time."""
    value = bare(value)
    if isinstance(value, Node) and value.op == "const" and value.width == 1:
        value = value.attr
    if not isinstance(value, int):
        raise error(f"{what} must be an integer known at compile time, got {describe(value)}; pass it as kl.Const[int]")
    return int(value)
