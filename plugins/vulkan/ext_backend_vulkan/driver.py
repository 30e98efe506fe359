"""The Vulkan loader, the process's instance, and calls that raise typed errors."""

from __future__ import annotations

from functools import cache
from typing import Any

from ext.errors import BackendUnavailable, DeviceError

try:
    import vulkan as vk  # type: ignore[import-untyped]
except ImportError as error:
    raise BackendUnavailable(f"the vulkan package cannot be imported ({error}); pip install vulkan") from error
except OSError as error:
    raise BackendUnavailable(
        "there is no Vulkan loader; install it (libvulkan1 on Debian and Ubuntu, vulkan-loader on Fedora, "
        "the Vulkan SDK on macOS) and your GPU's Vulkan driver"
    ) from error

__all__ = [
    "API_VERSION",
    "NO_DRIVER",
    "NULL",
    "check",
    "create",
    "extension_names",
    "ffi",
    "instance",
    "lib",
    "listed",
    "vk",
]

# The package's wrappers cost tens of microseconds a call, so only its structures and constants are used.
ffi, lib, NULL = vk.ffi, vk.lib, vk.ffi.NULL

API_VERSION = 1 << 22 | 2 << 12
NO_DRIVER = (
    "install your GPU's Vulkan driver (mesa-vulkan-drivers for AMD and Intel on Linux), "
    "and check that VK_DRIVER_FILES and VK_ICD_FILENAMES, if set, name its manifest"
)
_OUT_OF_MEMORY = (
    vk.VK_ERROR_OUT_OF_HOST_MEMORY,
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
    vk.VK_ERROR_TOO_MANY_OBJECTS,
)


class Exhausted(DeviceError, MemoryError):
    """The driver is out of memory."""


def check(result: int, action: str) -> None:
    """Raise if a VkResult is an error."""
    if result < 0:
        name = ffi.string(ffi.cast("VkResult", result))
        raise (Exhausted if result in _OUT_OF_MEMORY else DeviceError)(f"Vulkan could not {action}: {name}")


def create(kind: str, parent: Any, info: Any) -> Any:
    """The handle that `vkCreate<kind>` makes."""
    handle = ffi.new(f"Vk{kind}*")
    check(getattr(lib, f"vkCreate{kind}")(parent, ffi.addressof(info), NULL, handle), f"create a Vk{kind}")
    return handle[0]


def listed(function: Any, *args: Any, blank: dict[str, int] | None = None) -> Any:
    """The array that an enumerating function fills. Each element starts with the fields of `blank`."""
    count = ffi.new("uint32_t*")
    check(function(*args, count, NULL) or 0, "list what it has")
    element = ffi.typeof(function).args[-1].item
    items = ffi.new(ffi.getctype(element, "[]"), [blank] * count[0] if blank else count[0])
    check(function(*args, count, items) or 0, "list what it has")
    return items


def extension_names(function: Any, *args: Any) -> frozenset[str]:
    """The extensions of the instance or of a device."""
    extensions = listed(function, *args, NULL)
    return frozenset(ffi.string(each.extensionName).decode() for each in extensions)


@cache
def instance() -> Any:
    """The one instance, which lasts as long as the process."""
    # The loader hides drivers that translate to another API, such as MoltenVK, unless asked for them.
    portable = extension_names(lib.vkEnumerateInstanceExtensionProperties) & {"VK_KHR_portability_enumeration"}
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
        pApplicationInfo=vk.VkApplicationInfo(pEngineName="ext", apiVersion=API_VERSION),
        ppEnabledExtensionNames=list(portable),
    )
    handle = ffi.new("VkInstance*")
    check(lib.vkCreateInstance(ffi.addressof(info), NULL, handle), "start")
    return handle[0]
