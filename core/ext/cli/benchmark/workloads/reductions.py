"""Reductions and scans."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import MASKS, REALS, WIDE, Draw
from ext.cli.benchmark.workloads.common import (
    along,
    matrices,
    one,
    over,
    two,
)
from ext.cli.benchmark.workloads.table import work


def _signs(d: Draw) -> tuple[Any, ...]:
    """Factors whose products are exact in any order, and an axis."""
    return (x := d.tensor(WIDE))._replace(form="signs"), d.axis(x)


family = partial(work, "reductions")
family("sum", over(REALS))
family("mean", over())
family("prod", _signs)
family("max", over(REALS), torch="amax")
family("min", over(REALS), torch="amin")
family("argmax, argmin", along(REALS))
family("any", over(MASKS, 0, 1e-7))
family("all", over(MASKS, 0, 1 - 1e-7))
family("count_nonzero", over((*MASKS, ext.float32)))
for name in ("var", "std"):
    family(name, over(), torch=lambda t, x, axis, name=name: getattr(x, name)(axis, correction=0))
family(
    "linalg.vector_norm",
    along(),
    lambda xp, x, axis: xp.linalg.vector_norm(x, axis=axis),
    torch=lambda t, x, axis: t.linalg.vector_norm(x, dim=axis),
)
family("allclose", two(WIDE), lambda xp, a, b: xp.asarray(xp.allclose(a, b), device=a.device))
family("linalg.matrix_norm", matrices())
family("vecdot", lambda d: (x := d.tensor(ranks=(2, 3)), x), torch="linalg.vecdot")
family("linalg.trace", one(WIDE, ranks=[2]), torch="trace")

work("scans", "cumulative_sum", along(REALS), lambda xp, x, axis: xp.cumulative_sum(x, axis=axis), torch="cumsum")
work(
    "scans",
    "cumulative_prod",
    _signs,
    lambda xp, x, axis: xp.cumulative_prod(x, axis=axis),
    torch="cumprod",
)
