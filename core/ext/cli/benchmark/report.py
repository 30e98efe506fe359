"""Summarises the rows by family."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ext.cli.benchmark.running import Measurement
from ext.cli.common import print_table

LARGE_BYTES, STREAMING_BYTES = 1 << 20, 10 << 20


class Summary(NamedTuple):
    """Geometric means. A speed-up is the peer's time over ours, and counts the rows of 1 MiB and more."""

    family: str
    rows: int
    speed_up: float | None
    worst: float | None
    worst_work: str | None
    #: Over the rows of 10 MiB and more: the bandwidth of inputs and results, as a share of a copy's.
    bandwidth: float | None
    #: The speed-up of the rows under 1 MiB, which measure the host's work.
    small: float | None


def speed_up(row: Measurement) -> float:
    """The speed-up of a row that was timed."""
    assert row.seconds and row.peer_seconds
    return row.peer_seconds / row.seconds


def _mean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _summary(family: str, rows: Sequence[Measurement], copy_rate: float) -> Summary:
    large = [row for row in rows if row.nbytes >= LARGE_BYTES]
    worst = min(large, key=speed_up, default=None)
    shares = [row.moved / row.seconds / copy_rate for row in rows if row.nbytes >= STREAMING_BYTES and row.seconds]
    small = [speed_up(row) for row in rows if row.nbytes < LARGE_BYTES]
    speed = _mean(list(map(speed_up, large)))
    return Summary(
        family, len(large), speed, worst and speed_up(worst), worst and worst.work, _mean(shares), _mean(small)
    )


def summaries(rows: Sequence[Measurement], copy_rate: float) -> list[Summary]:
    """One for each family, and one for "all"."""
    timed = [row for row in rows if row.seconds]
    families = dict.fromkeys(row.family for row in timed)
    found = [_summary(family, [row for row in timed if row.family == family], copy_rate) for family in families]
    return [*found, _summary("all", timed, copy_rate)]


def print_summaries(found: Sequence[Summary]) -> None:
    """Print them as a table."""

    def times(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}x"

    lines = [
        (
            s.family,
            s.rows,
            times(s.speed_up),
            f"{s.bandwidth:.0%}" if s.bandwidth else "-",
            times(s.small),
            f"{times(s.worst)} {s.worst_work or ''}",
        )
        for s in found
    ]
    print_table([("family", "rows", "speed-up", "of a copy", "under 1 MiB", "worst row"), *lines])
