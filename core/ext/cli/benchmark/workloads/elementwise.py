"""Elementwise ops."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import FLOATS, INTEGERS, MASKS, REALS, WIDE
from ext.cli.benchmark.workloads.common import (
    along,
    matrices,
    one,
    two,
)
from ext.cli.benchmark.workloads.table import work


def _added_in_place(xp: Any, x: Any, y: Any) -> Any:
    x += y
    return x


family = partial(work, "elementwise")
family("abs, negative, sign, square", one(REALS))
family("positive", one(REALS), torch="clone")  # PyTorch's own returns its argument
family("asinh, atan, ceil, cos, cosh, exp, expm1, floor, round, sin, sinh, tanh, trunc", one())
family("isfinite, isinf, isnan, signbit", one())
family("acosh, log, log10, log1p, log2, reciprocal, sqrt", one(FLOATS, 1, 9))
family("acos, asin, atanh, tan", one(FLOATS, -0.5, 0.5))
family("add, subtract, multiply, maximum, minimum, greater, greater_equal, less, less_equal, not_equal", two(REALS))
family("equal", two(REALS), torch="eq")
family("atan2, copysign, divide, hypot, logaddexp, pow", two(FLOATS, 1, 3))
family("floor_divide, remainder", two((*INTEGERS, ext.float32), 1, 65))
family("nextafter", two(WIDE))
family("bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift, bitwise_right_shift", two(INTEGERS, 0, 15))
family("bitwise_invert", one(INTEGERS), torch="bitwise_not")
family("logical_and, logical_or, logical_xor", two(MASKS))
family("logical_not", one(MASKS))
family("clip", lambda d: (d.tensor(), -1.0, 2.0))
family("multiply by a number", lambda d: (d.tensor(), 0.75))
family("add in place", two(REALS), _added_in_place)
family("where", lambda d: ((x := d.tensor(REALS))._replace(dtype=ext.bool, high=0.5), x, x))
family("conj", one([ext.complex64]), torch="conj_physical")
for part in ("real", "imag"):  # PyTorch and NumPy give views
    family(part, one([ext.complex64]), lambda xp, x, part=part: getattr(xp, part)(x) * 2)
family("diff", along(), lambda xp, x, axis: xp.diff(x, axis=axis))
family("tril, triu", matrices())
family("linalg.cross", lambda d: (d.like((d.size(ext.float32) // 3, 3), ext.float32),) * 2)
