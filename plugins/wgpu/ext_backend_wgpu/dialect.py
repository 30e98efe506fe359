"""What one adapter's WGSL offers beyond the standard, where `Properties` has no field for it."""

from __future__ import annotations

import attrs

from ext.compiler import Kernel

#: Follows a kernel's parameters, and keeps their size a multiple of 8. A shader compiler cannot know its value.
ZEROS = bytes(8)

#: The most that one uniform binding holds on every adapter.
MAX_PARAMETER_BYTES = 16384

#: e^x = 2^t (1 + r), where the fma recovers what rounding t lost. Saturating keeps r finite where t is not.
HARDWARE_EXP = """fn hardware_exp(x: f32, zero: u32) -> f32 {
  let t = x * bitcast<f32>(0x3fb8aa3bu | zero);
  let r = fma(t, -0.6931471805599453f, x);
  return exp2(t) * (saturate(r + 0.5f) + 0.5f);
}"""


@attrs.frozen(kw_only=True)
class Dialect:
    """The defaults are what every WebGPU implementation has."""

    #: A group is one-dimensional, so this bounds its size.
    max_group_x: int = 256
    #: The largest parameter block that can travel in the command itself.
    immediate_bytes: int = 0
    #: `atomic<f32>` exists in buffers.
    float_atomics: bool = False
    #: A write to one component of a vector in memory leaves the others alone, also for other threads.
    component_writes: bool = False
    #: Float32 division and square roots are correctly rounded. On a GPU they start from an approximate reciprocal.
    exact_rounding: bool = False
    #: Float64 `round` and `trunc` can be trusted.
    rounds_doubles: bool = True
    #: Those of "from_half", "to_half" and "exp.float32" whose short forms are accurate, which WGSL does not promise.
    accurate: tuple[str, ...] = ()


def block_bytes(kernel: Kernel) -> int:
    """The size of the parameter block as the shader declares it."""
    return kernel.parameters.size + len(ZEROS)
