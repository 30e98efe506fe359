"""Refuses the derivatives that an op lacks in PyTorch, which would otherwise take them for zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from ext.dispatch import trees
from ext.errors import NoGradient, Unsupported

_library = torch.library.Library("ext", "FRAGMENT")
_DEVICES = ("CPU", "CUDA", "MPS", "XPU", "XLA", "PrivateUse1", "Meta")


def refuse_tangents(name: str, tensors: Iterable[torch.Tensor]) -> None:
    """Raise if forward mode is following one of a call's tensors."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise Unsupported(
            f"{name}: to_torch has no forward mode (torch.func.jvp, jacfwd or dual tensors); "
            "use .backward() or torch.autograd.grad, or detach the argument"
        )


def refuse_second_derivative(name: str, *_: Any) -> NoReturn:
    """The backward pass of an op's backward pass."""
    raise NoGradient(
        f"{name}: to_torch has no second derivative, so it cannot be differentiated twice; "
        "detach the first gradient, or nest ext.grad"
    )


def guard(name: str, operator: str) -> None:
    """Check each call of a `torch.library` operator ahead of its autograd kernel, which drops tangents."""
    kernel = torch.library.get_kernel(operator, "AutogradCPU")

    def guarded(keys: Any, *args: Any) -> Any:
        tensors = trees.leaves(args, torch.Tensor)
        refuse_tangents(name, tensors)
        recording = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if recording and torch._C._are_functorch_transforms_active():
            raise Unsupported(
                f"{name}: to_torch has no derivative under torch.func (grad, vjp, jacrev or hessian); "
                "use .backward() or torch.autograd.grad for a first derivative"
            )
        return kernel.call_boxed(keys, *args)

    for device in _DEVICES:
        _library.impl(operator, guarded, f"Autograd{device}", with_keyset=True)


class FirstDerivative(torch.autograd.Function):  # type: ignore[misc]
    """The gradients that `compute` gives. They depend on `sources` for autograd, which raises if asked how."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.subject = name
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        refuse_second_derivative(ctx.subject)
