"""What generated code may use beyond `Properties`, and the targets that need no device."""

from __future__ import annotations

import attrs

from ext.compiler import Properties, dtypes_with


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
    #: Whether shared memory can be laid out by hand, and so be seen as several types, of any width.
    shared_layout: bool = False
    #: Whether the driver can be told to bring a subgroup together again after a branch.
    reconvergence: bool = False
    #: Whether float32 division and square roots are correctly rounded. Vulkan allows them a few ulp.
    exact_division: bool = False
    #: Whether fma is fused and exp2 is within 2 ulp everywhere. Vulkan allows it 3 + 2|x| ulp.
    accurate_exp2: bool = False
    max_push_bytes: int = 128
    max_uniform_bytes: int = 16384


TARGETS = {
    "desktop": (
        Properties(subgroup_size=32, compute_units=32, max_buffers=31, max_buffer_bytes=1 << 31),
        Features(
            narrow_widths=(8, 16),
            preserved_widths=(16, 32, 64),
            atomic_add_widths=(32,),
            half_mode_widths=(16,),
            shared_layout=True,
            reconvergence=True,
        ),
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
