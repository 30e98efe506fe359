"""Small launches through the wgpu package alone: the yardstick for the `wgpu` backend's cost per launch."""

from __future__ import annotations

from collections.abc import Callable

import wgpu  # type: ignore[import-untyped]

_THREADS = 64
_SOURCE = f"""
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size({_THREADS})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {{ x[id.x] += 1.0; }}
"""


def bare_launches() -> Callable[[int], None]:
    """A function that makes that many dependent launches in one compute pass, and then waits once."""
    device = wgpu.gpu.request_adapter_sync(power_preference="high-performance").request_device_sync()
    module = device.create_shader_module(code=_SOURCE)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    buffer = device.create_buffer(size=4 * _THREADS, usage=wgpu.BufferUsage.STORAGE)
    bindings = device.create_bind_group(
        layout=pipeline.get_bind_group_layout(0), entries=[{"binding": 0, "resource": buffer}]
    )

    def launches(count: int) -> None:
        encoder = device.create_command_encoder()
        commands = encoder.begin_compute_pass()
        for _ in range(count):
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, bindings)
            commands.dispatch_workgroups(1)
        commands.end()
        device.queue.submit([encoder.finish()])
        device.queue.on_submitted_work_done_sync()

    return launches
