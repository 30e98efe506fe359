"""Small launches through the `vulkan` package alone: the baseline for the backend's launch cost."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import vulkan as vk  # type: ignore[import-untyped]

_THREADS = 64
_BATCH = 128
# x[local_index] += 1 on unsigned integers: each instruction's opcode and operands.
_MODULE = (
    (17, 1),  # Capability Shader
    (14, 0, 1),  # MemoryModel Logical GLSL450
    (15, 5, 1, int.from_bytes(b"main", "little"), 0, 2, 3),  # EntryPoint GLCompute %1 "main" %2 %3
    (16, 1, 17, _THREADS, 1, 1),  # ExecutionMode %1 LocalSize
    (71, 2, 11, 29),  # Decorate %2 BuiltIn LocalInvocationIndex
    (71, 3, 34, 0),  # Decorate %3 DescriptorSet 0
    (71, 3, 33, 0),  # Decorate %3 Binding 0
    (71, 7, 6, 4),  # Decorate %7 ArrayStride 4
    (71, 8, 2),  # Decorate %8 Block
    (72, 8, 0, 35, 0),  # MemberDecorate %8 0 Offset 0
    (19, 4),  # %4 = TypeVoid
    (33, 5, 4),  # %5 = TypeFunction %4
    (21, 6, 32, 0),  # %6 = TypeInt 32 0
    (29, 7, 6),  # %7 = TypeRuntimeArray %6
    (30, 8, 7),  # %8 = TypeStruct %7
    (32, 9, 1, 6),  # %9 = TypePointer Input %6
    (32, 10, 12, 8),  # %10 = TypePointer StorageBuffer %8
    (32, 11, 12, 6),  # %11 = TypePointer StorageBuffer %6
    (43, 6, 12, 0),  # %12 = Constant 0
    (43, 6, 13, 1),  # %13 = Constant 1
    (59, 9, 2, 1),  # %2 = Variable Input
    (59, 10, 3, 12),  # %3 = Variable StorageBuffer
    (54, 4, 1, 0, 5),  # %1 = Function
    (248, 14),  # Label
    (61, 6, 15, 2),  # %15 = Load %2
    (65, 11, 16, 3, 12, 15),  # %16 = AccessChain %3 %12 %15
    (61, 6, 17, 16),  # %17 = Load %16
    (128, 6, 18, 17, 13),  # %18 = IAdd %17 %13
    (62, 16, 18),  # Store %16 %18
    (253,),  # Return
    (56,),  # FunctionEnd
)
_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE


def bare_launches() -> Callable[[int], None]:
    """A function that makes that many dependent launches on the first GPU, and then waits once."""
    application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 2, 0))
    instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
    gpu = min(vk.vkEnumeratePhysicalDevices(instance), key=_rank)
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(gpu)
    family = next(k for k, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
    queues = [vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])]
    device = vk.vkCreateDevice(gpu, vk.VkDeviceCreateInfo(pQueueCreateInfos=queues), None)
    queue = vk.vkGetDeviceQueue(device, family, 0)
    pool = vk.vkCreateCommandPool(device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family), None)
    pipeline, layout, bindings = _pipeline(device)
    descriptors = _descriptors(device, bindings, _buffer(gpu, device))
    barrier = vk.VkMemoryBarrier(
        srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT,
        dstAccessMask=vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
    )
    stage, null = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.ffi.NULL
    buffers: list[Any] = []

    def launches(count: int) -> None:
        # The loop calls the C functions: the package's wrappers would cost more than the launches.
        wait, dispatch, order = vk.lib.vkCmdPipelineBarrier, vk.lib.vkCmdDispatch, vk.ffi.addressof(barrier)
        for number, start in enumerate(range(0, count, _BATCH)):
            if number == len(buffers):
                info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
                buffers.append(vk.vkAllocateCommandBuffers(device, info)[0])
            commands = buffers[number]
            vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
            vk.vkCmdBindPipeline(commands, _COMPUTE, pipeline)
            vk.vkCmdBindDescriptorSets(commands, _COMPUTE, layout, 0, 1, [descriptors], 0, None)
            for _ in range(min(_BATCH, count - start)):
                wait(commands, stage, stage, 0, 1, order, 0, null, 0, null)
                dispatch(commands, 1, 1, 1)
            vk.vkEndCommandBuffer(commands)
            vk.vkQueueSubmit(queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[commands])], None)
        vk.vkQueueWaitIdle(queue)
        vk.vkResetCommandPool(device, pool, 0)

    return launches


def _rank(gpu: Any) -> tuple[bool, bool]:
    kind = vk.vkGetPhysicalDeviceProperties(gpu).deviceType
    return kind != vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, kind == vk.VK_PHYSICAL_DEVICE_TYPE_CPU


def _buffer(gpu: Any, device: Any) -> Any:
    info = vk.VkBufferCreateInfo(size=4 * _THREADS, usage=vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
    buffer = vk.vkCreateBuffer(device, info, None)
    needs = vk.vkGetBufferMemoryRequirements(device, buffer)
    memories = vk.vkGetPhysicalDeviceMemoryProperties(gpu)
    kind = next(
        k
        for k in range(memories.memoryTypeCount)
        if needs.memoryTypeBits >> k & 1
        and memories.memoryTypes[k].propertyFlags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    )
    info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
    vk.vkBindBufferMemory(device, buffer, vk.vkAllocateMemory(device, info, None), 0)
    return buffer


def _pipeline(device: Any) -> tuple[Any, Any, Any]:
    words = [0x07230203, 0x00010500, 0, 19, 0]
    for opcode, *operands in _MODULE:
        words += [len(operands) + 1 << 16 | opcode, *operands]
    code = struct.pack(f"={len(words)}I", *words)
    module = vk.vkCreateShaderModule(device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None)
    compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
    binding = vk.VkDescriptorSetLayoutBinding(descriptorType=_STORAGE, descriptorCount=1, stageFlags=compute)
    info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=[binding])
    bindings = vk.vkCreateDescriptorSetLayout(device, info, None)
    layout = vk.vkCreatePipelineLayout(device, vk.VkPipelineLayoutCreateInfo(pSetLayouts=[bindings]), None)
    stage = vk.VkPipelineShaderStageCreateInfo(stage=compute, module=module, pName="main")
    info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout)
    return vk.vkCreateComputePipelines(device, None, 1, [info], None)[0], layout, bindings


def _descriptors(device: Any, bindings: Any, buffer: Any) -> Any:
    sizes = [vk.VkDescriptorPoolSize(type=_STORAGE, descriptorCount=1)]
    pool = vk.vkCreateDescriptorPool(device, vk.VkDescriptorPoolCreateInfo(maxSets=1, pPoolSizes=sizes), None)
    info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=[bindings])
    descriptors = vk.vkAllocateDescriptorSets(device, info)[0]
    whole = [vk.VkDescriptorBufferInfo(buffer=buffer, range=4 * _THREADS)]
    write = vk.VkWriteDescriptorSet(dstSet=descriptors, descriptorCount=1, descriptorType=_STORAGE, pBufferInfo=whole)
    vk.vkUpdateDescriptorSets(device, 1, [write], 0, None)
    return descriptors
