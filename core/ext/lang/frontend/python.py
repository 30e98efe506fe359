"""What Python's own built-ins, `math`, NumPy's ufuncs and dtypes mean when a kernel calls them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ext import dtypes
from ext.compiler import build, opcodes
from ext.compiler.arguments import View
from ext.compiler.ir import Node
from ext.dispatch.structs import is_struct
from ext.dtypes import DType
from ext.lang.frontend import mathematics, printing, values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.expressions import Range, extents, items_of
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate
from ext.lang.frontend.records import record_type
from ext.lang.frontend.values import Complex, Weak

_RUNAWAY = (math.factorial, math.comb, math.perm)


def translate(function: Any, args: Sequence[Any]) -> Builtin:
    """The built-in that implements a Python callable."""
    if isinstance(function, DType) or (isinstance(function, type) and issubclass(function, np.number)):
        return Builtin(lambda value: values.cast(value, dtypes.as_dtype(function)))
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields"):
        return _evaluated(function)
    if isinstance(function, type) and is_struct(function):
        return _evaluated(record_type(function))
    if function is np.finfo or function is np.iinfo:
        return _evaluated(function)
    if not callable(function):
        raise error(f"{values.describe(function)} is not a function")
    if id(function) in _MEANINGS and not (function is math.hypot and values.is_static(tuple(args))):
        return _MEANINGS[id(function)]
    name, owner = getattr(function, "__name__", repr(function)), getattr(function, "__self__", None)
    pure = owner is math or isinstance(function, np.ufunc) or isinstance(owner, int | float | str | tuple)
    if (
        pure
        and values.is_static(tuple(args))
        and not (function in _RUNAWAY and any(n not in range(4096) for n in args))
    ):
        return _evaluated(function)
    if pure or owner is builtins or isinstance(function, type):
        raise error(f"{name} cannot be called here; see ext.lang for what kernels can call")
    raise error(f"{name} is not a kernel function; decorate it with @kl.func, or call it outside and pass the result")


def _evaluated(function: Callable[..., Any]) -> Builtin:
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return values.adopt(function(*args, **kwargs))
        except Exception as problem:
            raise error(f"{function.__name__} failed at compile time: {problem}") from None

    return Builtin(evaluate)


def _range(first: Any, stop: Any = None, step: Any = 1) -> Range:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    for bound in map(values.bare, bounds):
        if not (isinstance(bound, int) or (isinstance(bound, Node) and bound.dtype.is_integer and bound.width == 1)):
            raise error(f"range needs integers, got {values.describe(bound)}")
    if (step.attr if isinstance(step, Node) and step.op == "const" else step) == 0:
        raise error("range's step cannot be 0")
    return Range(*bounds)


def _reversed(items: Any) -> Any:
    if not isinstance(items, Range):
        return tuple(reversed(items_of(items)))
    return Range(items.start, items.stop, items.step, not items.backward, items.item)


def _len(value: Any) -> Any:
    if isinstance(value, View) and value.shape:
        return extents(value)[0]
    return len(items_of(value))


def _fold(op: str, items: Any, *start: Any) -> Any:
    """Combine a vector's lanes, or a tuple's items."""
    if op in ("and", "or"):
        items = (
            tuple(map(values.truth, items_of(items))) if isinstance(items, tuple) else values.cast(items, dtypes.bool)
        )
    if isinstance(items, Node | Weak):
        form = values.common([items] if op in ("and", "or") else [items, 0])
        narrow = op == "add" and form.dtype.is_integer and form.dtype.bits < 32
        form = form._replace(dtype=dtypes.int32 if narrow else dtypes.widened(form.dtype))
        return form.wrap(build.reduce(op, values.convert(items, form.dtype)))
    items = (*start, *items_of(items))
    if not items:
        raise error(f"{op} of no items")
    return reduce(partial(operate, op), items)


def _sum(items: Any, start: Any = 0) -> Any:
    total = _fold("add", items, start)
    return (
        operate("add", start, total)
        if isinstance(items, Node | Weak) and not (type(start) is int and start == 0)
        else total
    )


def _int(value: Any) -> Any:
    if values.is_literal(value) and abs(value) < math.inf:
        return int(value)
    dtype, context = values.common([value]).dtype, current()
    if not dtype.is_float:
        return value if dtype.bits >= 32 else values.convert(value, context.index)
    source = values.convert(value, dtypes.widened(dtype))
    whole = build.cast(source, dtypes.int64 if dtype is dtypes.float64 else context.index)
    context.truncated[whole] = source
    return whole


def _log(x: Any, base: Any = None) -> Any:
    return operate("log", x) if base is None else operate("div", operate("log", x), operate("log", base))


def _rounded(op: str, value: Any) -> Any:
    if values.is_literal(value) and abs(value) < math.inf:
        return round(value) if op == "round" else getattr(math, op)(value)
    return _int(operate(op, value) if values.common([value]).dtype.is_float else value)


def _function(op: str) -> Callable[..., Any]:
    return (lambda x: operate(op, x)) if opcodes.ARITHMETIC[op][0] == 1 else lambda x, y: operate(op, x, y)


_TRANSLATIONS: list[tuple[Any, Any]] = [
    (range, _range),
    (reversed, _reversed),
    (len, _len),
    (print, printing.print_values),
    (tuple, lambda items=(): tuple(items_of(items))),
    (list, lambda items=(): tuple(items_of(items))),
    (zip, lambda *each: tuple(zip(*map(items_of, each)))),
    (
        enumerate,
        lambda items, start=0: tuple(enumerate(items_of(items), values.static_int(start, "start"))),
    ),
    (sum, _sum),
    (math.prod, lambda items: _fold("mul", tuple(items_of(items)), 1)),
    (any, lambda items: _fold("or", items, False)),
    (all, lambda items: _fold("and", items, True)),
    (min, lambda first, *rest: _fold("min", (first, *rest) if rest else first)),
    (max, lambda first, *rest: _fold("max", (first, *rest) if rest else first)),
    (abs, _function("abs")),
    (pow, _function("pow")),
    (divmod, lambda a, b: (operate("floordiv", a, b), operate("mod", a, b))),
    (int, _int),
    (
        float,
        lambda value: _evaluated(float).function(value) if isinstance(value, str) else operate("mul", value, 1.0),
    ),
    (bool, values.truth),
    (complex, lambda real, imag=0.0: Complex(operate("mul", real, 1.0), operate("mul", imag, 1.0))),
    (round, partial(_rounded, "round")),
    *((getattr(math, op), partial(_rounded, op)) for op in ("floor", "ceil", "trunc")),
    *((getattr(math, op), _function(op)) for op in opcodes.MATHS_UNARY - {"rsqrt", "log"}),
    (math.log, _log),
    *((getattr(math, op), _function(op)) for op in ("sqrt", "atan2", "fmod", "hypot", "copysign")),
    (math.pow, lambda x, y: operate("pow", operate("mul", x, 1.0), y)),
    (math.fabs, lambda x: operate("abs", operate("mul", x, 1.0))),
    *((getattr(math, name), getattr(mathematics, name)) for name in ("isnan", "isinf", "isfinite")),
]
_MEANINGS = {id(python): ours if isinstance(ours, Builtin) else Builtin(ours) for python, ours in _TRANSLATIONS}
