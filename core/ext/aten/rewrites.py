"""Finds our layers in a graph that still holds both the forward and the backward pass.

Our gradients keep less than ATen's. Each function that replaces some nodes is also what runs if PyTorch must.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten

ATTENTIONS = [
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]
#: In a node's `meta`: its logsumexp goes only from a forward op to its backward op, so it may be in our units.
PAIRED = "ext_paired"
_FORWARD = {getattr(aten, name).default for name in ATTENTIONS}
_BACKWARD = {getattr(aten, f"{name}_backward").default for name in ATTENTIONS}
_ALIASES = (aten.detach.default, aten.alias.default)


def layer_norm_backward(grad: Any, x: Any, shape: Any, weight: Any, bias: Any, eps: float, wanted: Any) -> Any:
    """`native_layer_norm_backward` with no saved statistics."""
    _, mean, scale = aten.native_layer_norm(x, shape, weight, bias, eps)
    return aten.native_layer_norm_backward(grad, x, shape, mean, scale, weight, bias, wanted)


def cross_entropy(logits: Any, labels: Any, reduction: int, ignored: int) -> Any:
    """`nll_loss` of `log_softmax`."""
    return aten.nll_loss_forward(aten._log_softmax(logits, 1, False), labels, None, reduction, ignored)[0]


def cross_entropy_backward(grad: Any, logits: Any, labels: Any, reduction: int, ignored: int) -> Any:
    """Its gradient, from the logits."""
    logs = aten._log_softmax(logits, 1, False)
    count = aten.nll_loss_forward(logs, labels, None, reduction, ignored)[1]
    inner = aten.nll_loss_backward(grad, logs, labels, None, reduction, ignored, count)
    return aten._log_softmax_backward_data(inner, logs, 1, logits.dtype)


def _source(node: Any) -> Node:
    while node.target in _ALIASES:
        node = node.args[0]
    return node


def _producer(node: Node, op: Any, position: int) -> Any:
    """The call of an op, if this node is that one of its results."""
    node = _source(node)
    found = node.target is operator.getitem and node.args[1] == position and node.args[0].target is op
    return node.args[0] if found else None


def _readers(node: Node) -> list[Node]:
    return [each for user in node.users for each in (_readers(user) if user.target in _ALIASES else [user])]


def _logits(logs: Node, weight: Node | None) -> Node | None:
    """The matrix whose rows `logs` is the log-softmax of, if a loss has no class weights."""
    logs = _source(logs)
    if weight is not None or logs.target is not aten._log_softmax.default:
        return None
    logits, axis, widens = logs.args
    return logits if logits.meta["val"].ndim == 2 and axis in (1, -1) and not widens else None


def _rewrite(node: Node) -> None:
    if node.target is aten.native_layer_norm_backward.default:
        grad, x, shape, mean, scale, weight, bias, wanted = node.args
        forward = _producer(mean, aten.native_layer_norm.default, 1)
        if (
            forward is not None
            and forward is _producer(scale, forward.target, 2)
            and _source(forward.args[0]) is _source(x)
        ):
            node.target, node.args = layer_norm_backward, (grad, x, shape, weight, bias, forward.args[4], wanted)
    elif node.target is operator.getitem and (loss := _producer(node, aten.nll_loss_forward.default, 0)):
        logs, labels, weight, *settings = loss.args
        if logits := _logits(logs, weight):
            node.target, node.args = cross_entropy, (logits, labels, *settings)
    elif node.target is aten._log_softmax_backward_data.default:
        inner, result, axis, _ = node.args
        if inner.target is aten.nll_loss_backward.default and axis in (1, -1):
            grad, logs, labels, weight, *settings, count = inner.args
            own = _source(logs) is _source(result) and _producer(count, aten.nll_loss_forward.default, 1)
            if own and (logits := _logits(logs, weight)):
                node.target, node.args = cross_entropy_backward, (grad, logits, labels, *settings)
    elif node.target in _FORWARD:
        readers = [each for user in node.users if user.args[1] == 1 for each in _readers(user)]
        if all(each.target in _BACKWARD for each in readers):
            for each in (node, *readers):
                each.meta[PAIRED] = True


def find_layers(module: GraphModule) -> None:
    """Rewrite an ATen graph in place."""
    for node in module.graph.nodes:
        _rewrite(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def keep_what_is_compared(module: GraphModule) -> None:
    """The gradient of a maximum looks for equal values, and a second kernel might round one of those differently."""
    for node in module.graph.nodes:
        if node.target is aten.eq.Tensor:
            for each in node.all_input_nodes:
                _source(each).meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


class _Unseeded:
    """An attention op without the tag that says that it draws random numbers."""

    def __init__(self, op: Any) -> None:
        self.op, self.__name__ = op, op.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)


def hide_checkpointed_attention(module: GraphModule) -> None:
    """Keep the partitioner from wrapping attention that it recomputes, and that has no dropout, as a random op.

    PyTorch would run the wrapper, and our backward op cannot read PyTorch's logsumexp.
    """
    for node in module.graph.nodes:
        if node.target in _FORWARD and must_recompute(node):
            named = dict(zip((each.name for each in node.target._schema.arguments), node.args), **node.kwargs)
            if not named.get("dropout_p"):
                node.target = _Unseeded(node.target)


def reveal_attention(module: GraphModule) -> None:
    """Undo `hide_checkpointed_attention`, in a graph that the partitioner has made."""
    for node in module.graph.nodes:
        if isinstance(node.target, _Unseeded):
            node.target = node.target.op
    module.recompile()


def _attention_by_products(*args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def spell_out_attention_dropout(module: GraphModule) -> None:
    """In Dynamo's graph, make attention with dropout a softmax between matmuls, since our layer has no dropout."""
    for part in (each for each in module.modules() if isinstance(each, GraphModule)):  # a checkpoint has a subgraph
        for node in part.graph.nodes:
            is_attention = node.target is torch.nn.functional.scaled_dot_product_attention
            if is_attention and (node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")):
                node.target = _attention_by_products
        part.recompile()
