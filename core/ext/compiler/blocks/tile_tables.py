"""The matmul schedules that `tile_sizes` chooses among on a GPU, with their measured rates."""

from __future__ import annotations

from typing import NamedTuple


class MatmulSchedule(NamedTuple):
    """A matmul's schedule. The compiler picks each field that is None."""

    m: int
    n: int
    k: int | None = None
    subgroups: int | None = None
    stages: int | None = None
    #: Whether the operands are swapped, so that n runs along the MMA's rows.
    flipped: bool = False
    thin: bool = False
    #: The length of each k split, in units of `tile_sizes.SPAN_UNIT`; 0 for no split-K.
    span: int = 0


class TileOption(NamedTuple):
    """A schedule and its cycles per element of k: for a block alone on a multiprocessor, and for each of several."""

    tiles: MatmulSchedule
    alone: float
    shared: float


def _measured(*rows: tuple[int, int, int, int, int, float, float], flipped: bool = False) -> list[TileOption]:
    return [TileOption(MatmulSchedule(*row[:4], row[4] or None, flipped), *row[5:]) for row in rows]


# Fitted to timings on Hopper: m, n, k, subgroups, stages or 0, and the two rates. First, warpgroup instructions.
HALVES = _measured(
    (128, 256, 64, 8, 4, 17.0, 17.3),
    (256, 128, 64, 8, 4, 17.2, 17.5),
    (128, 128, 64, 8, 3, 14.0, 9.6),
    (128, 128, 64, 8, 6, 9.3, 9.9),
    (128, 64, 64, 4, 4, 10.3, 7.2),
    (64, 128, 64, 4, 4, 9.1, 6.5),
    (64, 128, 128, 4, 4, 6.2, 6.8),
    (64, 64, 128, 4, 4, 5.0, 5.6),
) + _measured((32, 64, 128, 4, 4, 4.6, 3.1), flipped=True)
# Sizes between the powers of two, which fill the last wave of blocks. Only `wgmma`'s columns can have such a size.
BETWEEN = _measured((128, 192, 64, 8, 4, 13.2, 13.7), (256, 160, 64, 8, 3, 22.0, 23.3)) + _measured(
    (224, 128, 64, 8, 4, 15.3, 15.8), (192, 128, 64, 8, 4, 13.5, 14.0), (96, 128, 64, 8, 6, 8.2, 8.5), flipped=True
)
DECODED = _measured(
    (256, 128, 128, 8, 0, 17.1, 17.1),  # three stages, or two if the weights must go through shared memory
    (224, 128, 128, 8, 0, 16.0, 16.0),
    (192, 128, 128, 8, 0, 15.4, 15.4),
    (160, 128, 128, 8, 0, 13.3, 13.3),
    (128, 128, 128, 8, 3, 11.5, 11.9),
    (128, 64, 128, 4, 3, 11.0, 6.9),
    (96, 64, 128, 4, 3, 9.3, 6.3),
    (64, 64, 256, 4, 3, 6.2, 4.9),
    (48, 64, 256, 4, 3, 5.7, 4.7),
    (32, 64, 256, 4, 3, 5.4, 4.0),
    flipped=True,
)
BYTES = _measured(
    (128, 128, 256, 8, 3, 5.5, 5.8),
    (64, 128, 128, 4, 4, 5.3, 3.3),
    (64, 64, 256, 4, 3, 4.2, 2.9),
) + _measured((16, 64, 512, 4, 3, 4.8, 2.7), flipped=True)
# Register tiles of float32, with asynchronous copies.
COPIED_FLOATS = _measured(
    (64, 64, 32, 4, 0, 62.0, 48.0),
    (32, 64, 32, 2, 0, 58.0, 27.0),
    (32, 32, 32, 2, 0, 54.0, 18.0),
    (16, 64, 32, 4, 0, 38.0, 22.0),
    (64, 16, 32, 4, 0, 38.0, 21.0),
    (16, 16, 32, 2, 0, 30.0, 8.0),
)
# With no asynchronous copies and 48 KiB of shared memory: fragments through Vulkan, and float32 through wgpu.
FRAGMENTS = _measured(
    (128, 256, 32, 8, 0, 60.0, 58.0),
    (128, 128, 64, 8, 0, 32.5, 32.5),
    (64, 128, 64, 4, 0, 30.0, 29.0),
    (64, 64, 64, 4, 0, 22.0, 19.0),
    (32, 64, 128, 4, 0, 18.0, 15.0),
    (16, 64, 128, 4, 0, 14.0, 11.0),
)
DECODED_FRAGMENTS = _measured(
    (256, 128, 32, 8, 0, 60.0, 58.0),
    (128, 128, 64, 8, 0, 35.0, 33.0),
    (64, 128, 64, 4, 0, 26.0, 25.0),
    (64, 64, 64, 4, 0, 17.0, 17.0),
    (16, 64, 128, 4, 0, 12.0, 12.0),
)
FLOATS = _measured(
    (128, 128, 16, 8, 0, 250.0, 240.0),
    (64, 64, 16, 4, 0, 95.0, 68.0),
    (32, 128, 16, 4, 0, 100.0, 74.0),
    (32, 64, 32, 4, 0, 60.0, 50.0),
    (16, 128, 32, 4, 0, 75.0, 68.0),
)
