"""Depthwise convolutions, and others with so few channels per group that they are vectorised across groups.

The image is read as `Patches` of shape [channel, position, tap and group]. Weights are [filter, channel, tap, group],
and results [filter, position, group].
"""

from __future__ import annotations

from ext import dtypes
from ext import lang as kl

_MOST_UNROLLED = 27


@kl.block
def forward(
    patches: kl.In, w: kl.In, bias: kl.In | None, out: kl.Out, taps: kl.Const[int], pitch: kl.Const[int]
) -> None:
    """`pitch` is the number of groups, with their padding."""
    for f, p, g in kl.grid(range(out.shape[0]), kl.tiles(out.shape[1]), kl.tiles(out.shape[2])):
        acc = kl.zeros((p, g), dtypes.float64 if out.dtype == dtypes.float64 else dtypes.float32)
        for c in range(w.shape[1]):
            for tap in kl.unroll(taps) if taps <= _MOST_UNROLLED else range(taps):
                acc += kl.load(patches, (c, p.index[:, None], tap * pitch + g.index)) * w[f, c, tap, g]
        out[f, p, g] = acc if bias is None else acc + bias[f, g]


@kl.block
def weight_gradient(patches: kl.In, grad: kl.In, span: int, parts: kl.Out, pitch: kl.Const[int]) -> None:
    """A partial gradient of the weights for every `span` positions."""
    count, filters, channels, taps, groups = parts.shape
    for s, f, c, tap, g in kl.grid(range(count), range(filters), range(channels), range(taps), kl.tiles(groups)):
        acc = kl.zeros((g,), parts.dtype)
        for p in kl.tiles(s * span, min((s + 1) * span, grad.shape[1])):
            acc += (kl.load(patches, (c, p.index[:, None], tap * pitch + g.index)) * grad[f, p, g]).sum(axis=0)
        parts[s, f, c, tap, g] = acc
