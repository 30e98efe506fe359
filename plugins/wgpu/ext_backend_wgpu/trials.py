"""Small shaders that measure what neither WGSL nor the adapter will promise."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ext.errors import CompileError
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

_HALVES = """
@compute @workgroup_size(THREADS) fn main(@builtin(local_invocation_index) own: u32) {
  let code = pack2x16float(vec2(bitcast<f32>(data[own]), 0.0));
  data[own] = bitcast<u32>(unpack2x16float(code).x);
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


def converts_halves_exactly(queue: Queue) -> bool:
    """WGSL leaves the rounding to float16 open, and also what becomes of subnormals, overflow and NaN."""
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-14 - 2.0**-25, 65520.0]
    data = np.array([*ties, 0.0, 2.0**-24, 1e9, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        data = np.concatenate([data, np.nextafter(data, 0), np.nextafter(data, np.inf), -data])
        expected = data.astype(np.float16).astype(np.float32)
    found = _run(queue, _HALVES, data.size, data.view(np.uint32)).view(np.float32)
    return np.array_equal(found, expected, equal_nan=True)
