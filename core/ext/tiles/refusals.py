"""Every way to misuse an operand or a partitioning: a stable reason code, and a message made of its numbers."""

from __future__ import annotations

from typing import Any

from ext.errors import Refusal

REASONS = {
    # Values
    "projection_unreadable": "cannot read the projection {text!r}: {problem}",
    "projection_rank": "the projection gives {dimensions} indices, and the values have {rank} axes",
    "runtime_count": "the projection has {expected} run-time numbers (`?`), and {given} were given",
    "runtime_number": "run-time number {position} is {value}; each must fit in 32 bits, and a divisor be at least 1",
    "shape_unfit": "the shape {shape} does not fit the axes {axes}, of which the values hold at most {held}",
    "packing_unknown": "the packing {packing!r} is unknown; use {known}",
    "packed_not_u32": "packed values are uint32 words with at least one axis, not {dtype} with {rank}",
    "width_unfit": "vectors of {width} need a power of two up to 64 that divides the last extent, {extent}, "
    "and a last stride of 1, not {stride}",
    "written_encoded": "packed, scaled or offset values cannot be written; bind the words as a plain operand",
    "axis_missing": "{what} has the axis {axis!r}, which is not among {axes}",
    # Codebooks
    "codebook_of_values_not_indices": "a codebook needs values packed as unsigned indices, not as {packing}",
    "codebook_not_plain": "a codebook is a tensor of real numbers with one axis, and no options",
    "codebook_short": "a codebook of {entries} entries is too short for indices of {bits} bits",
    # Index tables
    "table_not_u32": "an index table is a uint32 operand with no options besides its axes; this one holds {dtype}",
    "table_rank": "an index table needs one axis for each of its keys, and has {rank} for {keys}",
    "placed_twice": "these values are already placed by a table, as {kind}; an operand has one",
    "placed_axis_missing": "the table places the axis {axis!r}, and the values only have {axes}",
    "placed_along_vector": "the table places {axis!r}, along which the values lie in vectors of {width}",
    "keys_cut_at_two_levels": "level {level} is the first to cut one of the keys {keys}, and does not cut them all",
    # Pages
    "paging_keys": "a page table has the two keys (sequence, position), each an axis by itself; this one has {keys}",
    "paging_not_direct": "a pool needs {axis!r} as a whole index of its own, which may only be divided by a constant",
    "paging_moved_by_runs": "values that are placed in runs, or land as a tensor map, cannot be paged",
    "scales_of_a_pool_unpaged": "scales or offsets that span {axis!r} of a pool must be paged themselves",
    # Tensor maps
    "tensor_map_layout": "a tensor map needs 1 to 5 whole axes, a last stride of 1, and an offset and other strides "
    "that are positive multiples of 16 bytes; these values have the strides {strides} and the offset {offset}",
    "tensor_map_unsupported": "this device has no tensor maps, which need NVIDIA sm_90; pass a plain operand",
    "index_of_a_tensor_map": "a tensor map's values land as they lie, so no table can place them",
    "tensor_map_scales": "a tensor map's finest scales must be packed words of block scales",
    "tensor_map_read_directly": "a tensor map is only read and written as tiles",
    "rebound_tensor_map": "a tensor map's descriptor holds its buffer, so it cannot be rebound",
    # Other buffers, and raw vectors
    "rebound_count": "this operand holds {expected} tensors, and {given} were given",
    "rebound_layout": "tensor {position} is {given}, and takes the place of {expected}",
    "vectors_element": "the values are bound as {bound}, not as {asked}",
    "vectors_width": "the values are bound {bound} wide, not {asked}",
    # Partitionings
    "levels_order": "levels go in this order: at most one of groups, then loops, with subgroups before threads",
    "level_size": "level {level} cuts {axis!r} into parts of {size}, which must be at least 1 and divide {within}",
    "sum_in_parts": "{axis!r} is summed in parts, by several groups or threads, that would overwrite each other here; "
    "sum it in a region that spans it, or give the target this axis too",
    "axis_not_static": "{what} needs a compile-time size of {axis!r}; cut it at an earlier level, or make it static",
}


def refuse(reason: str, **numbers: Any) -> Refusal:
    """The error for one of `REASONS`."""
    return Refusal(f"{REASONS[reason].format(**numbers)} [{reason}]", reason, **numbers)
