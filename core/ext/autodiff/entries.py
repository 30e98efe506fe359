"""The table's entries for calls with a tracked argument."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ext.autodiff.calls import record
from ext.autodiff.graph import AutogradNode
from ext.autodiff.views import node_of
from ext.backend.device import Device
from ext.backend.plugins import registry
from ext.dispatch import entries, table, trees
from ext.dispatch.spec import Entry, Implementation, Op
from ext.dispatch.table import KERNELS, Route
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.trees import Path
from ext.errors import SpecError, TrackingMismatch


def tracked_routes(op: Op, backend: str) -> list[Route]:
    """The routes for `(op, backend, True)`, in order. None depends on which other backends the op lists."""
    if not op.writes and not op.result.may_hold_floats():
        return [Route("untracked", partial(_untracked, op))]
    if not op.options.autodiff:
        return []
    own = [op.implementations.get((key, True)) for key in (backend, KERNELS)]
    found = [Route("autodiff implementation", partial(_on_tracked, op, each)) for each in own if each]
    if "backward" in op.rules:
        found.append(Route("backward rule", partial(_with_rule, op)))
    elif op.default:
        found.append(Route("default", partial(_on_tracked, op, op.default)))
    elif registry.backend(backend).language and (kernel := op.implementations.get((KERNELS, False))):
        found.append(Route("derived kernel", partial(_on_tracked, op, kernel)))
    return found


def split_tracked(op: Op, args: Sequence[Any]) -> tuple[list[Path], list[AutogradNode], list[Any]]:
    """Check how the arguments are tracked. Returns the tracked ones' paths and nodes, and all arguments detached."""
    paths: list[Path] = []
    nodes: list[AutogradNode] = []
    constants: list[Path] = []

    def detach(tensor: DispatchTensor, schema: Any, path: Path) -> DispatchTensor:
        if tensor._node is not None:
            paths.append(path)
            nodes.append(node_of(tensor))
        elif op.options.strict_tracking and tensor.kind == "float":
            constants.append(path)
        return tensor._untracked()

    plain = op.visit(args, detach)
    if constants:
        raise TrackingMismatch(
            f"{op.name}: {trees.show(paths[0])} is tracked and {trees.show(constants[0])} is not, and the extension "
            "says strict_tracking=True; track or detach all its floats"
        )
    for path, node in zip(paths, nodes):
        if node.checkpointing != nodes[0].checkpointing:
            raise TrackingMismatch(
                f"{op.name}: {trees.show(paths[0])} is tracked with checkpointing={nodes[0].checkpointing!r} and "
                f"{trees.show(path)} with {node.checkpointing!r}; track both with one strategy"
            )
    return paths, nodes, plain


def _untracked(op: Op, fallback: Entry) -> Entry:
    """For an op that returns no float, and so has nothing to track."""

    def entry(device: Device, *args: Any) -> Any:
        plain = op.visit(args, lambda tensor, schema, path: tensor._untracked())
        return table.entry(op, device.row, False)(device, *plain)

    return entry


def _on_tracked(op: Op, implementation: Implementation, fallback: Entry) -> Entry:
    """For a function made of ops, which record themselves."""
    inner = entries.tensor_entry(op, implementation, fallback)

    def entry(device: Device, *args: Any) -> Any:
        split_tracked(op, args)
        return inner(device, *args)

    return entry


def _with_rule(op: Op, fallback: Entry) -> Entry:
    """For an op with a backward rule: the untracked entry runs, and one node records the call."""
    rule, forward = op.rules["backward"], op.rules.get("forward")
    if forward is None and "saved" in rule.names:
        raise SpecError(f"{op.name}: its backward rule names `saved`; add the @ext.forward rule that returns it")

    for name, position, like in rule.inputs if op.writes else ():
        if not like and any(schema.written for schema in op.schemas[position].reachable()):
            raise SpecError(
                f"{op.name}: its backward rule names {name}, which the op overwrites; save a copy in @ext.forward"
            )

    def steps(device: Device, *args: Any) -> entries.Steps:
        paths, nodes, plain = split_tracked(op, args)
        pair = (yield forward.call(*plain, *[device.engine] * forward.wants_engine)) if forward else NotImplemented
        if pair is NotImplemented:
            if "saved" in rule.names:
                return (yield fallback(device, *args))
            result = yield table.entry(op, device.row, False)(device, *plain)
            return record(op, rule, device, paths, nodes, args, result, None)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise SpecError(f"{op.name}: its forward rule must return (result, saved), got {type(pair).__name__}")
        result = entries.checked(op, device, plain, pair[0])
        if device.level and not op.writes and any(tensor._followed() for _, tensor, _ in op.tensors(plain)):
            result = yield table.entry(op, device.row, False)(device, *plain)  # outer derivatives use the op's rules
        return record(op, rule, device, paths, nodes, args, result, pair[1])

    places = [(position, (name,)) for position, name in enumerate(op.parameters) if op.schemas[position].kinds]
    untracked = op.plain.get

    def quick(device: Device, *args: Any) -> Any:
        """A fast path of `steps`, for an op with flat arguments. It leaves every error to `steps`."""
        paths, nodes, plain = [], [], list(args)
        for position, path in places:
            arg = args[position]
            if arg.__class__ is DispatchTensor and (node := arg._node) is not None:
                nodes.append(node_of(arg) if arg._storage.rewritten else node)
                if node.checkpointing != nodes[0].checkpointing:
                    return general(device, *args)
                paths.append(path)
                plain[position] = arg._plain
        entry = untracked(device.row) or table.resolve(op, device.row, False)
        return record(op, rule, device, paths, nodes, args, entry(device, *plain), None)

    general = entries.driven(op, steps)
    return general if forward or op.is_async or op.options.strict_tracking or not op.flat else quick
