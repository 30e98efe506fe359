"""Compute pipelines, and the layouts that kernels with the same kind of arguments share."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ext.backend.work import Cost
from ext.compiler import ENTRY_POINT, Kernel
from ext.errors import CompileError, DeviceError
from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.driver import NULL, check, create, ffi, lib, vk
from ext_backend_vulkan.memory import DESCRIPTOR

COMPUTE_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT
COMPUTE_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_REQUIRE_FULL_SUBGROUPS = 0x2  # the package's constant is None


class _Layout(NamedTuple):
    bindings: Any
    pipeline: Any
    #: Reads one `DESCRIPTOR` for each binding. NULL where there is no binding.
    template: Any


class Program:
    """A pipeline, and what a launch needs to bind its arguments."""

    __slots__ = ("pipeline", "layout", "template", "uniform", "cost", "_dropped")

    def __init__(
        self, pipeline: Any, layout: _Layout, uniform: bool, cost: Cost, dropped: Callable[[Any], None]
    ) -> None:
        self.pipeline = pipeline
        self.layout = layout.pipeline
        self.template = layout.template
        self.uniform = uniform
        self.cost = cost
        self._dropped = dropped

    def __del__(self) -> None:
        self._dropped(self.pipeline)


class Pipelines:
    """Owns a device's pipelines. A program can be freed in any thread, so its finalizer only appends to `dropped`."""

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._adapter = adapter
        self._device = device
        self._layouts: dict[tuple[int, int, bool], _Layout] = {}
        self.alive: set[Any] = set()
        self.dropped: deque[Any] = deque()

    def load(self, kernel: Kernel, code: bytes, uniform: bool) -> Program:
        """Have the driver compile a module. `uniform` says that the parameters travel in a buffer."""
        key = (len(kernel.buffers), 0 if uniform else kernel.parameters.size, uniform)
        if key not in self._layouts:
            self._layouts[key] = self._layout(*key)
        layout = self._layouts[key]
        try:
            pipeline = self._compile(code, layout, kernel.group_size(self._adapter.properties.group_size))
        except DeviceError as error:
            if isinstance(error, MemoryError):
                raise
            raise CompileError(f"{kernel.name}: {error}; `ext compile` prints the module") from None
        self.alive.add(pipeline)
        return Program(pipeline, layout, uniform, Cost.of(kernel), self.dropped.append)

    def destroy(self, pipeline: Any) -> None:
        """Free a pipeline that no queued work uses."""
        self.alive.remove(pipeline)
        lib.vkDestroyPipeline(self._device, pipeline, NULL)

    def close(self) -> None:
        """Free everything. No work may be running."""
        for pipeline in list(self.alive):
            self.destroy(pipeline)
        while self._layouts:
            _, layout = self._layouts.popitem()
            lib.vkDestroyDescriptorUpdateTemplate(self._device, layout.template, NULL)
            lib.vkDestroyPipelineLayout(self._device, layout.pipeline, NULL)
            lib.vkDestroyDescriptorSetLayout(self._device, layout.bindings, NULL)

    def _compile(self, code: bytes, layout: _Layout, group_size: int) -> Any:
        size = self._adapter.required_subgroup_size
        sizing = size and vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size)
        lanes = size or self._adapter.properties.subgroup_size
        # Cooperative matrices need this even where subgroups have only one size.
        full = lanes > 1 and group_size % lanes == 0 and self._adapter.has("computeFullSubgroups")
        module = create("ShaderModule", self._device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code))
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=sizing,
                flags=_REQUIRE_FULL_SUBGROUPS if full else 0,
                stage=COMPUTE_STAGE,
                module=module,
                pName=ENTRY_POINT,
            )
            info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout.pipeline)
            pipeline = ffi.new("VkPipeline*")
            result = lib.vkCreateComputePipelines(self._device, NULL, 1, ffi.addressof(info), NULL, pipeline)
            check(result, "compile it")
            return pipeline[0]
        finally:
            lib.vkDestroyShaderModule(self._device, module, NULL)

    def _layout(self, buffers: int, pushed_bytes: int, uniform: bool) -> _Layout:
        kinds = [vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * buffers + [vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER] * uniform
        info = vk.VkDescriptorSetLayoutCreateInfo(
            flags=vk.VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR,
            pBindings=[
                vk.VkDescriptorSetLayoutBinding(
                    binding=k, descriptorType=kind, descriptorCount=1, stageFlags=COMPUTE_STAGE
                )
                for k, kind in enumerate(kinds)
            ],
        )
        bindings = create("DescriptorSetLayout", self._device, info)
        pushed = [vk.VkPushConstantRange(stageFlags=COMPUTE_STAGE, size=pushed_bytes)] if pushed_bytes else []
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[bindings], pPushConstantRanges=pushed)
        layout = create("PipelineLayout", self._device, info)
        if not kinds:
            return _Layout(bindings, layout, NULL)
        info = vk.VkDescriptorUpdateTemplateCreateInfo(
            pDescriptorUpdateEntries=[
                vk.VkDescriptorUpdateTemplateEntry(
                    dstBinding=k, descriptorCount=1, descriptorType=kind, offset=k * DESCRIPTOR.size
                )
                for k, kind in enumerate(kinds)
            ],
            templateType=vk.VK_DESCRIPTOR_UPDATE_TEMPLATE_TYPE_PUSH_DESCRIPTORS_KHR,
            descriptorSetLayout=bindings,
            pipelineBindPoint=COMPUTE_POINT,
            pipelineLayout=layout,
        )
        return _Layout(bindings, layout, create("DescriptorUpdateTemplate", self._device, info))
