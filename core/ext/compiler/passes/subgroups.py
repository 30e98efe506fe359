"""Subgroup operations in terms of one primitive: a shuffle of 32 bits from a lane that exists."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ext import dtypes
from ext.compiler.build import apply, bitcast, cast, const, emit, unsigned, where
from ext.compiler.ir import Kernel, Node
from ext.compiler.passes.options import Lowering
from ext.compiler.properties import Properties
from ext.compiler.rewrite import rewrite
from ext.dtypes import DType, int32, uint32, uint64


def lower_subgroups(kernel: Kernel, properties: Properties, options: Lowering) -> Kernel:
    """Expand reductions, and guard shuffles. A group's last subgroup may be short of lanes."""
    size, threads = properties.subgroup_size, kernel.group_size(properties.group_size)

    def own_lane() -> Node:
        return emit("local_index", dtype=int32) & size - 1

    def fetch(value: Node, lane: Node, missing: float) -> Node:
        lanes = const(size, int32)
        if threads % size:
            lanes = apply("min", lanes, threads - (emit("local_index", dtype=int32) & -size))
        exists = unsigned(lane) < unsigned(lanes)
        return where(exists, value if size == 1 else _shuffle(value, where(exists, lane, 0)), missing)

    def reduce(op: str, value: Node) -> Node:
        if size > 1 and options.has(f"subgroup_{op}", value.dtype):
            return emit("subgroup_reduce", value, dtype=value.dtype, attr=op)
        for step in reversed(range(size.bit_length() - 1)):
            partner = own_lane() ^ 1 << step
            other = fetch(value, partner, _identity(op, value.dtype)) if threads % size else _shuffle(value, partner)
            value = apply(op, value, other)
        # With lanes missing, the butterfly is complete only in lane 0.
        return _shuffle(value, const(0, int32)) if threads % size else value

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "shuffle":
            return fetch(args[0], args[1], 0)
        if old.op == "subgroup_reduce":
            return reduce(old.attr, args[0])
        if old.op == "subgroup_id":
            return emit("local_index", dtype=int32) >> size.bit_length() - 1
        return None

    return rewrite(kernel, rule)


def _shuffle(value: Node, lane: Node) -> Node:
    bits = unsigned(value)
    moved = emit("shuffle", cast(bits, uint32), lane, dtype=uint32)
    if bits.dtype is uint64:
        high = emit("shuffle", cast(bits >> 32, uint32), lane, dtype=uint32)
        moved = cast(high, uint64) << 32 | cast(moved, uint64)
    return bitcast(moved, value.dtype) if value.dtype.is_float else cast(moved, value.dtype)


def _identity(op: str, dtype: DType) -> float:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtypes.int_range(dtype)
    return {"add": 0, "min": high, "max": low}[op]
