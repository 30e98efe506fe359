"""Queries a physical device's cooperative matrices."""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext.compiler import MatrixInstruction
from ext_backend_vulkan.driver import NULL, ffi, instance, lib, listed, vk

EXTENSION = "VK_KHR_cooperative_matrix"
BFLOAT16 = "VK_KHR_shader_bfloat16"

# The package's headers are older than bfloat16. This number is both its component type and its structure's type.
_BFLOAT16_ENUMERANT = 1000141000
_INPUTS = {
    vk.VK_COMPONENT_TYPE_FLOAT16_KHR: dtypes.float16,
    vk.VK_COMPONENT_TYPE_FLOAT32_KHR: dtypes.float32,
    _BFLOAT16_ENUMERANT: dtypes.bfloat16,
}


def instructions(handle: Any) -> list[MatrixInstruction]:
    """The MMA shapes that accumulate floats in float32, with sides that are multiples of 16 bytes. Largest first."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    address = lib.vkGetInstanceProcAddr(instance(), name.encode())
    if address == NULL:
        return []
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    shapes = listed(ffi.cast(f"PFN_{name}", address), handle, blank=blank)
    found = (
        MatrixInstruction(m=s.MSize, n=s.NSize, k=s.KSize, input=_INPUTS[s.AType], accumulator=dtypes.float32)
        for s in shapes
        if s.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and not s.saturatingAccumulation
        and s.AType == s.BType in _INPUTS
        and s.CType == s.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        and all(side * _INPUTS[s.AType].itemsize % 16 == 0 for side in (s.MSize, s.NSize, s.KSize))
    )
    return sorted(found, key=lambda each: -each.m * each.n * each.k)


def bfloat16_features() -> Any:
    """VkPhysicalDeviceShaderBfloat16FeaturesKHR, asking for the type and its matrices.

    It has three flags (type, dot product, matrices), so another structure of three stands in for it.
    """
    return vk.VkPhysicalDeviceMultiviewFeatures(
        sType=_BFLOAT16_ENUMERANT, multiview=True, multiviewTessellationShader=True
    )


def has_bfloat16(handle: Any) -> bool:
    """Whether a device that lists `BFLOAT16` has what `bfloat16_features` asks for."""
    structure = bfloat16_features()
    head = vk.VkPhysicalDeviceFeatures2(pNext=structure)
    lib.vkGetPhysicalDeviceFeatures2(handle, ffi.addressof(head))
    return bool(structure.multiview and structure.multiviewTessellationShader)
