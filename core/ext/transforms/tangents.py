"""`ext.jvp`: forward-mode derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext import ops
from ext.autodiff import views
from ext.autodiff.transforms import vjp, with_aux
from ext.backend.plugins import registry
from ext.dispatch import trees
from ext.dispatch.callers import route
from ext.dispatch.levels import VirtualDevice
from ext.dispatch.schema import RESULT
from ext.dispatch.spec import Op
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DeviceMismatch, DTypeError, KindMismatch, NoGradient, ShapeError, Unsupported
from ext.transforms import bodies, tangent_rules
from ext.transforms.shadows import Shadow, Transform, has_own_derivative, laid_out, shadow_of, viewable, viewed
from ext.transforms.tangent_families import Perturbed, Tangents

Optional = DispatchTensor | None


class Forward(Transform):
    """One call of `jvp`."""

    kind = "jvp"

    def __init__(self, given: Sequence[DispatchTensor]) -> None:
        super().__init__(given)
        #: The storages of the caller's tangents, by id. A write must not change them.
        self._lent = {id(x._storage): x._storage for x in given}

    def dual(self, primal: DispatchTensor, tangent: Optional) -> DispatchTensor:
        """A tensor from below, with a tangent of its shape and dtype."""
        if tangent is None:
            return self.wrap(primal)
        given = primal = self.below(primal)
        primal, tangent = viewable(primal), viewable(self.below(tangent))
        if any(n > 1 and a != b for n, a, b in zip(primal.shape, primal.strides, tangent.strides)):
            primal = primal if views.one_to_one(primal._layout) else ops.asarray(given, copy=True)
            tangent = _laid_out_copy(tangent, primal)
        device = self.over(primal.device.root)
        storage = Shadow(device, primal._layout, primal, True)
        storage.tangent = tangent
        return DispatchTensor(device, storage, primal._layout)

    def tangent(self, x: DispatchTensor) -> Optional:
        if x.kind != "float" or (storage := shadow_of(x)).tangent is None:
            return None
        return viewed(storage.tangent, storage.frame, x._layout, False)

    def expand(self, x: DispatchTensor, keep: bool = True) -> None:
        if x.kind != "float":
            return
        storage = shadow_of(x)
        old = storage.tangent
        if old is not None and not self._is_lent(old):
            return
        if old is None:
            self.refuse_aliased(storage)
        with self.outside():
            new = laid_out(storage.frame, storage.device.below)
            if keep or x._layout is not storage.frame:
                new[...] = 0 if old is None else old
        storage.tangent, storage.varies = new, True

    def _is_lent(self, x: DispatchTensor) -> bool:
        while id(x._storage) not in self._lent and x.device.level:
            x = x.device.level.lower(x)
        return id(x._storage) in self._lent

    def assemble(self, like: DispatchTensor, make: Callable[[DispatchTensor], DispatchTensor]) -> DispatchTensor:
        tangent = self.tangent(like)
        return self.dual(make(self.lower(like)), None if tangent is None else make(tangent))

    def read(self, x: DispatchTensor) -> DispatchTensor:
        return self.lower(x)

    def transformed(self, op: Op, device: VirtualDevice, args: Sequence[Any]) -> Any:
        targets = [x for _, x, schema in op.tensors(args) if schema.written and x.kind == "float"]
        if op.id == "ext.raise_if_outside" or not (targets or op.result.may_hold_floats()):
            return self.unchanged(op, device, args)
        for target in targets:
            self.expand(target, op.id != "ext.primitives.assign")
        own, derived = op.rules.get("tangent"), tangent_rules.of(op)
        if own or derived:
            with self.outside():
                call = self._perturbed(op, args)
                found = own({**call.values, "tangents": call.tangents, "out": call.out}) if own else NotImplemented
                found = derived(call) if found is NotImplemented and derived else found
                if found is not NotImplemented:
                    return self._results(call, call.out, found)
        if not op.options.autodiff and not op.id.startswith("ext."):
            raise NoGradient(
                f"{op.name} has no derivative, and an argument has a tangent; "
                "declare its extension with autodiff=True, or detach it"
            )
        reason = "it has no rule, no default body and no kernel"
        if has_own_derivative(op, device.backend) and op.id not in bodies.DIFFERENTIABLE and not op.writes:
            try:
                with self.outside():
                    call = self._perturbed(op, args)
                    return self._results(call, *_by_transposing(call))
            except NoGradient as error:
                if op.id.startswith("ext."):
                    raise
                reason = str(error)
        kernel = op.implementations.get((KERNELS, False)) if registry.backend(device.backend).language else None
        for body in (bodies.of(op, "jvp"), None if op.id.startswith("ext.") else kernel):
            try:
                if (result := self.by_body(op, body, device, args)) is not NotImplemented:
                    return result
            except Unsupported as error:
                if op.id.startswith("ext.") or op.writes:
                    raise
                reason = str(error)
        raise NoGradient(f"{op.name} has no forward-mode derivative ({reason}); add an @ext.tangent rule")

    def _perturbed(self, op: Op, args: Sequence[Any]) -> Perturbed:
        primals = op.visit(args, lambda x, schema, path: self.lower(x))
        pairs = zip(op.parameters, op.visit(args, lambda x, schema, path: self.tangent(x)), op.schemas)
        found = {k: tree for k, tree, schema in pairs if schema.all_kinds() and trees.leaves(tree, DispatchTensor)}
        values = dict(zip(op.parameters, primals))
        return Perturbed(op, values, Tangents(values, found))

    def _results(self, call: Perturbed, out: Any, tangents: Any) -> Any:
        """The results, each with a tangent that can be written without changing another tensor."""
        op, given = call.op, (call.values, call.tangents.given, out)
        taken = {x._storage.identity for x in trees.leaves(given, DispatchTensor)}

        def pair(path: trees.Path, primal: DispatchTensor, tangent: Any) -> DispatchTensor:
            if tangent is None or primal.kind != "float":
                return self.wrap(primal, op.options.views)
            tangent = _fitted(f"{op.name}: the tangent of {trees.show(path)}", primal, tangent, broadcasts=True)
            if not op.options.views and (tangent._storage.identity in taken or tangent._layout.overlaps_itself):
                tangent = ops.asarray(tangent, copy=True)
            taken.add(tangent._storage.identity)
            return self.dual(primal, tangent)

        return _paired(f"{op.name}: its tangent rule", (RESULT,), out, tangents, pair)


def _laid_out_copy(x: DispatchTensor, like: DispatchTensor) -> DispatchTensor:
    if like._layout.contiguous:
        return ops.asarray(x, copy=True)
    made = laid_out(like._layout, like.device)
    made[...] = x
    return made


def _by_transposing(call: Perturbed) -> tuple[Any, Any]:
    """The result and its tangent. The backward pass is linear in its input, so its own gradient is the tangent."""
    tensors = [x for _, x, _ in call.op.tensors(list(call.values.values()))]
    tangents = call.tangents.flat(call.op)

    def forward(own: list[Optional]) -> Any:
        given = (x if y is None else y for x, y in zip(tensors, own))
        return route(call.op, call.op.visit(list(call.values.values()), lambda *_: next(given)))

    out, pullback = vjp(forward, [None if t is None else x for x, t in zip(tensors, tangents)])
    zeros = trees.map_leaves(lambda x: ops.zeros_like(x) if x.kind == "float" else None, out, DispatchTensor)
    if not trees.leaves(zeros, DispatchTensor):
        return out, None
    (found,) = vjp(lambda grad: pullback(grad)[0], zeros)[1](tangents)
    if not any(x is not None and x.tracked for x in (*tensors, *tangents)):
        found = trees.map_leaves(DispatchTensor._untracked, found, DispatchTensor)
    return out, found


def _paired(subject: str, path: trees.Path, primal: Any, tangent: Any, pair: Callable[..., Any]) -> Any:
    """`primal` with each tensor replaced by `pair(path, tensor, its tangent)`. None is zero for a whole subtree."""
    if isinstance(primal, DispatchTensor):
        return pair(path, primal, tangent)
    if tangent is None or not trees.is_container(primal):
        rows = [(step, child, None) for step, child in trees.children(primal)]
        if isinstance(tangent, DispatchTensor) or (isinstance(primal, float | complex) and tangent is not None):
            raise KindMismatch(f"{subject}: {trees.show(path)} has a tangent, so convert it with ext.asarray")
    else:
        rows = trees.matched(subject, path, primal, tangent)
    found = ((step, x, _paired(subject, (*path, step), x, t, pair)) for step, x, t in rows)
    return trees.rebuilt(primal, {step: new for step, old, new in found if new is not old})


def _fitted(subject: str, primal: DispatchTensor, tangent: Any, broadcasts: bool = False) -> DispatchTensor:
    """A tangent in its primal's shape and dtype."""
    if not isinstance(tangent, DispatchTensor) or tangent.kind != "float":
        got = tangent.dtype if isinstance(tangent, DispatchTensor) else type(tangent).__name__
        raise KindMismatch(f"{subject} must be a float tensor or None, got {got}")
    if tangent.device.root is not primal.device.root:
        raise DeviceMismatch(f"{subject} is on {tangent.device}, and the tensor itself on {primal.device}")
    if tangent.dtype.is_complex and not primal.dtype.is_complex:
        raise DTypeError(f"{subject} is {tangent.dtype}, and the tensor itself {primal.dtype}")
    if tangent.shape != primal.shape:
        pairs = zip(reversed(tangent.shape), reversed(primal.shape))
        if not broadcasts or tangent.ndim > primal.ndim or any(n not in (1, m) for n, m in pairs):
            raise ShapeError(f"{subject} has shape {tangent.shape}, and the tensor itself {primal.shape}")
        tangent = ops.broadcast_to(tangent, primal.shape)
    return ops.astype(tangent, primal.dtype, copy=False)


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], *, has_aux: bool = False) -> Any:
    """`f(*primals)`, and its derivative in the direction of `tangents`, as the pair (result, tangent).

    Both may nest tensors in structs, lists, tuples and dicts. A tangent of None is zero. Anything that is not a float
    tensor has the tangent None. With `has_aux`, `f` returns `(result, aux)`, and `jvp` returns `(result, tangent,
    aux)`.

    >>> y, tangent = ext.jvp(lambda x: x**3, (ext.asarray(2.0),), (ext.asarray(1.0),))
    >>> y.item(), tangent.item()
    (8.0, 12.0)
    """
    if not callable(f) or not all(isinstance(each, tuple | list) for each in (primals, tangents)):
        raise KindMismatch("jvp takes a function, a tuple of its arguments, and a tuple of their tangents")
    level = Forward(trees.leaves((primals, tangents), DispatchTensor))

    def enter(path: trees.Path, x: DispatchTensor, tangent: Any) -> DispatchTensor:
        if tangent is not None and x.kind != "float":
            raise KindMismatch(f"jvp: {trees.show(path)} is {x.dtype}, which has no derivative; its tangent is None")
        if tangent is None:
            return x
        return level.dual(x, _fitted(f"jvp: the tangent of {trees.show(path)}", x, tangent))

    def tangent_of(x: Any) -> Optional:
        if not isinstance(x, DispatchTensor) or x.kind != "float":
            return None
        found = level.tangent(x)
        return ops.zeros_like(level.lower(x)) if found is None else found

    given = _paired("jvp", ("primals",), tuple(primals), tangents, enter)
    with level.running():
        found = f(*given)
        with level.outside():
            found = trees.map_leaves(level.leave, found, DispatchTensor)
            result = with_aux("jvp", found)[0] if has_aux else found
            lowered = trees.map_leaves(level.lower, found, DispatchTensor)
            pushed = trees.map_leaves(tangent_of, result, (DispatchTensor, float, complex))
    return (lowered[0], pushed, lowered[1]) if has_aux else (lowered, pushed)
