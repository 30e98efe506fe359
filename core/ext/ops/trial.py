"""The trial kernels that a device must pass before it is chosen automatically, unless its driver is verified."""

from __future__ import annotations

import numpy as np

from ext import lang as kl
from ext.backend.device import Device
from ext.dispatch import watching
from ext.dtypes import DType
from ext.ops.conversion import asarray
from ext.ops.creation import empty
from ext.ops.reductions import sum

_GROUPS, _GROUP, _SIDE = 3, 32, 64


def trial_failure(device: Device) -> str | None:
    """A description of the trial that failed, if any did."""
    with watching.only():
        if not _basics_work(device):
            return "a trial kernel gave a wrong answer"
        if device.engine.compiler is None:
            return None
        if device.properties.subgroup_size > 1 and not _subgroups_work(device):
            return "a trial of its subgroups gave a wrong answer"
        for dtype in dict.fromkeys(each.input for each in device.properties.matrix if each.input.bits == 16):
            if not _product_works(device, dtype):
                return f"a trial of its {dtype} matrix instructions gave a wrong answer"
    return None


@kl.kernel
def _basics(x: kl.In, out: kl.Out, divisor: int, scale: float) -> None:
    i = kl.global_id()
    out[i] = x[i] // divisor * scale + kl.group_sum(x[i])


def _basics_work(device: Device) -> bool:
    """Transfers, scalars, floor division and shared memory."""
    data = np.arange(_GROUPS * _GROUP, dtype=np.int32) - 40
    x = asarray(data, device=device)
    if device.engine.compiler is None:
        return bool(sum(x // 3).item() == (data // 3).sum())
    out = empty(data.shape, device=device)
    _basics.launch(x, out, 3, 0.5, groups=_GROUPS, group=_GROUP)
    return np.array_equal(out.numpy(), data // 3 * 0.5 + data.reshape(_GROUPS, -1).sum(axis=1).repeat(_GROUP))


@kl.kernel
def _subgroups(x: kl.In, sums: kl.Out, rotated: kl.Out) -> None:
    i = kl.global_id()
    sums[i] = kl.subgroup_sum(x[i])
    rotated[i] = kl.subgroup_shuffle(x[i], (kl.subgroup_lane() + 1) % kl.subgroup_size())


def _subgroups_work(device: Device) -> bool:
    """Subgroups have the size that the device reports, and threads fill their lanes in order."""
    lanes = device.properties.subgroup_size
    each = min(2, device.properties.max_group_size // lanes)
    data = np.arange(_GROUPS * each * lanes, dtype=np.int32).reshape(-1, lanes) ** 2
    x, sums, rotated = (asarray(values.ravel(), device=device) for values in (data, -data, -data))
    _subgroups.launch(x, sums, rotated, groups=_GROUPS, group=each * lanes)
    expected = data.sum(axis=1).repeat(lanes), np.roll(data, -1, axis=1).ravel()
    return np.array_equal((sums.numpy(), rotated.numpy()), expected)


@kl.block
def _product(a: kl.In, b: kl.In, out: kl.Out) -> None:
    for m, n in kl.grid(kl.tiles(a.shape[0]), kl.tiles(b.shape[1])):
        acc = kl.zeros((m, n), out.dtype)
        for k in kl.tiles(a.shape[1]):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


def _product_works(device: Device, dtype: DType) -> bool:
    """A matmul of small integers, which sum exactly."""
    a, b = np.random.default_rng(0).integers(-3, 4, (2, _SIDE, _SIDE)).astype(np.float32)
    out = empty(a.shape, device=device)
    _product.launch(*(asarray(each.astype(dtype.dtype), device=device) for each in (a, b)), out)
    return np.array_equal(out.numpy(), a @ b)
