"""Reductions and scans over a whole group, written in the kernel language. Every thread must reach them."""

from __future__ import annotations

from typing import Any

from ext.dtypes import float32, int32
from ext.lang.frontend.functions import func
from ext.lang.frontend.mathematics import cast, maximum, minimum, where
from ext.lang.threads.all_reduce import all_reduce
from ext.lang.threads.arrays import load, shared
from ext.lang.threads.groups import (
    barrier,
    group_size,
    subgroup_id,
    subgroup_lane,
    subgroup_max,
    subgroup_min,
    subgroup_shuffle,
    subgroup_size,
    subgroup_sum,
    unroll,
)


@func
def _reduce(value: Any, in_subgroup: Any, combine: Any) -> Any:
    return all_reduce([[value]], lambda a, b: [combine(a[0], b[0])], group_size(None), 1, in_subgroup)[0][0]


@func
def _summable(value: Any) -> Any:
    narrow = value.dtype.bits < 32
    return cast(value, (float32 if value.dtype.is_float else int32) if narrow else value.dtype)


@func
def group_sum(value: Any) -> Any:
    """The sum over the group, in every thread. Types under 32 bits are summed in 32.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_sum(kl.global_id())
    >>> out = ext.zeros(8, ext.int32)
    >>> fill.launch(out, groups=2, group=4)
    >>> out.tolist()
    [6, 6, 6, 6, 22, 22, 22, 22]
    """
    return _reduce(_summable(value), subgroup_sum, lambda a, b: a + b)


@func
def group_min(value: Any) -> Any:
    """The minimum over the group, in every thread.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_min(kl.global_id())
    >>> out = ext.zeros(8, ext.int32)
    >>> fill.launch(out, groups=2, group=4)
    >>> out.tolist()
    [0, 0, 0, 0, 4, 4, 4, 4]
    """
    return _reduce(value, subgroup_min, minimum)


@func
def group_max(value: Any) -> Any:
    """The maximum over the group, in every thread.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_max(kl.global_id())
    >>> out = ext.zeros(8, ext.int32)
    >>> fill.launch(out, groups=2, group=4)
    >>> out.tolist()
    [3, 3, 3, 3, 7, 7, 7, 7]
    """
    return _reduce(value, subgroup_max, maximum)


@func
def group_scan(value: Any, exclusive: bool = False) -> Any:
    """The prefix sum over the group, in the order of `kl.local_index`. `exclusive` leaves out this thread's value.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_scan(kl.global_id())
    >>> out = ext.zeros(8, ext.int32)
    >>> fill.launch(out, groups=2, group=4)
    >>> out.tolist()
    [0, 1, 3, 6, 4, 9, 15, 22]
    """
    value = _summable(value)
    lane, own = subgroup_lane(), subgroup_id()
    for step in unroll(subgroup_size().bit_length() - 1):
        value += subgroup_shuffle(value, lane - (1 << step))
    count = -(-group_size(None) // subgroup_size())
    result = subgroup_shuffle(value, lane - 1) if exclusive else value
    if count == 1:
        return result
    totals = shared((count, value.width), value.dtype)
    last = lane == where(own == count - 1, (group_size(None) - 1) % subgroup_size(), subgroup_size() - 1)
    for step in unroll((count - 1).bit_length() + 1):
        if last:
            totals[own, 0] = value
        barrier()
        before = load(totals, (own - (1 << step if 1 << step < count else 1), 0), width=value.width)
        barrier()
        value += before
    return result + before
