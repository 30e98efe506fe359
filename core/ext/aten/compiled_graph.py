"""Runs one ATen graph: stages of our own, and between them the ops that stay in PyTorch."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch._ops import OperatorBase
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ext import dtypes
from ext.aten.memory import conformed, memory_for
from ext.aten.recording import QUERIES, NotLowered, StageRecorder, flat, tensors_in
from ext.aten.rewrites import PAIRED
from ext.aten.stages import Stage
from ext.backend.device import Device
from ext.cache import Memo
from ext.errors import Unsupported

aten = torch.ops.aten

_MAX_PLANS = 64  # sets of sizes, for each place in a graph where a stage starts
_WRITE_BACKS = (aten.copy_.default, aten.as_strided_scatter.default)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Settings(NamedTuple):
    """The options of `torch.compile`, and the ops that a warning has named."""

    device: Device | None
    fallback: bool
    warned: set[str]


class _Segment(NamedTuple):
    """What the nodes from some position up to `end` do, at one set of sizes."""

    end: int
    stage: Stage
    inputs: list[Node]
    outputs: list[Node]
    numbers: dict[Node, Any]


def _results(node: Node) -> list[torch.Tensor]:
    return tensors_in(node.meta.get("val"))


def is_static(graph: Graph) -> bool:
    """Whether every size and number in a graph is known."""
    values = [each for node in graph.nodes for each in flat(node.meta.get("val"))]
    return not any(isinstance(v, _SYMBOLS) or getattr(v, "_has_symbolic_sizes_strides", False) for v in values)


def _is_arithmetic(node: Node) -> bool:
    """Whether a node only picks a result, or computes on sizes."""
    plain = not isinstance(node.target, OperatorBase) and not _results(node)
    return plain or node.target is operator.getitem or node.target in QUERIES


def _is_bookkeeping(node: Node) -> bool:
    """Whether PyTorch may run a node unremarked: a view, a check, a read, a write-back, or an op from `to_torch`."""
    op, namespace = node.target, getattr(node.target, "namespace", "")
    reads = not _results(node) and namespace in ("aten", "profiler")
    return reads or getattr(op, "is_view", False) or op in _WRITE_BACKS or namespace == "ext"


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.layout is torch.strided and value.stride()
    return repr(value) if isinstance(value, int | float | complex) else None


class CompiledGraph:
    """The function that AOTAutograd calls. The last `private` results are only saved for the backward pass."""

    def __init__(self, module: GraphModule, settings: Settings, weights: Collection[int], private: int) -> None:
        graph = module.graph
        self._boxed_call = True  # on the instance, where PyTorch's wrappers copy it from
        self._settings, self._static = settings, is_static(graph)
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._constants = {n: operator.attrgetter(n.target)(module) for n in graph.nodes if n.op == "get_attr"}
        self._weights = {*(self._inputs[position] for position in weights), *self._constants}
        results = flat(graph.output_node().args[0])
        self._private = set(results[len(results) - private :]) - set(results[: len(results) - private])
        places = [each.device for node in graph.nodes for each in _results(node)]
        place = next((each for each in places if each.type not in ("cpu", "meta")), torch.device("cpu"))
        self._memory = memory_for(place, settings.device)
        self._outside = {node for node in graph.nodes if node.op == "call_function" and self._is_outside(node)}
        self._nodes = self._ordered(graph)
        self._last_use = {each: n for n, node in enumerate(self._nodes) for each in node.all_input_nodes}
        self._plans: dict[int, Memo[Any, _Segment]] = {}
        self._live = functools.cache(self._live_at)

    def _is_outside(self, node: Node) -> bool:
        """Whether it is work on the host beside a GPU's, a transfer, or arithmetic on one of Dynamo's Python floats."""
        place, sources = self._memory.place, [x for each in node.all_input_nodes for x in _results(each)]
        if _is_arithmetic(node):
            return False
        if node.target in (aten._to_copy.default, aten.copy.default) and any(x.device != place for x in sources):
            return True
        if node.target is aten._local_scalar_dense.default or (
            _results(node) and all(x.device != place for x in _results(node))
        ):
            return True
        tensors = [*sources, *_results(node)]
        doubles = any(x.dtype is torch.float64 for x in tensors) and not any(x.ndim for x in tensors)
        return doubles and dtypes.float64 not in self._memory.device.properties.dtypes

    def _ordered(self, graph: Graph) -> list[Node]:
        """Each `getitem` follows its op. Outside nodes that need no others go first, where they split no stage."""
        nodes: dict[Node, None] = {}

        def add(node: Node) -> None:
            nodes[node] = None
            for user in node.users:
                if user.target is operator.getitem:
                    add(user)

        ready = {*self._inputs, *self._constants}
        calls = [node for node in graph.nodes if node not in ready]
        if not any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in calls):
            for node in calls:
                if node in self._outside and ready.issuperset(node.all_input_nodes) and not node.is_impure():
                    add(node)
                    ready.update(nodes)
        for node in calls:
            add(node)
        return list(nodes)

    def _live_at(self, position: int) -> list[Node]:
        """The nodes before a position that those from there on read."""
        earlier = (*self._inputs, *self._constants, *self._nodes[:position])
        return [node for node in earlier if self._last_use.get(node, -1) >= position]

    def __call__(self, args: list[Any]) -> Any:
        known, at = {**dict(zip(self._inputs, args)), **self._constants}, 0
        args.clear()
        while True:
            if self._nodes[at] not in self._outside:
                plan = self._plan(at, known)
                known |= zip(plan.outputs, plan.stage([known[node] for node in plan.inputs]))
                known |= plan.numbers
                at = plan.end
            node = self._nodes[at]
            if node.op == "output":
                return map_arg(node.args[0], known.__getitem__)
            known = {each: known[each] for each in self._live(at)}
            given, named = map_arg((node.args, node.kwargs), lambda each: self._for_pytorch(each, known[each]))  # noqa: B023
            known[node], at = node.target(*given, **named), at + 1
            while (node := self._nodes[at]).target is operator.getitem:
                known[node], at = known[node.args[0]][node.args[1]], at + 1

    def _for_pytorch(self, node: Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        like, value = node.meta.get("val"), self._memory.readable(value)
        saved = self._static and node.op == "placeholder" and like is not None and like.layout is torch.strided
        return conformed(value, like.stride()) if saved else value

    def _plan(self, start: int, known: dict[Node, Any]) -> _Segment:
        plans = self._plans.get(start)
        if first := plans is None:
            plans = self._plans[start] = Memo(_MAX_PLANS)
        key = () if self._static else tuple([_key(known[node]) for node in self._live(start)])
        return plans.get(key) or plans.put(key, self._recorded(start, known, starts_eager=not first))

    def _recorded(self, start: int, known: dict[Node, Any], starts_eager: bool) -> _Segment:
        recorder, fakes, end = StageRecorder(self._memory.device, self._memory.place), {}, start
        reason: NotLowered | None = None
        with recorder.faking():
            for node in self._live(start):
                value, like = known[node], node.meta.get("val") if self._static else None
                is_tensor = isinstance(value, torch.Tensor)
                fakes[node] = recorder.stand_in(value if like is None else like) if is_tensor else value
            inputs = {node: recorder.value_of(fake) for node, fake in fakes.items() if recorder.holds(fake)}
            while (node := self._nodes[end]).op != "output" and node not in self._outside:
                args, kwargs = map_arg((node.args, node.kwargs), fakes.__getitem__)
                try:
                    if _is_arithmetic(node):
                        fakes[node] = node.target(*args, **kwargs)
                    else:
                        fakes[node] = recorder.node(node.target, args, dict(kwargs), PAIRED in node.meta)
                except NotLowered as error:
                    reason = error
                    break
                end += 1
        if reason and not _is_bookkeeping(node):
            self._fall_back(node, reason)
        made = [each for each in self._live(end) if each not in known]
        outputs = {each: recorder.value_of(fakes[each]) for each in made if torch.is_tensor(fakes[each])}
        private = self._private if node.op == "output" else set()
        stage = Stage(
            recorder,
            self._memory,
            list(inputs.values()),
            {value for each, value in inputs.items() if each in self._weights},
            list(outputs.values()),
            set(outputs.values()) - {value for each, value in outputs.items() if each not in private},
            starts_eager,
        )
        return _Segment(end, stage, list(inputs), list(outputs), {n: fakes[n] for n in made if n not in outputs})

    def _fall_back(self, node: Node, reason: NotLowered) -> None:
        settings, name = self._settings, str(node.target if isinstance(node.target, OperatorBase) else node.name)
        problem = f"torch.compile: ext cannot run {name}{reason} on {self._memory.device}"
        if not self._memory.shares:
            advice = "move it to a function under torch.compiler.disable, to run it on the CPU"
            raise Unsupported(f"{problem}, whose memory PyTorch cannot use; {advice}") from reason.__cause__
        if not settings.fallback:
            raise Unsupported(f"{problem}, and the option 'fallback' is off") from reason.__cause__
        if name not in settings.warned:
            settings.warned.add(name)
            warnings.warn(f"{problem}, so it stays in PyTorch", stacklevel=1)
