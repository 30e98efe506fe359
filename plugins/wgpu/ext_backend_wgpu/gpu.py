"""A wgpu device: makes its objects, releases them, and turns what it reports into exceptions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ext.backend import uninterrupted
from ext.errors import BackendUnavailable, CompileError, DeviceError, ExtError, OutOfMemory
from ext_backend_wgpu.adapters import Adapter, ffi, lib, text
from ext_backend_wgpu.dialect import MAX_PARAMETER_BYTES

STORAGE = lib.WGPUBufferUsage_Storage | lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
UNIFORM = lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst
READBACK = lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst

# wgpu may call back for as long as it holds any object of a device, so the callbacks outlive every `Gpu`.
# Each finds its device's list here, by the number in its first user pointer.
_reports: dict[int, list[tuple[int | None, str]]] = {}


def _report(key: Any, kind: int | None, message: Any) -> None:
    _reports.get(int(ffi.cast("uintptr_t", key)), []).append((kind, text(message)))


_ON_ERROR = ffi.callback("WGPUUncapturedErrorCallback", lambda _, kind, words, key, __: _report(key, kind, words))
_ON_LOST = ffi.callback("WGPUDeviceLostCallback", lambda _, __, words, key, ___: _report(key, None, words))


class Handle:
    """A reference to a wgpu object, which is released some time after this is dropped.

    wgpu keeps what queued work uses. Releasing can wait on the driver's locks, so it is left to `Gpu.collect`.
    """

    __slots__ = ("raw", "_release", "_dropped")

    def __init__(self, raw: Any, release: Callable[[Any], None], dropped: deque[Any]) -> None:
        self.raw = raw
        self._release = release
        self._dropped = dropped

    def __del__(self) -> None:
        self._dropped.append((self._release, self.raw))


class Program(NamedTuple):
    """A pipeline, the layout of its buffers, and whether its parameters are immediates."""

    pipeline: Handle
    layout: Handle
    immediate: bool


class Gpu:
    """One thread at a time may call it."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._key = id(self)
        self._reports = _reports[self._key] = []
        self._dropped: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._layouts: dict[tuple[str, ...], Handle] = {}
        #: Why the device cannot be used any more. wgpu ends the process on a submission to a lost device.
        self.failure: str | None = None
        self.device = self._request()
        self.queue = lib.wgpuDeviceGetQueue(self.device)

    def _request(self) -> Any:
        answers = []

        def answered(_: int, device: Any, message: Any, *__: Any) -> None:
            answers.append((device, text(message)))

        features = ffi.new("WGPUFeatureName[]", list(self.adapter.features.values()))
        key, mode = ffi.cast("void *", self._key), lib.WGPUCallbackMode_AllowSpontaneous
        wanted = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": self.adapter.limits,
            "deviceLostCallbackInfo": {"mode": mode, "callback": _ON_LOST, "userdata1": key},
            "uncapturedErrorCallbackInfo": {"callback": _ON_ERROR, "userdata1": key},
        }
        callback = ffi.callback("WGPURequestDeviceCallback", answered)
        lib.wgpuAdapterRequestDevice(
            self.adapter.handle,
            ffi.new("WGPUDeviceDescriptor *", wanted),
            {"mode": mode, "callback": callback},
        )
        # The native library answers before it returns.
        device, message = answers[0]
        if not device:
            del _reports[self._key]
            raise BackendUnavailable(f"{self.adapter.info.description} did not start: {message}")
        return device

    def check(self, doing: str, kind: type[ExtError] = DeviceError) -> None:
        """Raise what wgpu has reported since the last check. It reports within the call that fails."""
        if self._reports:
            reports, self._reports[:] = self._reports[:], []
            code, message = reports[0]
            for other, words in reports:
                if other is None:
                    self.failure = f"the device was lost: {words}"
            if not self.failure:
                # wgpu-native reports a full heap as a validation error.
                full = code == lib.WGPUErrorType_OutOfMemory or "Not enough memory left" in message
                kind = OutOfMemory if full else kind
                raise kind(f"wgpu could not {doing}: {message}")
        if self.failure:
            raise DeviceError(f"wgpu cannot {doing}, because {self.failure}; close it and open it again")

    def collect(self) -> None:
        """Release the objects whose handles have been dropped."""
        while self._dropped:
            release, raw = self._dropped.popleft()
            release(raw)

    @uninterrupted
    def buffer(self, nbytes: int, usage: int = STORAGE) -> Handle:
        """A buffer. It is never destroyed, only released: submitting a destroyed buffer ends the process."""
        self.collect()
        wanted = ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": nbytes})
        buffer = self._own(lib.wgpuDeviceCreateBuffer(self.device, wanted), lib.wgpuBufferRelease)
        self.check(f"allocate {nbytes} bytes")
        return buffer

    def layout(self, kinds: tuple[str, ...]) -> Handle:
        """The layout of bindings that are each "read", "write" or "uniform". Equal layouts are one object."""
        if kinds not in self._layouts:
            types = {
                "read": {"type": lib.WGPUBufferBindingType_ReadOnlyStorage},
                "write": {"type": lib.WGPUBufferBindingType_Storage},
                "uniform": {"type": lib.WGPUBufferBindingType_Uniform, "hasDynamicOffset": True},
            }
            fields = [
                {"binding": i, "visibility": lib.WGPUShaderStage_Compute, "buffer": types[kind]}
                for i, kind in enumerate(kinds)
            ]
            entries = ffi.new("WGPUBindGroupLayoutEntry[]", fields)
            wanted = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": len(kinds), "entries": entries})
            raw = lib.wgpuDeviceCreateBindGroupLayout(self.device, wanted)
            layout = self._own(raw, lib.wgpuBindGroupLayoutRelease)
            self.check(f"lay out {len(kinds)} buffers")
            self._layouts[kinds] = layout
        return self._layouts[kinds]

    @uninterrupted
    def bind(self, layout: Handle, buffers: Sequence[Handle], nbytes: int = (1 << 64) - 1) -> Handle:
        """A bind group of whole buffers, or of their first `nbytes`."""
        entries = ffi.new(
            "WGPUBindGroupEntry[]", [(ffi.NULL, i, buffer.raw, 0, nbytes) for i, buffer in enumerate(buffers)]
        )
        wanted = ffi.new(
            "WGPUBindGroupDescriptor *",
            {"layout": layout.raw, "entryCount": len(buffers), "entries": entries},
        )
        group = self._own(lib.wgpuDeviceCreateBindGroup(self.device, wanted), lib.wgpuBindGroupRelease)
        self.check("bind a kernel's buffers")
        return group

    def bind_parameters(self, buffer: Handle) -> Handle:
        """A bind group that shows the parameter block at a dynamic offset into a uniform buffer."""
        return self.bind(self.layout(("uniform",)), [buffer], MAX_PARAMETER_BYTES)

    @uninterrupted
    def program(self, name: str, code: bytes, access: tuple[str, ...], immediate_bytes: int | None) -> Program:
        """Compile a module with one entry point. With None for `immediate_bytes` it reads a uniform buffer."""
        self.collect()
        layouts = [self.layout(access), *([self.layout(("uniform",))] if immediate_bytes is None else [])]
        raws = ffi.new("WGPUBindGroupLayout[]", [layout.raw for layout in layouts])
        fields = {
            "bindGroupLayoutCount": len(raws),
            "bindGroupLayouts": raws,
            "immediateSize": immediate_bytes or 0,
        }
        raw = lib.wgpuDeviceCreatePipelineLayout(self.device, ffi.new("WGPUPipelineLayoutDescriptor *", fields))
        layout = self._own(raw, lib.wgpuPipelineLayoutRelease)
        module = self._module(code)
        self.check(f"compile {name}", CompileError)
        # This length and no data mean that there is no name, and so the only entry point.
        stage = {"module": module.raw, "entryPoint": (ffi.NULL, int(ffi.cast("size_t", -1)))}
        wanted = ffi.new("WGPUComputePipelineDescriptor *", {"layout": layout.raw, "compute": stage})
        raw = lib.wgpuDeviceCreateComputePipeline(self.device, wanted)
        pipeline = self._own(raw, lib.wgpuComputePipelineRelease)
        self.check(f"compile {name}", CompileError)
        return Program(pipeline, layouts[0], immediate_bytes is not None)

    def _module(self, code: bytes) -> Handle:
        data = ffi.from_buffer(code)
        source = ffi.new("WGPUShaderSourceWGSL *", ((ffi.NULL, lib.WGPUSType_ShaderSourceWGSL), (data, len(code))))
        wanted = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source, "chain")})
        # Lowering has tested every index. wgpu's own clamps cost a matmul 15%, and its loop counters stop unrolling.
        raw = lib.wgpuDeviceCreateShaderModuleTrusted(self.device, wanted, 0)
        return self._own(raw, lib.wgpuShaderModuleRelease)

    def _own(self, raw: Any, release: Callable[[Any], None]) -> Handle:
        return Handle(raw, release, self._dropped)

    def close(self) -> None:
        """Release the device, whose queued work is done. Its memory goes even where handles remain."""
        usable, self.failure = not self.failure, "the device has been closed"
        self._layouts.clear()
        self.collect()
        # Releasing a device polls it, which ends the process if it is lost.
        if usable:
            lib.wgpuQueueRelease(self.queue)
            lib.wgpuDeviceRelease(self.device)
        del _reports[self._key]
