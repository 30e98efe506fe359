"""What a device can do, as far as kernels and launches need to know."""

from __future__ import annotations

from typing import Literal

import attrs

from ext import dtypes as _dtypes
from ext.dtypes import DType


@attrs.frozen(kw_only=True)
class MatrixInstruction:
    """One tensor-core (MMA) instruction: `c[m, n] += a[m, k] @ b[k, n]`, computed by a whole subgroup.

    A layout gives, for each lane, the (row, column) of each element that the lane holds. It is None where the
    hardware keeps that private.

    >>> mma = ext.compiler.MatrixInstruction(m=16, n=8, k=16, input=ext.float16, accumulator=ext.float32)
    >>> ext.compiler.Properties(matrix=(mma,)).matrix[0].k
    16
    """

    m: int
    n: int
    k: int
    input: DType
    accumulator: DType
    a_layout: tuple[tuple[tuple[int, int], ...], ...] | None = attrs.field(default=None, repr=False)
    b_layout: tuple[tuple[tuple[int, int], ...], ...] | None = attrs.field(default=None, repr=False)
    c_layout: tuple[tuple[tuple[int, int], ...], ...] | None = attrs.field(default=None, repr=False)


@attrs.frozen(kw_only=True, cache_hash=True)
class Properties:
    """A device's limits and preferences. Kernels read them at compile time, through `kl.properties()`.

    >>> properties = ext.compiler.Properties(subgroup_size=32, max_shared_bytes=48 * 1024)
    >>> properties.subgroup_size
    32
    """

    #: "gpu" wants many threads with short vectors; "cpu" wants one thread a group, with wide vectors.
    kind: Literal["cpu", "gpu"] = "gpu"
    #: The element types that tensors and kernel values may have.
    dtypes: frozenset[DType] = attrs.field(default=frozenset(_dtypes.ALL), repr=False)
    #: Threads in a subgroup, a power of two. With 1, lowering removes all subgroup operations.
    subgroup_size: int = 1
    #: The group size that libraries start from, and that `threads=` launches get.
    group_size: int = 256
    #: The widest vector that one instruction moves.
    vector_bytes: int = 16
    #: CPU cores, or a GPU's streaming multiprocessors (SMs).
    compute_units: int = 1
    max_group_size: int = 1024
    #: The hardware grid's limits. Larger launches are folded into them.
    max_groups: tuple[int, int, int] = (65535, 65535, 65535)
    max_shared_bytes: int = 32768
    max_local_bytes: int = 65536
    max_buffers: int = 256
    max_buffer_bytes: int = 1 << 62
    atomics_64: bool = True
    matrix: tuple[MatrixInstruction, ...] = ()
    #: The families of `opcodes.INTRINSICS` that the compiler prints, and "tensor_map" where `Operand.tensor_map` is
    #: allowed. "exact_fma" promises a fast, correctly rounded `fma`, and a correctly rounded `div`. "report" and
    #: "python" are the interpreter's.
    intrinsics: frozenset[str] = attrs.field(default=frozenset(), repr=False)


def dtypes_with(*, int64: bool, float64: bool) -> frozenset[DType]:
    """The dtypes of a device with or without these. Lowering takes a float64 apart as a 64-bit integer.

    >>> ext.float64 in ext.compiler.dtypes_with(int64=True, float64=False)
    False
    """
    lacking = set() if int64 else {_dtypes.int64, _dtypes.uint64}
    if not (int64 and float64):
        lacking |= {_dtypes.float64, _dtypes.complex128}
    return frozenset(_dtypes.ALL) - lacking
