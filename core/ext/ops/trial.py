"""The trial that a backend which has never run on real hardware must pass before it is chosen automatically."""

from __future__ import annotations

import numpy as np

from ext import lang as kl
from ext.backend.opened import Device
from ext.ops.conversion import asarray
from ext.ops.creation import empty
from ext.ops.reductions import sum

_GROUPS, _GROUP = 3, 32


@kl.kernel
def _trial(x: kl.In, out: kl.Out, divisor: int, scale: float) -> None:
    i = kl.global_id()
    out[i] = x[i] // divisor * scale + kl.group_sum(x[i])


def passes_trial(device: Device) -> bool:
    """Whether transfers, scalars, floor division, shared memory and subgroups all give the right answer."""
    data = np.arange(_GROUPS * _GROUP, dtype=np.int32) - 40
    x = asarray(data, device=device)
    if device.engine.compiler is None:
        return bool(sum(x // 3).item() == (data // 3).sum())
    out = empty(data.shape, device=device)
    _trial.launch(x, out, 3, 0.5, groups=_GROUPS, group=_GROUP)
    return np.array_equal(out.numpy(), data // 3 * 0.5 + data.reshape(_GROUPS, -1).sum(axis=1).repeat(_GROUP))
