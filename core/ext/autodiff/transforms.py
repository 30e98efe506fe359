"""Taking gradients: of a tracked result, or of a function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ext import late
from ext.autodiff.graph import Argument, AutogradNode, InputNode, Leaf, ancestry, attach, now, track
from ext.autodiff.totals import backpropagate
from ext.autodiff.views import node_of
from ext.dispatch import levels, trees
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DeviceMismatch, InvalidArgument, KindMismatch, NoGradient, ShapeError

_NUMERIC = (DispatchTensor, float, complex, np.ndarray, np.inexact)


class _NotReached(NoGradient, KeyError):
    __str__ = NoGradient.__str__


class Gradients:
    """The gradient of each leaf that a result depends on, looked up by the tensor that `track()` returned.

    >>> w = ext.asarray([1.0, 2.0]).track()
    >>> grads: ext.Gradients = ext.gradients(ext.sum(w * w))
    >>> w in grads, grads[w].tolist()
    (True, [2.0, 4.0])
    """

    def __init__(self, by_leaf: dict[AutogradNode, DispatchTensor]) -> None:
        self._by_leaf = by_leaf

    def __getitem__(self, tensor: DispatchTensor) -> DispatchTensor:
        if tensor in self:
            return self._by_leaf[tensor._node]
        if not isinstance(tensor, DispatchTensor) or not tensor.tracked:
            raise _NotReached("gradients: this is not a tracked tensor; look up the one that .track() returned")
        if tensor._node.parents:
            raise _NotReached("gradients: this tensor is the result of an op; only those from .track() keep theirs")
        raise _NotReached("gradients: the result does not depend on this tensor; use .get(tensor) if that is expected")

    def get(self, tensor: DispatchTensor, default: Any = None) -> Any:
        """The gradient, or `default` if there is none."""
        return self[tensor] if tensor in self else default  # noqa: SIM401

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, DispatchTensor) and tensor._node in self._by_leaf

    def __len__(self) -> int:
        return len(self._by_leaf)

    __iter__ = None  # the leaves' tensors are not held


def gradients(result: DispatchTensor, grad: DispatchTensor | None = None, *, tracked: bool = False) -> Gradients:
    """The gradients of a one-element result, or of any result weighted by `grad`.

    With `tracked=True` they are tracked themselves, for second derivatives.

    >>> w = ext.asarray([1.0, 2.0]).track()
    >>> ext.gradients(ext.sum(w * w))[w].tolist()
    [2.0, 4.0]
    """
    if not isinstance(result, DispatchTensor):
        raise KindMismatch(f"gradients: the result must be a tensor, got {type(result).__name__}")
    if not result.tracked:
        raise NoGradient("gradients: the result depends on no tracked tensor; use x = x.track() before computing it")
    seed = _seed("gradients", result, grad)
    root = node_of(result)
    order = ancestry([root])
    leaves: dict[AutogradNode, Any] = {node: node.device for node in order if isinstance(node, Leaf)}
    return Gradients(collect([(root, seed)], order, leaves, tracked))


def vjp(
    f: Callable[..., Any], *args: Any, checkpointing: str | None = None
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*args)`, and the function that maps a gradient of that result to one for each argument.

    Arguments and result may nest tensors in structs, lists, tuples and dicts. Anything other than a float tensor has
    the gradient None. The result and the gradients are tracked only if they depend on tensors that were already
    tracked. `checkpointing` is the strategy for the untracked arguments.

    >>> y, pull_back = ext.vjp(lambda x: x * x, ext.asarray([1.0, 2.0]))
    >>> pull_back(ext.asarray([1.0, 10.0]))[0].tolist()
    [2.0, 40.0]
    """
    if level := levels.current():
        args = trees.map_leaves(level.enter, args, DispatchTensor)
    outer = [tensor for tensor in trees.leaves(args, DispatchTensor) if tensor.tracked]
    strategy = checkpointing or (outer[0]._node.checkpointing if outer else "none")

    def mark(tensor: DispatchTensor) -> DispatchTensor:
        if tensor.tracked:
            return attach(tensor, Argument((node_of(tensor),), tensor._layout, tensor._node.checkpointing))
        return track(tensor, strategy, InputNode) if tensor.kind == "float" else tensor

    started = now()
    inputs = trees.map_leaves(mark, args, DispatchTensor)
    targets = {t._node: t.device for t in trees.leaves(inputs, DispatchTensor) if t.tracked}
    if not targets:
        raise KindMismatch("vjp: no argument holds a float tensor; convert one with ext.asarray")
    result = f(*inputs)
    # A snapshot of the result's nodes, which later writes cannot change.
    frozen = trees.map_leaves(lambda x: attach(x, node_of(x)) if x.tracked else x._untracked(), result, DispatchTensor)
    outputs = trees.leaves(frozen, DispatchTensor)
    if not outputs:
        raise KindMismatch(f"vjp: the function must return tensors, got {type(result).__name__}")
    order = ancestry([tensor._node for tensor in outputs if tensor.tracked], started)
    nested = any(node.time < started or not (node.parents or isinstance(node, InputNode)) for node in order)

    def pullback(grad: Any) -> tuple[Any, ...]:
        seeds = _pair(frozen, grad)
        tracked = nested or any(seed.tracked for _, seed in seeds)
        found: dict[Any, DispatchTensor] = collect(seeds, order, targets, tracked)
        shares: tuple[Any, ...] = trees.map_leaves(lambda x: found.get(getattr(x, "_node", None)), inputs, _NUMERIC)
        return trees.map_leaves(levels.settled, shares, DispatchTensor) if level else shares

    return result if nested else trees.map_leaves(_released, result, DispatchTensor), pullback


def _released(x: DispatchTensor) -> DispatchTensor:
    return levels.settled(x._unrecorded())


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    checkpointing: str | None = None,
) -> Callable[..., Any]:
    """The function that returns `f`'s one-element result, and its gradient for the arguments at `argnums`.

    With `has_aux`, `f` returns a pair `(result, aux)`, and the function `((result, aux), gradient)`.

    >>> value, slope = ext.value_and_grad(lambda x: x * x)(ext.asarray(3.0))
    >>> value.item(), slope.item()
    (9.0, 6.0)
    """
    positions = list(argnums) if isinstance(argnums, Sequence) else [operator.index(argnums)]

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        valid = all(-len(args) <= position < len(args) for position in positions)
        if not valid or len({position % len(args) for position in positions}) != len(positions):
            raise InvalidArgument(
                f"grad: argnums={argnums} must name distinct ones of {len(args)} positional arguments"
            )

        def of_chosen(*chosen: Any) -> Any:
            given = list(args)
            for position, value in zip(positions, chosen):
                given[position] = value
            found = f(*given, **kwargs)
            result = with_aux("grad", found)[0] if has_aux else found
            if not isinstance(result, DispatchTensor) or result.kind != "float":
                got = result.dtype if isinstance(result, DispatchTensor) else type(result).__name__
                raise KindMismatch(f"grad: the function must return one float tensor, got {got}")
            return tuple(found) if has_aux else found

        value, pullback = vjp(of_chosen, *(args[position] for position in positions), checkpointing=checkpointing)
        shares = pullback((_seed("grad", value[0], None), None) if has_aux else _seed("grad", value, None))
        return value, shares if isinstance(argnums, Sequence) else shares[0]

    return both


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    checkpointing: str | None = None,
) -> Callable[..., Any]:
    """The function that returns the gradient of `f`. Apply it again for higher derivatives.

    With `has_aux`, `f` returns a pair `(result, aux)`, and the function `(gradient, aux)`.

    >>> ext.grad(lambda x: ext.sum(x * x))(ext.asarray([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    both = value_and_grad(f, argnums, has_aux=has_aux, checkpointing=checkpointing)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, shares = both(*args, **kwargs)
        return (shares, value[1]) if has_aux else shares

    return gradient


def with_aux(subject: str, found: Any) -> tuple[Any, Any]:
    """What a function returned under `has_aux`, checked."""
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise KindMismatch(
            f"{subject}: with has_aux=True the function must return a pair (result, aux), got {type(found).__name__}"
        )
    return found[0], found[1]


def _seed(subject: str, result: DispatchTensor, grad: Any) -> DispatchTensor:
    if grad is None:
        if result.size != 1 or result.dtype.is_complex:
            raise ShapeError(
                f"{subject}: the result is {result.dtype}{list(result.shape)}, not one real number; "
                "reduce it with ext.sum, or give its gradient"
            )
        grad = late.ones(result.shape, dtype=result.dtype, device=result.device)
    if not isinstance(grad, DispatchTensor) or grad.kind != "float":
        raise KindMismatch(f"{subject}: the result's gradient must be a float tensor, got {grad!r}")
    if grad.shape != result.shape:
        raise ShapeError(f"{subject}: the result has shape {result.shape}, and its gradient {grad.shape}")
    if grad.device.root is not result.device.root:
        raise DeviceMismatch(f"{subject}: the result is on {result.device}, and its gradient on {grad.device}")
    if level := levels.innermost([result, grad]):
        grad = level.enter(grad)
    return late.astype(grad, result.dtype, copy=False)


def _pair(result: Any, grad: Any) -> list[tuple[AutogradNode, DispatchTensor]]:
    """The seeds for the tracked tensors in `result`, from a gradient of the same structure. None is zero."""
    if grad is None or not any(tensor.tracked for tensor in trees.leaves(result, DispatchTensor)):
        return []
    if isinstance(result, DispatchTensor):
        return [(result._node, _seed("vjp", result, grad))]
    ours, theirs = dict(trees.children(result)), dict(trees.children(grad))
    if ours.keys() != theirs.keys():
        raise ShapeError(
            f"vjp: the gradient must have the form of the result, a {type(result).__name__} of {len(ours)}"
        )
    return [seed for step, child in ours.items() for seed in _pair(child, theirs[step])]


def collect(
    seeds: Sequence[tuple[AutogradNode, DispatchTensor]],
    order: Sequence[AutogradNode],
    targets: dict[AutogradNode, Any],
    tracked: bool,
) -> dict[AutogradNode, DispatchTensor]:
    """Each target's gradient, in its own memory, so that writing to one changes no other."""
    seeds = seeds if tracked else [(node, seed._untracked()) for node, seed in seeds]
    reached = backpropagate(seeds, order, targets, tracked)
    taken = {seed._storage for _, seed in seeds}
    for node, device in targets.items():
        share = reached.get(node)
        if share is None:
            share = late.zeros(node.layout.shape, dtype=node.layout.dtype, device=device)
        elif share._storage in taken or share._layout.overlaps_itself:
            share = late.copy(share)
        taken.add(share._storage)
        reached[node] = share
    return reached
