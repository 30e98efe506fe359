"""`ext` ops inside other libraries' programs. Each library is imported only when its function is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ext.backend.device import Device

__all__ = ["to_jax", "to_torch"]


def to_torch(op: Callable[..., Any], *, copy: bool = False, device: Device | str | None = None) -> Callable[..., Any]:
    """An op as a function of PyTorch tensors, for autograd, `torch.func`, `torch.compile` and `torch.export`.

    On the CPU, CUDA and mps it copies nothing. Tensors on other devices need `copy=True`, and go through the host. So
    do all tensors if `device` names another device. The function's `.op` is its `torch.library` operator, and
    `.operands(*args)` gives that operator's arguments.

    >>> import torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> ext.interop.to_torch(ext.nn.silu)(x).sum().backward()
    >>> x.grad.tolist()
    [0.5, 0.5]
    """
    from ext.interop.torch_ops import wrap

    return wrap(op, copy, device)


def to_jax(op: Callable[..., Any], *, device: Device | str | None = None) -> Callable[..., Any]:
    """An op as a function of JAX arrays, for `jax.jit`, `jax.vmap` and derivatives in either mode.

    It runs where the arrays are, on the CPU or CUDA, and copies nothing through the host. In a compiled computation it
    is an XLA FFI call. If `device` is given, it runs there instead, on copies.

    >>> import jax
    >>> silu = ext.interop.to_jax(ext.nn.silu)
    >>> jax.grad(lambda x: silu(x).sum())(jax.numpy.zeros(2)).tolist()
    [0.5, 0.5]
    """
    from ext.interop.jax_ops import wrap

    return wrap(op, device)
