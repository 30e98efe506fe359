"""The graph node of one call of an op that has a backward rule."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ext import late
from ext.autodiff import saving
from ext.autodiff.graph import AutogradNode, attach
from ext.autodiff.rules import Rule
from ext.autodiff.saving import Saved
from ext.autodiff.views import PURE_VIEWS
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import trees
from ext.dispatch.families import family_of
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Like
from ext.dispatch.trees import Path
from ext.errors import DeviceMismatch, KindMismatch, NoGradient, Overwritten, ShapeError


class CallNode(AutogradNode):
    """A recorded call. `paths` gives each parent's position in the arguments.

    If the result is one tensor, this is its node. Otherwise each float result has a `ResultNode`, and `form` is
    the result's structure with a `_Slot` for each tensor.
    """

    __slots__ = ("op", "rule", "device", "paths", "kept", "form")
    copyable = True

    op: Op
    rule: Rule
    device: Device
    paths: Sequence[Path]
    kept: dict[str, Any]
    form: Any

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        try:
            return self._pull(gradient, wanted, tracked)
        except NoGradient as reason:
            if not tracked or isinstance(reason, Overwritten):
                raise
            # A rule may use something that has no gradient. That matters only if the rule's result is differentiated.
            sources = [*self.parents, *(t._node for t in trees.leaves(gradient, DispatchTensor) if t.tracked)]
            shares = self._pull(trees.map_leaves(DispatchTensor._untracked, gradient, DispatchTensor), wanted, False)
            why = f"its backward rule is not made of ops with gradients ({reason})"
            return [None if s is None else attach(s, _Opaque(self, sources, s._layout, why)) for s in shares]

    def _pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        op, values = self.op, []
        given = [gradient] if self.form is None else list(gradient.values())
        versions = [tensor._storage.version for tensor in given]
        for name in self.rule.names:
            if name == "grad":
                values.append(gradient if self.form is None else self._shaped_like_result(gradient))
            elif name == "needs":
                values.append(frozenset(path[0] for path, want in zip(self.paths, wanted) if want))
            else:
                values.append(self._restore(name, tracked))
        shares = self.rule.call(*values)
        if versions != [tensor._storage.version for tensor in given]:
            raise Overwritten(
                f"{op.name}: its backward rule wrote to `grad`, which other rules share; use a new tensor"
            )
        if not isinstance(shares, Mapping):
            raise NoGradient(f"{op.name}: its backward rule returned {type(shares).__name__}, not a dict by parameter")
        for name in shares:
            if name not in op.parameters:
                raise NoGradient(
                    f"{op.name}: its backward rule returned a gradient for {name!r}, which is not a parameter"
                )
        return [
            self._fit(self._find(shares, path), parent.layout, path, tracked) if want else None
            for parent, path, want in zip(self.parents, self.paths, wanted)
        ]

    def _restore(self, name: str, tracked: bool) -> Any:
        kept, count = self.kept[name], 0
        if not trees.holds(kept, lambda item: isinstance(item, Saved)):
            return kept

        def restore(saved: Saved) -> DispatchTensor:
            nonlocal count
            tensor = saved.restore(f"{self.op.name}: {name}", tracked)
            count += 1
            if not tracked or tensor.kind != "float" or name not in ("out", "saved"):
                return tensor
            if name == "saved":
                return attach(tensor, _Opaque(self, self.parents, tensor._layout, _USES_SAVED))
            return attach(tensor, self if self.form is None else ResultNode(self, tensor._layout, count - 1))

        return trees.map_leaves(restore, kept, Saved)

    def _shaped_like_result(self, shares: Mapping[int, DispatchTensor]) -> Any:
        def fill(slot: _Slot) -> DispatchTensor | None:
            if slot.position in shares or slot.layout is None:
                return shares.get(slot.position)
            return late.zeros(slot.layout.shape, dtype=slot.layout.dtype, device=self.device)

        return trees.map_leaves(fill, self.form, _Slot)

    def _find(self, shares: Any, path: Path) -> Any:
        for step in path:
            if shares is None:
                break
            key = step if isinstance(step, str) else step[0]
            try:
                if isinstance(shares, DispatchTensor):
                    raise TypeError
                shares = getattr(shares, key) if trees.field_names(type(shares)) else shares[key]
            except (LookupError, AttributeError, TypeError):
                raise NoGradient(
                    f"{self.op.name}: its backward rule gave no gradient for {trees.show(path)}, which is tracked; "
                    "return one, or None for zero"
                ) from None
        return shares

    def _fit(self, share: Any, layout: Layout, path: Path, tracked: bool) -> DispatchTensor | None:
        """A rule's gradient, reduced to its input's shape and cast to its dtype."""
        if share is None:
            return None
        subject = f"{self.op.name}: the gradient for {trees.show(path)}"
        if not isinstance(share, DispatchTensor) or share.kind != "float":
            got = share.dtype if isinstance(share, DispatchTensor) else type(share).__name__
            raise KindMismatch(f"{subject} must be a float tensor or None, got {got}")
        if share.device is not self.device and share.device.root is not self.device.root:
            raise DeviceMismatch(f"{subject} is on {share.device}, and the call was on {self.device}")
        fitted: DispatchTensor = share if tracked else share._untracked()
        if share.shape != layout.shape:
            pairs = zip(reversed(share.shape), reversed(layout.shape))
            if share.ndim < len(layout.shape) or any(ours not in (1, theirs) for theirs, ours in pairs):
                raise ShapeError(f"{subject} has shape {share.shape}, which is no broadcast of {layout.shape}")
            fitted = late.sum_to(fitted, layout.shape)
        if share.dtype is not layout.dtype:
            fitted = late.real(fitted) if share.dtype.is_complex and not layout.dtype.is_complex else fitted
            fitted = late.astype(fitted, layout.dtype, copy=False)
        return fitted


@attrs.define
class _Slot:
    position: int
    layout: Layout | None


class ResultNode(AutogradNode):
    """One of several results of a call."""

    __slots__ = ("position",)
    copyable = True

    def __init__(self, call: AutogradNode, layout: Layout, position: int) -> None:
        super().__init__((call,), layout, call.checkpointing)
        self.position = position

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        return [{self.position: gradient}]


_USES_SAVED = "its backward rule uses `saved`, whose own gradient is unknown; compute that from the inputs or `out`"


class _Opaque(AutogradNode):
    """A tensor that depends on its parents in a way that nothing recorded."""

    __slots__ = ("message",)

    def __init__(self, call: CallNode, parents: Sequence[AutogradNode], layout: Layout, why: str) -> None:
        super().__init__(parents, layout, call.checkpointing)
        self.message = f"{call.op.name} has no second derivative: {why}"

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        raise NoGradient(self.message)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, DispatchTensor)


def _like(tensor: DispatchTensor) -> Like:
    return Like(tensor.shape, tensor.dtype)


def record(
    op: Op,
    rule: Rule,
    device: Device,
    paths: Sequence[Path],
    parents: Sequence[AutogradNode],
    args: Sequence[Any],
    result: Any,
    saved: Any,
) -> Any:
    """Make a call's node, with the values that its rule saves. Return the result, with its floats attached to it."""
    alone = isinstance(result, DispatchTensor)
    for tensor in (result,) if alone else trees.leaves(result, DispatchTensor):
        if tensor._node is not None:
            raise NoGradient(f"{op.name}: its result depends on a tracked tensor that is not an argument; pass it")
    call = CallNode(parents, (result._layout if alone else parents[0].layout), parents[0].checkpointing)
    call.op = op
    call.rule = rule
    call.device = device
    call.paths = paths
    call.kept = kept = {}
    call.form = None
    for name, position, like in rule.inputs:
        value, schema = args[position], op.schemas[position]
        if schema.kinds or not schema.direct or (schema.opaque and trees.holds(value, _is_tensor)):
            value = trees.map_leaves(_like, value, DispatchTensor) if like else saving.keep(value)
        elif value.__class__ in (list, dict) and not schema.opaque:
            value = copy.deepcopy(value)  # such as a list of axes, which the caller may change later
        kept[name] = value if value.__class__ is not list or schema.direct else list(value)
    if rule.witness:
        kept["witness"] = rule.witness()
    if alone:
        if result.kind != "float":
            return result
        tracked = attach(result, call)
        if op in PURE_VIEWS and result._storage is args[0]._storage:
            tracked._family = family_of(args[0])
        if op.options.cheap and call.checkpointing == "balanced" and not op.is_async:
            saving.offer_recipe(op, args, tracked)
    else:
        slots: list[_Slot] = []

        def slot(tensor: DispatchTensor) -> _Slot:
            slots.append(_Slot(len(slots), tensor._layout if tensor.kind == "float" else None))
            return slots[-1]

        def stand(tensor: DispatchTensor) -> DispatchTensor:
            place = next(places)
            return tensor if place.layout is None else attach(tensor, ResultNode(call, place.layout, place.position))

        call.form = trees.map_leaves(slot, result, DispatchTensor)
        places = iter(slots)
        tracked = trees.map_leaves(stand, result, DispatchTensor)
    if rule.out_is_like:
        kept["out"] = trees.map_leaves(_like, result, DispatchTensor)
    elif "out" in rule.names:
        kept["out"] = trees.map_leaves(_keep_result, tracked, DispatchTensor)
    if "saved" in rule.names:
        kept["saved"] = saving.keep(saved)
    return tracked


def _keep_result(tensor: DispatchTensor) -> Saved:
    saved = Saved(tensor)
    saved.node = None  # otherwise the call would reference itself, and wait for the cycle collector
    return saved
