"""What a target asks of lowering."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from ext.dtypes import DType


def _frozen(names: Iterable[str]) -> frozenset[str]:
    return frozenset(names)


@attrs.frozen(kw_only=True)
class Lowering:
    """The instructions that a target keeps, beyond the required ones. The defaults keep nothing.

    `native` names an opcode ("exp") or an opcode on one dtype ("exp.float32"). It may hold the maths functions,
    "copysign", "min" and "max" (which must propagate NaN), "from_half" and "to_half" (between float32 and the bits
    of a float16 in a uint32, rounding to nearest even), "to_bfloat" and "from_e4m3" (likewise), "subgroup_add",
    "subgroup_min" and "subgroup_max", and on floats "atomic_add".
    "shared_words" extends `words` to shared arrays, "pick", "lookup",
    "prefetch" and "int64_offsets" (a read or write may have one, whatever the kernel's index dtype) go with `vectors`,
    and "matrix" says that the target prints the instructions of its `Properties.matrix`.

    >>> options = ext.compiler.Lowering(native=frozenset({"exp.float32"}))
    >>> options.has("exp", ext.float32), options.has("exp", ext.float64)
    (True, False)
    """

    native: frozenset[str] = attrs.field(default=frozenset(), converter=_frozen)
    #: Keep vectors. A vector read or write covers consecutive elements, and its mask is a scalar or a vector.
    vectors: bool = False
    #: Move aligned vectors of buffers with read_words(memory, offset, mask) and write_words(..., value), whose
    #: value is 1, 2 or 4 uint32 and whose offset is aligned to that size. Only pack and extract touch it.
    words: bool = False
    #: Keep the masks of memory instructions; a masked-off read gives 0. Otherwise each mask is the constant True.
    masks: bool = False
    #: Keep thread_id and group_id, and run exactly the extents. Otherwise they come from hardware_group(axis).
    grid: bool = False

    def has(self, op: str, dtype: DType) -> bool:
        """Whether the target prints this instruction itself."""
        return op in self.native or f"{op}.{dtype}" in self.native
