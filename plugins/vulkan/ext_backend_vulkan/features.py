"""What generated code may use beyond `Properties`, and the targets that need no device."""

from __future__ import annotations

import attrs

from ext.compiler import MatrixInstruction, Properties, dtypes_with
from ext.dtypes import DType, bfloat16, float16, float32
from ext_backend_vulkan.layouts import Orders, spanned


@attrs.frozen(kw_only=True)
class Features:
    """The defaults are what every Vulkan 1.2 device has. Widths are in bits."""

    #: The integers under 32 bits that memory can hold. The others are packed into words.
    narrow_widths: tuple[int, ...] = ()
    #: The floats for which the driver can be told to keep NaN, infinity and the sign of zero.
    preserved_widths: tuple[int, ...] = ()
    #: The floats with an atomic addition, in both buffers and shared memory.
    atomic_add_widths: tuple[int, ...] = ()
    #: The floats that share float16's modes, if it can round to even and keep subnormals; else empty.
    half_mode_widths: tuple[int, ...] = ()
    #: Whether shared memory can have an explicit layout, and so be accessed as several types of any width.
    shared_layout: bool = False
    #: Whether the driver can be told to reconverge a subgroup after a branch.
    reconvergence: bool = False
    #: Whether float32 division and square roots are correctly rounded. Vulkan allows them a few ulp.
    exact_division: bool = False
    #: Whether float64 `round` and `trunc` can be trusted.
    rounds_doubles: bool = True
    #: Whether fma is fused and exp2 is within 2 ulp everywhere. Vulkan allows it 3 + 2|x| ulp.
    accurate_exp2: bool = False
    #: By position in `Properties.matrix`, where the driver keeps a lane's elements. The default is the tables' order.
    element_orders: tuple[tuple[int, Orders], ...] = ()
    max_push_bytes: int = 128
    max_uniform_bytes: int = 16384


def _tensor_core(dtype: DType, n: int) -> MatrixInstruction:
    """One or two of NVIDIA's m16n8k16, side by side."""
    lanes, second = [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(0, 8)] * (n == 16)
    return MatrixInstruction(
        m=16,
        n=n,
        k=16,
        input=dtype,
        accumulator=float32,
        a_layout=spanned(lanes, [(0, 1), (8, 0), (0, 8)]),
        b_layout=spanned([(column, row) for row, column in lanes], [(1, 0), (8, 0), *second]),
        c_layout=spanned(lanes, [(0, 1), (8, 0), *second]),
    )


_DESKTOP = (
    Properties(subgroup_size=32, compute_units=32, max_buffers=31, max_buffer_bytes=1 << 31),
    Features(
        narrow_widths=(8, 16),
        preserved_widths=(16, 32, 64),
        atomic_add_widths=(32,),
        half_mode_widths=(16,),
        shared_layout=True,
        reconvergence=True,
    ),
)
#: NVIDIA's driver fails to compile a kernel with over 15 KiB of local arrays. Vulkan has no query for that limit.
NVIDIA_LOCAL_BYTES = 15360
TARGETS = {
    "desktop": _DESKTOP,
    "nvidia": (
        attrs.evolve(
            _DESKTOP[0],
            max_shared_bytes=49152,
            max_local_bytes=NVIDIA_LOCAL_BYTES,
            matrix=tuple(_tensor_core(dtype, n) for n in (16, 8) for dtype in (float16, bfloat16)),
            intrinsics=frozenset({"mma", "mma_load"}),
        ),
        attrs.evolve(_DESKTOP[1], accurate_exp2=True),
    ),
    "baseline": (
        Properties(
            dtypes=dtypes_with(int64=False, float64=False),
            group_size=128,
            max_group_size=128,
            max_shared_bytes=16384,
            max_buffers=8,
            max_buffer_bytes=1 << 27,
            atomics_64=False,
        ),
        Features(),
    ),
}
