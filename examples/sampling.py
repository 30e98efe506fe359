"""Chooses each sequence's next token on the device."""

from __future__ import annotations

import math
from typing import NamedTuple

import ext
from ext import DispatchTensor


class Sampling(NamedTuple):
    #: 0 always takes the most likely token.
    temperature: float = 0.0
    #: Only so many of the most likely tokens may be drawn; 0 for all.
    top_k: int = 0
    #: Of those, only the fewest whose probability reaches this.
    top_p: float = 1.0
    seed: int = 0


def sample(logits: DispatchTensor, how: Sampling, key: DispatchTensor) -> DispatchTensor:
    """A token for each row of `logits`. It advances `key` in place, so that a replay under `ext.jit` draws anew."""
    if how.temperature == 0:
        return ext.argmax(logits, axis=1)
    scores, tokens, count = ext.astype(logits, ext.float32, copy=False), None, logits.shape[1]
    if 0 < how.top_k < count or how.top_p < 1:
        scores, tokens = ext.top_k(scores, min(how.top_k or count, count))
    if how.top_p < 1:
        probabilities = ext.nn.softmax((scores - scores[:, :1]) / how.temperature)
        scores = ext.where(ext.cumulative_sum(probabilities, axis=1) - probabilities >= how.top_p, -math.inf, scores)
    keys = ext.random.split(key)
    key[:] = keys[0]
    # The greatest score, after adding Gumbel noise to each, is a draw from their softmax.
    noise = -ext.log(-ext.log(ext.random.uniform(keys[1], scores.shape)))
    choice = ext.argmax(scores + how.temperature * noise, axis=1)
    return choice if tokens is None else ext.take_along_axis(tokens, choice[:, None], axis=1)[:, 0]
