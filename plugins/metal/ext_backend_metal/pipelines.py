"""Compiles MSL into a compute pipeline, and checks that it can run as the kernel needs."""

from __future__ import annotations

from typing import Any

import Metal  # type: ignore[import-not-found]

from ext.compiler import ENTRY_POINT, Kernel, Properties, walk
from ext.compiler.opcodes import SUBGROUP
from ext.errors import CompileError, ResourceLimit, Unsupported


def build(device: Any, kernel: Kernel, source: str, properties: Properties) -> Any:
    """The pipeline state of a kernel. Call it under an autorelease pool."""
    library, error = device.newLibraryWithSource_options_error_(source, _options(), None)
    # A library comes with an error object too when there are warnings.
    if library is None:
        raise CompileError(f"Metal could not compile {kernel.name}:\n{_describe(error)}")
    function = library.newFunctionWithName_(ENTRY_POINT)
    if function is None:
        raise CompileError(f"the Metal library of {kernel.name} has no function {ENTRY_POINT}")
    pipeline, error = device.newComputePipelineStateWithFunction_error_(function, None)
    if pipeline is None:
        raise CompileError(f"Metal could not make a pipeline of {kernel.name}:\n{_describe(error)}")
    # A dispatch beyond the pipeline's own limit fails silently, or ends the process under validation.
    threads, limit = kernel.group_size(properties.group_size), int(pipeline.maxTotalThreadsPerThreadgroup())
    if threads > limit:
        raise ResourceLimit.over(kernel.name, "threads in a group", threads, limit)
    lanes, width = properties.subgroup_size, int(pipeline.threadExecutionWidth())
    if lanes not in (1, width) and any(node.op in SUBGROUP for node in walk(kernel.body)):
        raise Unsupported(f"{kernel.name}: it is compiled for subgroups of {lanes}, and Metal runs it {width} wide")
    return pipeline


def _options() -> Any:
    """Fast maths is Metal's default, and assumes that there are no NaNs or infinities."""
    options = Metal.MTLCompileOptions.alloc().init()
    options.setLanguageVersion_(Metal.MTLLanguageVersion2_3)
    if options.respondsToSelector_("setMathMode:"):  # macOS 15, which deprecates the switch below
        options.setMathMode_(Metal.MTLMathModeSafe)
        options.setMathFloatingPointFunctions_(Metal.MTLMathFloatingPointFunctionsPrecise)
    else:
        options.setFastMathEnabled_(False)
    return options


def _describe(error: Any) -> str:
    return "it gave no reason" if error is None else str(error.localizedDescription())
