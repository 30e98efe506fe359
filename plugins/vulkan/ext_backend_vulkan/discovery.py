"""Which devices can be used, and the reason and remedy where none can."""

from __future__ import annotations

from functools import cache

import numpy as np

from ext.backend import Launch
from ext.compiler import Kernel, Node
from ext.compiler.build import assign, break_if, const, emit, get, into, loop, var
from ext.dtypes import int32
from ext.errors import BackendUnavailable, DeviceError
from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.driver import NO_DRIVER, instance, lib, listed
from ext_backend_vulkan.engine import VulkanEngine
from ext_backend_vulkan.probe import learned
from ext_backend_vulkan.vetting import limited, worthwhile

_ITERATIONS = 70_000


@cache
def usable_adapters() -> tuple[Adapter, ...]:
    """The devices, best first."""
    try:
        adapters = [Adapter(handle) for handle in listed(lib.vkEnumeratePhysicalDevices, instance())]
    except DeviceError as error:
        raise BackendUnavailable(f"{error}; {NO_DRIVER}") from error
    if not adapters:
        raise BackendUnavailable(f"the Vulkan loader found no device; {NO_DRIVER}")
    problems = {adapter: adapter.problem() for adapter in adapters}
    # The trial takes a compile, so where there is a GPU it waits until someone opens the software device.
    if all(problem or adapter.software for adapter, problem in problems.items()):
        problems = {adapter: problem or _loop_problem(adapter) for adapter, problem in problems.items()}
    usable = [adapter for adapter, problem in problems.items() if not problem]
    if not usable:
        raise BackendUnavailable("; ".join(filter(None, problems.values())))
    return tuple(sorted(usable, key=lambda adapter: adapter.rank))


def start(index: int) -> VulkanEngine:
    """An engine on one of the usable devices."""
    adapter = usable_adapters()[index]
    if problem := _loop_problem(adapter):
        raise BackendUnavailable(problem)
    engine = VulkanEngine(adapter)
    try:
        engine.compiler = learned(engine, adapter.identity)
        if not adapter.verified and (kept := worthwhile(adapter, engine.compiler)) != adapter.properties.matrix:
            engine.compiler = limited(adapter, kept)
            engine.compiler = learned(engine, adapter.identity)
    except BaseException:
        engine.close()
        raise
    engine.properties = engine.compiler.properties
    return engine


@cache
def _loop_problem(adapter: Adapter) -> str | None:
    """Older lavapipe silently leaves a kernel's loops after 65,535 iterations."""
    if not adapter.software:
        return None
    kernel, engine = _counting_kernel(), VulkanEngine(adapter)
    try:
        program, out = engine.load(kernel, engine.compiler.compile(kernel)), engine.allocate(4)
        engine.launch(Launch(program, [out], kernel.parameters.pack(_ITERATIONS, 1), (1, 1, 1), 1, (1,)))
        iterations = int(engine.read(out, 0, 4).view(np.int32)[0])
    finally:
        engine.close()
    if iterations == _ITERATIONS:
        return None
    return (
        f"{adapter.description} ended a loop of {_ITERATIONS} iterations after {iterations}, "
        "so it would give wrong results; "
        "install a newer Mesa (26.2 is right) and name its manifest in VK_DRIVER_FILES, or use the cpu backend"
    )


def _counting_kernel() -> Kernel:
    out = Node("buffer", int32, attr="write")
    iterations, groups = (Node("scalar", int32, attr=1) for _ in range(2))
    with into([]) as body:
        count = var(const(0, int32))
        with loop():
            break_if(get(count) >= iterations)
            assign(count, get(count) + 1)
        emit("store", Node("view", int32, args=(out, const(0, int32)), attr=False), get(count))
    return Kernel("count_turns", (out,), (iterations, groups), (groups,), (1,), int32, body)
