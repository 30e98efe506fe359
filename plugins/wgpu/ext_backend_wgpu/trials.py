"""Small shaders that measure what neither WGSL nor the adapter will promise."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext.errors import CompileError
from ext_backend_wgpu.dialect import HARDWARE_EXP
from ext_backend_wgpu.queue import Queue

_TURNS = 70_000

_LOOP = """
@compute @workgroup_size(1) fn main() {
  var state = 0u;
  for (var turn = 0u; turn < data[0]; turn++) { state = (state ^ (state >> 20u)) * data[1] + 1u; data[2] = turn; }
  data[1] = state;
}"""

_LANES = """
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) own: u32, @builtin(subgroup_size) size: u32) {
  data[2u * own] = size;
  data[2u * own + 1u] = subgroupShuffle(own, (own & (size - 1u)) ^ 1u);
}"""

_EACH = """
@compute @workgroup_size(THREADS) fn main(@builtin(local_invocation_index) own: u32) {
  let word = data[own];
  let x = bitcast<f32>(word);
  data[own] = bitcast<u32>(FORMULA);
}"""


def _run(queue: Queue, shader: str, threads: int, data: NDArray[np.uint32]) -> NDArray[np.uint32]:
    source = "@group(0) @binding(0) var<storage, read_write> data: array<u32>;"
    source += shader.replace("THREADS", str(threads))
    program = queue.gpu.program("a trial", source.encode(), ("write",), None)
    buffer = queue.gpu.buffer(data.nbytes)
    queue.write(buffer, data.view(np.uint8))
    queue.dispatch(program, [buffer], b"", (1, 1, 1), threads)
    return queue.read(buffer, 0, data.nbytes).view(np.uint32)


def finishes_long_loops(queue: Queue) -> bool:
    """Mesa 22.3's llvmpipe leaves a loop after 65,535 turns, and says nothing."""
    return bool(_run(queue, _LOOP, 1, np.array([_TURNS, 3, 0], np.uint32))[2] == _TURNS - 1)


def subgroup_size(queue: Queue) -> int:
    """The size of a subgroup, if it is fixed and a group's threads fill its lanes in order; else 1."""
    adapter = queue.gpu.adapter
    if "subgroups" not in adapter.features or not adapter.fixed_subgroups:
        return 1
    threads = 126  # so that the last subgroup is not full
    try:
        sizes, partners = _run(queue, _LANES, threads, np.zeros(2 * threads, np.uint32)).reshape(-1, 2).T
    except CompileError:
        return 1
    return int(sizes[0]) if (sizes == sizes[0]).all() and (partners == np.arange(threads) ^ 1).all() else 1


def _evaluate(queue: Queue, formula: str, data: NDArray[Any]) -> NDArray[np.uint32]:
    """The bits of a formula in `word`, or in the float `x`, for each of at most 128 words."""
    return _run(queue, HARDWARE_EXP + _EACH.replace("FORMULA", formula), data.size, data.view(np.uint32))


def accurate_instructions(queue: Queue) -> tuple[str, ...]:
    """The instructions whose short forms give the right answers on this adapter."""
    verdicts = {**_half_conversions(queue), "exp.float32": _has_accurate_exp(queue)}
    return tuple(name for name, right in verdicts.items() if right)


def _half_conversions(queue: Queue) -> dict[str, bool]:
    """WGSL leaves the rounding to float16 open, and also what becomes of subnormals, overflow and NaN."""
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-14 - 2.0**-25, 65520.0]
    data = np.array([*ties, 0.0, 2.0**-24, 1e9, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        data = np.concatenate([data, np.nextafter(data, 0), np.nextafter(data, np.inf), -data])
        expected = data.astype(np.float16)
    # In one shader the two conversions could cancel.
    packed = _evaluate(queue, "pack2x16float(vec2(x, 0.0))", data).astype(np.uint16).view(np.float16)
    unpacked = _evaluate(queue, "unpack2x16float(word).x", expected.view(np.uint16).astype(np.uint32))
    return {
        "from_half": np.array_equal(unpacked.view(np.float32), expected, equal_nan=True),
        "to_half": np.array_equal(packed, expected, equal_nan=True),
    }


def _has_accurate_exp(queue: Queue) -> bool:
    """Whether `HARDWARE_EXP`, a third of the length of core's exp, stays within a few ulp over the whole range."""
    edges = np.array([0, 1e-20, 200, 1e18, 3e38, np.inf, np.nan])
    data = np.concatenate([np.linspace(-87, 88.7, 100), edges, -edges]).astype(np.float32)
    found = _evaluate(queue, "hardware_exp(x, arrayLength(&data) - THREADS)", data).view(np.float32)
    with np.errstate(all="ignore"):
        expected = np.exp(data.astype(np.float64)).astype(np.float32)
    return bool(np.allclose(found, expected, rtol=6 * 2.0**-23, atol=0, equal_nan=True) and found[100] == 1)
