"""The batching rules of `ext.nn`. Where the examples have weights of their own, the batch becomes groups or experts."""

from __future__ import annotations

import functools
import math
from typing import Any

from ext import lang as kl
from ext import ops
from ext.dispatch.callers import route
from ext.dispatch.declare import OPS
from ext.dispatch.tensor import DispatchTensor
from ext.ops.bounds import in_range
from ext.ops.checks import default_integer
from ext.transforms.batching_families import (
    Batched,
    Rule,
    along_axis,
    first_of,
    folded,
    leading,
    merged,
    padded,
    split,
    with_first,
)


def _among_all(index: DispatchTensor, count: int) -> DispatchTensor:
    """Turn indices into each example's `count` items into indices into all items. An invalid one becomes -1."""
    first = padded(ops.arange(index.shape[0], device=index.device) * count, index.ndim - 1)
    return ops.where((index >= 0) & (index < count), ops.astype(index, default_integer(index.device)) + first, -1)


def _more_experts(rows: str) -> Rule:
    def rule(call: Batched) -> Any:
        experts, shape, given = call.whole("experts"), call.shape("w"), call.whole(rows)
        if given.ndim != 3 or len(shape) != 2 + (experts is not None):
            return NotImplemented
        if experts is None:
            experts, w = ops.arange(call.size, device=given.device)[:, None], call.values["w"]
            experts = ops.broadcast_to(experts, given.shape[:2])
        elif experts.ndim != 2:
            return NotImplemented
        else:
            experts, w = _among_all(experts, shape[0]), merged(call.values["w"])
        return split(call.again(**{rows: merged(given)}, w=w, experts=merged(experts)), call.size)

    return first_of(folded(rows, "experts"), lambda call: rule(call) if "w" in call.batched else NotImplemented)


def _routed_outer(call: Batched) -> DispatchTensor:
    count = call.values["count"]
    given = {name: merged(call.whole(name)) for name in ("rows", "x")}
    experts = merged(_among_all(call.whole("experts"), count))
    return split(call.again(**given, experts=experts, count=count * call.size), call.size)


def _packed_linear(call: Batched) -> Any:
    """The default body takes only dense tensors."""
    (x, w, bias), size, shape = call.values.values(), call.size, call.shape("x")
    if "quantized" not in (x.kind, w.kind):
        return NotImplemented
    if len(call.shape("w")) != 2 or not shape or (bias is not None and call.shape("bias") != call.shape("w")[:1]):
        return call.again(**{name: call.values[name][0] for name in call.batched})  # this call raises the right error
    x = call.whole("x")
    if "w" in call.batched:
        x, rows = route(OPS["ext.quant.dequantize"], [x, None]) if x.kind == "quantized" else x, math.prod(shape[:-1])
        experts = ops.arange(size * rows, device=x.device) // max(rows, 1)
        found = route(OPS["ext.nn.routed_linear"], [ops.reshape(x, (size * rows, shape[-1])), w, experts])
        found = ops.reshape(found, (size, *shape[:-1], w.shape[1]))
    else:
        found = call.again(x=x, bias=None)
    return (
        found if bias is None else ops.astype(found + padded(call.whole("bias"), len(shape)), found.dtype, copy=False)
    )


def _more_rows(call: Batched) -> Any:
    if len(shape := call.shape("w")) != 2:
        return NotImplemented
    ids = _among_all(in_range(call.whole("ids"), shape[0], "embedding", False), shape[0])
    return call.again(ids=ids, w=merged(call.values["w"]))


def _more_groups(images: str) -> Rule:
    def rule(call: Batched) -> DispatchTensor:
        weights = {name: merged(call.whole(name)) for name in call.tensors(call.values.keys() - {images})}
        return split(call.again(**{images: merged(call.whole(images), 1)}, **weights), call.size, 1)

    return first_of(folded(images), rule)


def _weight_gradients(call: Batched) -> DispatchTensor:
    images = {name: merged(call.whole(name), 1) for name in ("result", "x")}
    return split(call.again(**images, groups=call.values["groups"] * call.size), call.size)


def _norm_gradients(call: Batched) -> Any:
    summed = call.values["for_weight"] or call.values["for_bias"]
    return NotImplemented if summed else folded("grad", "x")(call)


@functools.lru_cache(maxsize=64)
def _by_sequence(score: Any, sequences: int) -> Any:
    """A score function for a batch of examples that each have this many sequences."""

    @kl.func
    def within_example(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score(s, b % sequences, h, i, j)

    return within_example


def _more_sequences(*names: str) -> Rule:
    def rule(call: Batched) -> Any:
        shape, (mask, score) = call.shape("q"), (call.values[name] for name in ("mask", "score"))
        given = {name: call.whole(name) for name in call.tensors((*names, "q", "k", "v", "lengths"))}
        if len(shape) != 4 or not shape[0] or any(x.shape[1:2] != shape[:1] for x in given.values()):
            return NotImplemented
        if "mask" in call.values.get("wanted", ()) or not (score is None or hasattr(score, "signature")):
            return NotImplemented
        if mask is not None and ("mask" in call.batched or (mask.ndim == 4 and mask.shape[0] != 1)):
            if len(own := call.shape("mask")) > 4 or (len(own) == 4 and own[0] not in (1, shape[0])):
                return NotImplemented
            mask = padded(call.whole("mask"), 4)
            given["mask"] = ops.broadcast_to(mask, (call.size, shape[0], *mask.shape[2:]))
        score = score and _by_sequence(score, shape[0])
        result = call.again(**{name: merged(x) for name, x in given.items()}, score=score)
        return call.each(lambda x: split(x, call.size), result)

    return rule


def _more_pages(pools: tuple[str, ...], *others: str) -> Rule:
    def rule(call: Batched) -> Any:
        if any(len(call.shape(name)) != 4 for name in pools) or not all(map(call.shape, ("table", *others))):
            return NotImplemented
        given = {name: merged(call.whole(name)) for name in (*pools, *others)}
        result = call.again(**given, table=merged(_among_all(call.whole("table"), call.shape(pools[0])[0])))
        if call.op.writes:
            for whole, part in zip(*(_dense_parts(x) for x in (call.values[pools[0]], given[pools[0]]))):
                if part._storage != whole._storage:
                    whole[...] = split(part, call.size)
        return call.each(lambda x: split(x, call.size), result)

    return first_of(folded("table", *others), rule)


def _dense_parts(x: DispatchTensor) -> list[DispatchTensor]:
    return list(x.parts.values()) if x.kind == "quantized" else [x]


RULES: dict[str, Rule] = {
    "softmax": along_axis("x"),
    "log_softmax": along_axis("x"),
    "softmax_gradient": along_axis("grad", "y"),
    "rms_norm": leading(x=1),
    "layer_norm": leading(x=1),
    "norm_gradients": _norm_gradients,
    "bordered": with_first(widths=lambda size: (0, 0)),
    "extended": with_first(widths=lambda size: (0, 0)),
    "pooled": leading(x=0),
    "pooled_gradient": leading(grad=0, x=0),
    "rope": leading(x=2, positions=0),
    "linear": first_of(leading(x=1), _packed_linear),
    "embedding": first_of(leading(ids=0), _more_rows),
    "routed_linear": _more_experts("x"),
    "linear_transposed": _more_experts("grad"),
    "routed_outer": _routed_outer,
    "correlate": _more_groups("x"),
    "correlate_to_input": _more_groups("result"),
    "correlate_to_weights": _weight_gradients,
    "attention": _more_sequences(),
    "flash_attention": _more_sequences(),
    "flash_gradients": _more_sequences("first", "result", "logsumexp"),
    "paged_attention": _more_pages(("k_pool", "v_pool"), "q", "lengths"),
    "paged_write": _more_pages(("pool",), "positions", "values"),
}
