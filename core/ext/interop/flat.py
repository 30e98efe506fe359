"""A call as a foreign framework sees it: flat lists of arrays, and a form that says where they go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ext import dtypes, ops
from ext.autodiff.calls import record
from ext.autodiff.entries import split_tracked
from ext.autodiff.transforms import gradients, vjp
from ext.dispatch import declare, quantized, table, trees
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.errors import InvalidArgument, KindMismatch, Unsupported

#: Nested tuples of literals, each of which starts with a tag.
Form: TypeAlias = tuple[Any, ...]


class Callee:
    """An op, and what is known of its arguments before any call."""

    def __init__(self, caller: Callable[..., Any]) -> None:
        self.caller = caller
        self.op: Op = declare.op_of(caller)
        if self.op.is_async:
            raise Unsupported(f"{self.op.name} is async, which other libraries cannot call")
        pending = [
            cls for schema in (*self.op.schemas, self.op.result) for each in schema.reachable() for cls in each.structs
        ]
        self.structs: dict[str, type] = {}
        while pending:
            cls = pending.pop()
            self.structs[f"{cls.__module__}.{cls.__qualname__}"] = cls
            pending += cls.__subclasses__()
        rule = self.op.rules.get("backward") or self.op.provided.get("backward")
        #: Whether `pull_back` uses the result, if it is given.
        self.keeps_result = bool(rule and "out" in rule.names and not rule.out_is_like)

    def build(self, form: Form, sources: Mapping[str, Iterator[Any]], held: Callable[[Any], Any] = lambda q: q) -> Any:
        """The value that a form describes. A tag among `sources` takes the next of that source's values."""
        tag, *rest = form
        if tag in sources:
            return next(sources[tag])
        if tag in ("value", "dtype"):
            return rest[0] if tag == "value" else dtypes.as_dtype(rest[0])
        if tag == "quantized":
            if rest[0] not in quantized.LIVE:
                raise InvalidArgument(f"{self.op.name}: a quantized argument no longer exists; keep a reference to it")
            return held(quantized.LIVE[rest[0]])
        if tag in ("tuple", "list"):
            return {"tuple": tuple, "list": list}[tag](self.build(item, sources, held) for item in rest)
        fields = {name: self.build(item, sources, held) for name, item in rest}
        if tag == "dict":
            return fields
        if tag not in self.structs:
            raise KindMismatch(f"{self.op.name} takes no {tag}; define a struct before the op is wrapped")
        made: Any = object.__new__(self.structs[tag])  # its validators have run already
        for name, value in fields.items():
            object.__setattr__(made, name, value)
        return made

    def pull_back(
        self,
        call: tuple[Sequence[Any], Mapping[str, Any]],
        wanted: Sequence[DispatchTensor],
        results: Sequence[DispatchTensor],
        grads: Sequence[DispatchTensor | None],
    ) -> Sequence[DispatchTensor]:
        """The gradients of some tensors of a call, given one for each tensor of its result.

        No state lasts from the forward pass. A backward rule gets its inputs and `results`; any other op runs again.
        """

        def replaced(stand_ins: Sequence[DispatchTensor]) -> Any:
            by_id = dict(zip(map(id, wanted), stand_ins))
            return trees.map_leaves(lambda x: by_id.get(id(x), x), call, DispatchTensor)

        op, device = self.op, wanted[0].device
        routes = [route.label for route in table.routes(op, device.backend, True)]
        lone = len(grads) == 1 and (op.result.direct or "pointwise" in op.provided)
        if lone and grads[0] is not None and routes[:1] == ["backward rule"] and "forward" not in op.rules:
            leaves = [each.track() for each in wanted]
            args, kwargs = replaced(leaves)
            bound = op.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given, rule = list(bound.arguments.values()), op.rules.get("backward") or op.provided["backward"]
            paths, nodes, _ = split_tracked(op, given)
            result = record(op, rule, device, paths, nodes, given, results[0] if self.keeps_result else grads[0], None)
            found = gradients(result, grads[0])
            return [found[leaf] if leaf in found else ops.zeros_like(leaf) for leaf in leaves]

        def forward(*stand_ins: DispatchTensor) -> list[DispatchTensor]:
            args, kwargs = replaced(stand_ins)
            return trees.leaves(self.caller(*args, **kwargs), DispatchTensor)

        return vjp(forward, *wanted)[1](list(grads))
