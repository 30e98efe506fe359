"""The FFT, through `torch.fft`, which caches its own plans."""

from __future__ import annotations

from contextlib import nullcontext

import torch

from ext import DispatchTensor
from ext.fft import Capability, Plans, Portable, Spec

_MAX_AXES = 3
_MAX_MPS_RANK = 4  # Apple's library reaches only the last four axes


class TorchFft(Capability):
    """PyTorch gets compact tensors: it has no negative strides, and MKL refuses some others."""

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        array: torch.Tensor = self.array(x)
        if array.is_mps and x.ndim > _MAX_MPS_RANK:
            return Portable().execute(x, spec, plans)
        with x.device.engine.context() or nullcontext():
            for position, step in enumerate(spec.split(_MAX_AXES)):
                if step.kind == "c2r":
                    array = _with_real_ends(array if position else array.clone(), step)
                function = getattr(torch.fft, "i" * step.inverse + "r" * (step.kind != "c2c") + "fftn")
                array = function(array, step.lengths, step.axes, step.norm)
            return self.tensor(array, x)


def _with_real_ends(array: torch.Tensor, step: Spec) -> torch.Tensor:
    """Clears, in place, the imaginary parts that a real signal could not have. cuFFT does not ignore them."""
    (axis,), (length,) = step.axes, step.lengths
    for index in (0,) if length % 2 else (0, length // 2):
        array.imag.select(axis, index).zero_()
    return array
