"""One physical device: what it offers, what that means for kernels, and opening it with just those features."""

from __future__ import annotations

import os
from functools import cached_property
from itertools import pairwise
from typing import Any

from ext import dtypes
from ext.compiler import MatrixInstruction, Properties, dtypes_with
from ext_backend_vulkan import cooperative
from ext_backend_vulkan.driver import API_VERSION, create, extension_names, ffi, lib, listed, vk
from ext_backend_vulkan.features import NVIDIA_LOCAL_BYTES, Features

_PUSH = "VK_KHR_push_descriptor"
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_FLOAT_ATOMICS = "VK_EXT_shader_atomic_float"
_RECONVERGENCE = "VK_KHR_shader_subgroup_uniform_control_flow"
_PORTABILITY = "VK_KHR_portability_subset"  # must be enabled where it is listed

_SHARED_LAYOUT = " ".join(f"workgroupMemoryExplicitLayout{access}" for access in ("", "8BitAccess", "16BitAccess"))
_MEMORY_MODEL = "vulkanMemoryModel vulkanMemoryModelDeviceScope"
_MATRIX_NEEDS = f"cooperativeMatrix computeFullSubgroups {_MEMORY_MODEL} {_SHARED_LAYOUT}"

# Structure -> the extension that brings it, and the features in it that are enabled where present.
_CORE_FEATURES = "shaderInt16 shaderInt64 shaderFloat64"
_FEATURES = {
    "Vulkan11Features": (None, "storageBuffer16BitAccess"),
    "Vulkan12Features": (
        None,
        "storageBuffer8BitAccess shaderInt8 shaderFloat16 shaderBufferInt64Atomics shaderSharedInt64Atomics "
        + _MEMORY_MODEL,
    ),
    "SubgroupSizeControlFeatures": (_SIZE_CONTROL, "subgroupSizeControl computeFullSubgroups"),
    "ShaderAtomicFloatFeaturesEXT": (
        _FLOAT_ATOMICS,
        "shaderBufferFloat32AtomicAdd shaderSharedFloat32AtomicAdd "
        "shaderBufferFloat64AtomicAdd shaderSharedFloat64AtomicAdd",
    ),
    "ShaderSubgroupUniformControlFlowFeaturesKHR": (_RECONVERGENCE, "shaderSubgroupUniformControlFlow"),
    "WorkgroupMemoryExplicitLayoutFeaturesKHR": ("VK_KHR_workgroup_memory_explicit_layout", _SHARED_LAYOUT),
    "CooperativeMatrixFeaturesKHR": (cooperative.EXTENSION, "cooperativeMatrix"),
}
_RANKS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: 0,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: 1,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: 3,
}
# The floats that must have the same rounding and subnormal modes as float16.
_TIED_TO_HALF = {
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: {16},
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: {16, 64},
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: {16, 32, 64},
}
_LEAST_BUFFERS = 8
_TYPICAL_COMPUTE_UNITS = 32  # core Vulkan does not tell


class Adapter:
    """A physical device. If it has a `problem`, only its name and rank may be used."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self._basics = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, self._basics)
        self.limits = self._basics.limits
        self.name: str = ffi.string(self._basics.deviceName).decode(errors="replace")
        self.software: bool = self._basics.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.discrete: bool = self._basics.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        #: Lower is better.
        self.rank = _RANKS.get(self._basics.deviceType, 2)
        self._extensions = extension_names(lib.vkEnumerateDeviceExtensionProperties, handle)

    def problem(self) -> str | None:
        """Why the backend cannot use this device, with the remedy."""
        version, buffers = self._basics.apiVersion, self.limits.maxPerStageDescriptorStorageBuffers
        if version < API_VERSION:
            lack = f"has Vulkan {version >> 22}.{version >> 12 & 0x3FF}, and 1.2 is needed"
        elif _PUSH not in self._extensions:
            lack = f"lacks {_PUSH}"
        elif self.queue_family is None:
            lack = "has no compute queue"
        elif buffers < _LEAST_BUFFERS:
            lack = f"binds {buffers} buffers, and {_LEAST_BUFFERS} are needed"
        else:
            return None
        return f"{self.name} {lack}; update its driver, or use the wgpu backend"

    @property
    def description(self) -> str:
        """The device's name and its driver's."""
        driver = self._query("Vulkan12Properties")
        words = (ffi.string(text).decode(errors="replace") for text in (driver.driverName, driver.driverInfo))
        return f"{self.name}, driver {' '.join(words)}"

    @property
    def identity(self) -> str:
        """A text that differs between models of device, and between builds of a driver."""
        basics = self._basics
        numbers = basics.vendorID, basics.deviceID, basics.driverVersion, bytes(basics.pipelineCacheUUID).hex()
        return f"{self.description} {numbers}"

    @property
    def verified(self) -> bool:
        """Whether the backend has run on this vendor's driver."""
        return self._nvidia

    @property
    def _nvidia(self) -> bool:
        return bool(self._query("Vulkan12Properties").driverID == vk.VK_DRIVER_ID_NVIDIA_PROPRIETARY)

    @cached_property
    def queue_family(self) -> int | None:
        """The first compute queue family. Such a family always supports transfers too."""
        families = listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, self.handle)
        computing = (k for k, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        return next(computing, None)

    @cached_property
    def properties(self) -> Properties:
        """The limits that kernels see."""
        limits, subgroup = self.limits, self._subgroup_size
        largest = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        if self.required_subgroup_size:
            control = self._query("SubgroupSizeControlProperties")
            largest = min(largest, subgroup * control.maxComputeWorkgroupSubgroups)
        x, y, z = (min(count, (1 << 31) - 1) for count in limits.maxComputeWorkGroupCount)
        descriptors = min(self._query("PushDescriptorPropertiesKHR").maxPushDescriptors, 256)
        allocation = self._query("Vulkan11Properties").maxMemoryAllocationSize
        return Properties(
            dtypes=dtypes_with(int64=self.has("shaderInt64"), float64=self.has("shaderFloat64")),
            subgroup_size=subgroup,
            group_size=256 if largest >= 256 else 128,
            compute_units=self._compute_units(),
            max_group_size=largest,
            max_groups=(x, y, z),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_local_bytes=NVIDIA_LOCAL_BYTES if self._nvidia else Properties().max_local_bytes,
            # One descriptor is kept for the parameters.
            max_buffers=min(descriptors - 1, limits.maxPerStageDescriptorStorageBuffers),
            max_buffer_bytes=min(limits.maxStorageBufferRange, allocation) & -256,
            atomics_64=self.has("shaderInt64", "shaderBufferInt64Atomics", "shaderSharedInt64Atomics"),
            matrix=self._matrix(),
        )

    @cached_property
    def features(self) -> Features:
        """What the generated code may use."""
        floats = self._query("Vulkan12Properties")
        tied = _TIED_TO_HALF[floats.denormBehaviorIndependence] | _TIED_TO_HALF[floats.roundingModeIndependence]
        exact_halves = self.has("shaderFloat16") and all(
            getattr(floats, f"shader{mode}Float{n}") for mode in ("DenormPreserve", "RoundingModeRTE") for n in tied
        )
        return Features(
            narrow_widths=tuple(n for n in (8, 16) if self.has(f"storageBuffer{n}BitAccess", f"shaderInt{n}")),
            preserved_widths=tuple(
                n for n in (16, 32, 64) if getattr(floats, f"shaderSignedZeroInfNanPreserveFloat{n}")
            ),
            atomic_add_widths=tuple(
                n for n in (32, 64) if self.has(f"shaderBufferFloat{n}AtomicAdd", f"shaderSharedFloat{n}AtomicAdd")
            ),
            half_mode_widths=tuple(sorted(tied)) if exact_halves else (),
            shared_layout=self.has(*_SHARED_LAYOUT.split()),
            reconvergence=self.has("shaderSubgroupUniformControlFlow"),
            exact_division=self.software,
            rounds_doubles=not self.software,
            accurate_exp2=self._nvidia,
            max_push_bytes=self.limits.maxPushConstantsSize,
            max_uniform_bytes=min(self.limits.maxUniformBufferRange, 65536),
        )

    @cached_property
    def required_subgroup_size(self) -> int | None:
        """The size that pipelines must ask for, on a device that would otherwise choose among several."""
        if not self.has("subgroupSizeControl"):
            return None
        control = self._query("SubgroupSizeControlProperties")
        if control.minSubgroupSize == control.maxSubgroupSize:
            return None
        if not control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            return None
        return int(max(control.minSubgroupSize, min(32, control.maxSubgroupSize)))

    def has(self, *features: str) -> bool:
        """Whether all these features are present, and so enabled."""
        return self._present.issuperset(features)

    def open(self) -> Any:
        """A logical device with one queue."""
        chain = [
            getattr(vk, f"VkPhysicalDevice{structure}")(**self._enabled(names))
            for structure, (extension, names) in _FEATURES.items()
            if self._offers(extension)
        ]
        wanted = {_PUSH, _PORTABILITY, *(extension for extension, _ in _FEATURES.values())}
        if any(each.input is dtypes.bfloat16 for each in self.properties.matrix):
            chain.append(cooperative.bfloat16_features())
            wanted.add(cooperative.BFLOAT16)
        for structure, following in pairwise(chain):
            structure.pNext = ffi.addressof(following)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.queue_family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=chain[0],
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=sorted(self._extensions & wanted),
            pEnabledFeatures=vk.VkPhysicalDeviceFeatures(**self._enabled(_CORE_FEATURES)),
        )
        return create("Device", self.handle, info)

    def _offers(self, extension: str | None) -> bool:
        return extension is None or extension in self._extensions

    def _enabled(self, names: str) -> dict[str, bool]:
        return {name: self.has(name) for name in names.split()}

    def _query(self, name: str) -> Any:
        """One of the structures that extend the device's features or properties."""
        kind = "Features2" if "Features" in name else "Properties2"
        structure = getattr(vk, f"VkPhysicalDevice{name}")()
        head = getattr(vk, f"VkPhysicalDevice{kind}")(pNext=structure)
        getattr(lib, f"vkGetPhysicalDevice{kind}")(self.handle, ffi.addressof(head))
        return structure

    @cached_property
    def _present(self) -> frozenset[str]:
        core = ffi.new("VkPhysicalDeviceFeatures*")
        lib.vkGetPhysicalDeviceFeatures(self.handle, core)
        found = [(core, _CORE_FEATURES)]
        found += [(self._query(key), names) for key, (needs, names) in _FEATURES.items() if self._offers(needs)]
        present = frozenset(name for each, names in found for name in names.split() if getattr(each, name))
        # Enabling the model without that scope would forbid every kernel's atomics on buffers.
        return present if "vulkanMemoryModelDeviceScope" in present else present - {"vulkanMemoryModel"}

    @cached_property
    def _subgroup_size(self) -> int:
        """1 unless there are shuffles and the size is certain: some drivers choose it kernel by kernel."""
        subgroups = self._query("Vulkan11Properties")
        if not (
            subgroups.subgroupSupportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and subgroups.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
            and self._offers(_SIZE_CONTROL)
        ):
            return 1
        control = self._query("SubgroupSizeControlProperties")
        if control.minSubgroupSize == control.maxSubgroupSize:
            return int(control.minSubgroupSize)
        return self.required_subgroup_size or 1

    def _compute_units(self) -> int:
        if self._offers("VK_NV_shader_sm_builtins"):
            return int(self._query("ShaderSMBuiltinsPropertiesNV").shaderSMCount)
        if self._offers("VK_AMD_shader_core_properties2"):
            return int(self._query("ShaderCoreProperties2AMD").activeComputeUnitCount)
        return (os.cpu_count() or 1) if self.software else _TYPICAL_COMPUTE_UNITS

    def _matrix(self) -> tuple[MatrixInstruction, ...]:
        if self._subgroup_size == 1 or not self.has(*_MATRIX_NEEDS.split()):
            return ()
        inputs = {dtypes.float16: self.has("shaderFloat16"), dtypes.bfloat16: self._bfloat16, dtypes.float32: True}
        return tuple(each for each in cooperative.instructions(self.handle) if inputs[each.input])

    @cached_property
    def _bfloat16(self) -> bool:
        return self._offers(cooperative.BFLOAT16) and cooperative.has_bfloat16(self.handle)
