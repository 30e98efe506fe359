"""Compares a compiled function with the eager one."""

import copy
import warnings

import torch
from torch.utils import _pytree as pytree


def compiled(function, dynamic=None, **options):
    """As one graph, and by default with nothing left in PyTorch."""
    options = {"fallback": False, **options}
    return torch.compile(function, backend="ext", fullgraph=True, dynamic=dynamic, options=options)


def _outcome(function, owner, args, kwargs):
    results = [x for x in pytree.tree_leaves(function(*args, **kwargs)) if torch.is_tensor(x)]
    is_module = isinstance(owner, torch.nn.Module)
    inputs = [*pytree.tree_leaves((args, kwargs)), *(owner.parameters() if is_module else ())]
    inputs, tracked = ([x for x in each if getattr(x, "requires_grad", False)] for each in (inputs, results))
    weights = [torch.arange(1, x.numel() + 1).cos().reshape(x.shape).to(x) for x in tracked]
    gradients = torch.autograd.grad(tracked, inputs, weights, allow_unused=True) if tracked else ()
    return results, gradients, list(owner.buffers()) if is_module else []


def check(function, *args, run=None, calls=2, tolerance=1e-4, options=None, **kwargs):
    """Results, gradients and buffers agree, in the call that `ext.jit` traces and in one that it replays."""
    ours = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
    run = run or compiled(ours, **options or {})
    args = [x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    for _ in range(calls):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "jit ")
            found = _outcome(run, ours, args, kwargs)
        torch.testing.assert_close(
            found, _outcome(function, function, args, kwargs), atol=tolerance, rtol=tolerance, equal_nan=True
        )
