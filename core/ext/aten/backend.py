"""The entry point that `torch.compile(model, backend="ext")` loads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from ext.aten import rewrites
from ext.aten.compiled_graph import CompiledGraph, Settings, is_static
from ext.backend import lookup
from ext.errors import InvalidArgument


def _settings(options: Mapping[str, Any]) -> Settings:
    if unknown := options.keys() - {"device", "fallback"}:
        raise InvalidArgument(f"torch.compile: ext takes the options 'device' and 'fallback', not {sorted(unknown)}")
    device, fallback = options.get("device"), options.get("fallback", True)
    if not isinstance(fallback, bool):
        raise InvalidArgument(f"torch.compile: the option fallback={fallback!r} must be True or False")
    return Settings(None if device is None else lookup.device(device), fallback, set())


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `mode` names Inductor's settings, and has no effect."""
    settings, private = _settings(options or {}), 0

    def partition(joint: Any, joint_inputs: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        nonlocal private
        rewrites.find_layers(joint)
        rewrites.keep_what_is_compared(joint)
        rewrites.hide_checkpointed_attention(joint)
        halves = min_cut_rematerialization_partition(joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, **more)
        for half in halves:
            rewrites.reveal_attention(half)
        if is_static(joint.graph):  # else the backward pass could not tell which strides PyTorch expects
            private = len(halves[0].graph.output_node().args[0]) - num_fwd_outputs
        return halves

    def forward(graph: Any, _: Any) -> CompiledGraph:
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return CompiledGraph(graph, settings, weights, private)

    def inference(graph: Any, examples: Any) -> CompiledGraph:
        rewrites.find_layers(graph)
        return forward(graph, examples)

    rewrites.spell_out_attention_dropout(module)
    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=forward,
        bw_compiler=lambda graph, _: CompiledGraph(graph, settings, (), 0),
        inference_compiler=inference,
        partition_fn=partition,
    )(module, inputs)
    return compiled
