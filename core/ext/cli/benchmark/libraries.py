"""The libraries that a workload runs in: `ext` on some device, PyTorch and NumPy."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

import ext
from ext import dtypes
from ext.cli.benchmark.inputs import Input
from ext.errors import BackendUnavailable

_SAMPLE = 1 << 15  # elements of each result that are compared


class Library:
    """`ext` on a device. A peer makes its inputs there too, and converts them."""

    kind = "ext"
    module: ModuleType = ext

    def __init__(self, device: ext.Device) -> None:
        self.device, self.name, self.dtypes = device, device.backend, device.properties.dtypes

    def arguments(self, drawn: Sequence[Any], widened: bool = False) -> list[Any]:
        """New tensors in place of the `Input`s.

        With `widened`, they hold the same values in floats of at least 32 bits.
        """
        found = list(drawn)
        for position, each in enumerate(drawn):
            if isinstance(each, Input):
                stored = each.stored(ext.random.key(position, device=self.device))
                found[position] = each.view(
                    self._adopt(ext.astype(stored, dtypes.widened(each.dtype) if widened else each.dtype, copy=False))
                )
        return found

    def _adopt(self, x: ext.DispatchTensor) -> Any:
        return x

    def with_gradients(self, call: Callable[..., Any], args: list[Any], floats: Sequence[int], grad: Any) -> Any:
        """A function that runs a call, and then its backward pass for some of its arguments."""
        args = [arg.track() if position in floats else arg for position, arg in enumerate(args)]

        def run() -> Any:
            found = ext.gradients(call(*args), grad)
            return [found[args[position]] for position in floats]

        return run

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self.device.engine.synchronize()

    def release(self) -> None:
        """Give cached memory back, for the other libraries."""
        self.device.engine.trim()

    def sample(self, x: Any) -> Any:
        """Evenly spaced elements of a result, on the host."""
        flat = self.module.reshape(x, (-1,))
        return self._on_host(flat[:: len(flat) // _SAMPLE | 1])

    def _on_host(self, x: Any) -> Any:
        return x.numpy()


class NumPy(Library):
    """On the host, whatever the device."""

    kind, module = "numpy", np

    def __init__(self, device: ext.Device) -> None:
        super().__init__(device)
        self.name = self.kind
        self.dtypes = frozenset(each for each in self.dtypes if not each.is_narrow_float)

    def _adopt(self, x: ext.DispatchTensor) -> Any:
        return x.numpy()

    def _on_host(self, x: Any) -> Any:
        return x


class PyTorch(Library):
    """Eager, on the GPU if the device is one and PyTorch has one, and else on as many cores as the device uses."""

    kind = "torch"

    def __init__(self, device: ext.Device) -> None:
        super().__init__(device)
        self.name, self.module = self.kind, importlib.import_module("torch")
        self._on_gpu = device.properties.kind == "gpu" and not device._software and self.module.cuda.is_available()
        if device.backend == "cpu":
            self.module.set_num_threads(device.properties.compute_units)

    def _adopt(self, x: ext.DispatchTensor) -> Any:
        torch, where = self.module, "cuda" if self._on_gpu else "cpu"
        if self.device.engine.dlpack_device:
            made = torch.from_dlpack(x).to(where, copy=True)
            self.synchronize()
            return made
        data = torch.from_numpy(x.numpy().reshape(-1).view(np.uint8))
        return data.view(getattr(torch, x.dtype.name)).reshape(x.shape).to(where)

    def with_gradients(self, call: Callable[..., Any], args: list[Any], floats: Sequence[int], grad: Any) -> Any:
        leaves = [args[position].requires_grad_() for position in floats]
        return lambda: self.module.autograd.grad(call(*args), leaves, grad)

    def synchronize(self) -> None:
        if self._on_gpu:
            self.module.cuda.synchronize()

    def release(self) -> None:
        if self._on_gpu:
            self.module.cuda.empty_cache()

    def _on_host(self, x: Any) -> Any:
        x = x.detach().resolve_conj().cpu()
        return (x.double() if x.is_floating_point() else x).numpy()


def peer(name: str, device: ext.Device) -> Library:
    """The library for "torch", "numpy" or a device's name. If PyTorch is missing, NumPy replaces it."""
    if name == "torch":
        try:
            return PyTorch(device)
        except ImportError:
            return NumPy(device)
    if name == "numpy":
        return NumPy(device)
    try:
        return Library(ext.device(name))
    except (BackendUnavailable, ext.errors.InvalidArgument) as error:
        raise type(error)(f"bench: --against takes torch, numpy or a device; {error}") from None
