"""Depthwise convolutions, and others with so few channels per group that they are vectorised across groups.

The image is read as `Patches` of shape [channel, position, tap and group]. Weights are [filter, channel, tap, group],
and results [filter, position, group].
"""

from __future__ import annotations

from ext import lang as kl

_MOST_UNROLLED = 27


@kl.block
def forward(
    patches: kl.In, w: kl.In, bias: kl.In | None, out: kl.Out, taps: kl.Const[int], pitch: kl.Const[int]
) -> None:
    """`pitch` is the number of groups, with their padding."""
    for f, p, g in kl.grid(range(out.shape[0]), kl.tiles(out.shape[1]), kl.tiles(out.shape[2])):
        acc = kl.zeros((p, g), kl.widened(out.dtype))
        for c in range(w.shape[1]):
            for tap in kl.unroll(taps) if taps <= _MOST_UNROLLED else range(taps):
                acc += kl.load(patches, (c, p.index[:, None], tap * pitch + g.index)) * w[f, c, tap, g]
        out[f, p, g] = acc if bias is None else acc + bias[f, g]


@kl.kernel
def forward_by_rows(
    rows: kl.In,
    w: kl.In,
    bias: kl.In | None,
    out: kl.Out,
    origin: int,
    windows: kl.Const[tuple[tuple[int, ...], ...]],
    columns: kl.Const[tuple[int, ...]],
    stride: int,
    pitch: int,
    width: kl.Const[int],
) -> None:
    """For a CPU. A thread keeps a run of adjacent results in registers, so that their windows share each load.

    `rows` has the patches over all axes but the last: [column, row, tap and channel and group]. `windows` has the
    columns that each result of a run reads, and `columns` is their union. The result is [row, filter, column, group].
    """
    row, f, first, g = kl.global_id(0), kl.global_id(1), kl.global_id(2) * len(windows), kl.global_id(3) * width
    wide, taps = kl.widened(out.dtype), len(windows[0])
    zeros, left = kl.vector(kl.cast(0, wide), width=width), origin + first * stride
    totals = [zeros if bias is None else kl.load(bias, (f, g), width=width, dtype=wide)] * len(windows)
    for outer in range(w.shape[2] // taps):
        for c in range(w.shape[1]):
            weights = [kl.load(w, (f, c, outer * taps + tap, g), width=width, dtype=wide) for tap in range(taps)]
            for column in columns:
                x = kl.load(rows, (left + column, row, (outer * w.shape[1] + c) * pitch + g), width=width, dtype=wide)
                totals = [
                    total + x * weights[own.index(column)] if column in own else total
                    for total, own in zip(totals, windows)
                ]
    for n, total in enumerate(totals):
        kl.store(out, (row, f, first + n, g), total)


@kl.block
def weight_gradient(patches: kl.In, grad: kl.In, span: int, parts: kl.Out, pitch: kl.Const[int]) -> None:
    """A partial gradient of the weights for every `span` positions."""
    count, filters, channels, taps, groups = parts.shape
    for s, f, c, tap, g in kl.grid(range(count), range(filters), range(channels), range(taps), kl.tiles(groups)):
        acc = kl.zeros((g,), parts.dtype)
        for p in kl.tiles(s * span, min((s + 1) * span, grad.shape[1])):
            acc += (kl.load(patches, (c, p.index[:, None], tap * pitch + g.index)) * grad[f, p, g]).sum(axis=0)
        parts[s, f, c, tap, g] = acc
