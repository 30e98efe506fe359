"""A program under PyTorch's autograd, forward mode and `torch.func`. Each rule applies another program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad

from ext.errors import Unsupported
from ext.interop.programs import CallTransform, Positions, is_derivative, picked, placed
from ext.interop.torch_programs import TransformedCall


class _Application:
    """One call of a program. The forward pass saves here what the backward pass will need."""

    def __init__(self, program: TransformedCall, wanted: Positions) -> None:
        self.program, self.wanted = program, wanted
        self.uses: Any = None
        self.kept: Positions = ()
        self.residuals: Sequence[torch.Tensor] = ()


def _forward(call: _Application, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    program = call.program
    if not call.wanted or program.saves or is_derivative(program.steps):
        return tuple(program(tensors))
    results, call.uses, call.kept, call.residuals = program.record(tensors, call.wanted)
    return tuple(results)


def _setup(ctx: Any, inputs: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    call, *tensors = inputs
    own, saves = tensors[: len(tensors) - call.program.saved], call.program.saves
    ctx.program, ctx.uses, ctx.count, ctx.results = call.program, call.uses, len(own), len(results)
    declared = results[: len(results) - (len(saves.residuals) if saves else 0)]
    ctx.floats = tuple(n for n, x in enumerate(declared) if x.is_floating_point() or x.is_complex())
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*own, *picked(results, call.kept), *call.residuals)
    ctx.save_for_forward(*own)
    if len(ctx.floats) < len(results):
        ctx.mark_non_differentiable(*(x for n, x in enumerate(results) if n not in ctx.floats))


def _backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    needs, saved = ctx.needs_input_grad[1:], [_functorch.unwrap_if_dead(x) for x in ctx.saved_tensors]
    wanted = tuple(n for n in range(ctx.count) if needs[n])
    given, found = tuple(n for n in ctx.floats if grads[n] is not None), [None] * len(needs)
    if wanted and given:
        own, kept = saved[: ctx.count], saved[ctx.count :]
        program = ctx.program.then(CallTransform("vjp", ctx.count, wanted, given), ctx.uses, len(kept))
        found = placed(_derivative(program, [*own, *picked(grads, given), *kept]), wanted, found)
    return None, *found


def _jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    own = list(ctx.saved_tensors[: ctx.count])
    wanted = tuple(n for n in range(ctx.count) if tangents[n] is not None)
    program = ctx.program.then(CallTransform("jvp", ctx.count, wanted, ctx.floats))
    pushed = _derivative(program, [*own, *picked(tangents, wanted)]) if ctx.floats else []
    return tuple(placed(pushed, ctx.floats, [None] * ctx.results))


def _batched(
    program: TransformedCall, mapped: Positions, batches: Sequence[Any], tensors: Sequence[Any]
) -> list[torch.Tensor]:
    """A batch cannot use what a forward pass saved, so it reruns the op."""
    own = placed(batches, mapped, tensors)[: len(tensors) - program.saved]
    return apply(program.then(CallTransform("vmap", len(own), tuple(n for n in mapped if n < len(own)))), own)


def _derivative(program: TransformedCall, tensors: Sequence[Any]) -> list[torch.Tensor]:
    """`apply`, also under the older vmap of `is_grads_batched=True` and `vectorize=True`, which has no rules."""
    mapped = tuple(n for n, x in enumerate(tensors) if _functorch.is_legacy_batchedtensor(x))
    if not mapped:
        return apply(program, tensors)
    batches = [torch._remove_batch_dim(tensors[n], 1, 1, 0) for n in mapped]
    if any(map(_functorch.is_legacy_batchedtensor, batches)):
        raise Unsupported(f"{program.operator.op.name}: batched gradients cannot be nested; use torch.func")
    return [torch._add_batch_dim(x, 0, 1) for x in _batched(program, mapped, batches, tensors)]


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """A call under plain autograd. It avoids `setup_context`, whose binding of arguments is slow."""

    backward, jvp = staticmethod(_backward), staticmethod(_jvp)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        _setup(ctx, inputs, results := _forward(*inputs))
        return results


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """A call under `torch.func`."""

    forward, setup_context = staticmethod(_forward), staticmethod(_setup)
    backward, jvp = staticmethod(_backward), staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: _Application, *tensors: torch.Tensor) -> Any:
        mapped = tuple(n for n, axis in enumerate(axes[1:]) if axis is not None)
        batches = [tensors[n].movedim(axes[n + 1], 0) for n in mapped]
        return tuple(_batched(call.program, mapped, batches, tensors)), 0


def has_tangent(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any of some tensors has a forward-mode tangent."""
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_followed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether autograd is taking a derivative through one of some tensors, in either mode."""
    return (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or has_tangent(tensors)


def apply(program: TransformedCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A program's results, under all of PyTorch's active derivatives and batching."""
    transformed = torch._C._are_functorch_transforms_active()
    if not transformed and not is_followed(tensors):
        return program(tensors)
    if (
        transformed
        and (level := retrieve_current_functorch_interpreter()).key() == _functorch.TransformType.Functionalize
    ):
        functional = FunctorchFunctionalizeAPI(level)  # an `autograd.Function` has no rule for this one
        inner = functional.unwrap_tensors(tuple(tensors))
        with functional.redispatch_to_next():
            return list(functional.wrap_tensors(tuple(apply(program, inner))))
    wanted = tuple(n for n, x in enumerate(tensors) if x.requires_grad) if torch.is_grad_enabled() else ()
    return list((_Transformed if transformed else _Recorded).apply(_Application(program, wanted), *tensors))
