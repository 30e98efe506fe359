"""Factorisations and solvers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ext.cli.benchmark.inputs import WIDE, Draw
from ext.cli.benchmark.workloads.table import Arguments, work


def _systems(count: int = 1, *options: Any) -> Arguments:
    """Batches of matrices. Work grows far faster than size, so they have a small part of the row's bytes."""

    def draw(d: Draw) -> tuple[Any, ...]:
        size = min(d.size(dtype := d.dtype(WIDE)) // 16, 5 << 16)
        n = d.extent(4, min(max(math.isqrt(size), 4), 256))
        return *[d.like((max(size // n**2, 1), n, n), dtype, form="definite")] * count, *options

    return draw


family = partial(work, "linalg")
family("linalg.cholesky, linalg.det, linalg.eigvalsh, linalg.inv, linalg.matrix_rank, linalg.pinv", _systems())
family("linalg.slogdet, linalg.svdvals", _systems())
family("linalg.solve", _systems(2))
family("linalg.matrix_power", _systems(1, 5))
# Signs, orders and the vectors of close values are not unique.
family("linalg.eigh", _systems(), lambda xp, x: xp.linalg.eigh(x)[0])
family("linalg.svd", _systems(), lambda xp, x: xp.linalg.svd(x)[1])
family("linalg.qr", _systems(), check="sizes")
family("linalg.eig", _systems(), lambda xp, x: xp.linalg.eig(x)[0], check="moments")
family("linalg.eigvals", _systems(), check="moments")
