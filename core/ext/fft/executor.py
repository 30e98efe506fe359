"""The transforms bundled with a cache, and as a backend for SciPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ext import dtypes, ops
from ext.backend import lookup
from ext.backend.device import Device
from ext.dispatch.tensor import DispatchTensor
from ext.fft import convolution, short_time, transforms
from ext.fft.plans import PlanCache
from ext.fft.requests import FAMILIES, Choices, choices_of

_TRANSFORMS = {name + suffix: getattr(transforms, name + suffix) for name in FAMILIES for suffix in ("", "2", "n")}
_FUNCTIONS = {**_TRANSFORMS, "convolve": convolution.convolve, "stft": short_time.stft, "istft": short_time.istft}


class Executor:
    """The functions of `ext.fft` that take a `cache`, as methods that share one cache.

    With `portable`, they run the FFT in the kernel language even where the backend has a library.

    >>> executor = ext.fft.Executor(ext.fft.PlanCache())
    >>> executor.rfft(ext.ones(4)).tolist()
    [(4+0j), 0j, 0j]
    """

    def __init__(self, cache: PlanCache | None = None, *, portable: bool = False) -> None:
        #: The caller-owned cache.
        self.cache = choices_of(cache).cache or PlanCache()
        self._choices = Choices(self.cache, bool(portable))

    def __getattr__(self, name: str) -> Callable[..., DispatchTensor]:
        if name not in _FUNCTIONS:
            raise AttributeError(f"an Executor has no {name!r}")
        return functools.partial(_FUNCTIONS[name], cache=self._choices)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_FUNCTIONS]


class _ScipyBackend:
    __ua_domain__ = "numpy.scipy.fft"

    def __init__(self, device: Device | str | None) -> None:
        self._device = lookup.device(device)

    def __ua_function__(self, method: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        if method.__name__ not in _TRANSFORMS or given.pop("plan", None) is not None:
            return NotImplemented
        x = given.pop("x")
        array = x if isinstance(x, DispatchTensor) else np.asarray(x)
        if isinstance(array, np.ndarray):
            array = array if array.dtype.kind in "fc" else array.astype(float)
            if dtypes.BY_NAME.get(array.dtype.name) not in self._device.properties.dtypes:
                return NotImplemented
        options = {key: value for key, value in given.items() if key not in ("overwrite_x", "workers")}
        if isinstance(options.get("s"), int):  # SciPy takes one length for a sequence of them
            options["s"] = (options["s"],)
        result = _TRANSFORMS[method.__name__](ops.asarray(array, device=self._device), **options)
        return result if array is x and isinstance(x, DispatchTensor) else result.numpy()


def scipy_backend(device: Device | str | None = None) -> Any:
    """For `scipy.fft.set_backend`: NumPy arrays are copied to the device and back. It leaves the DCT to SciPy.

    >>> import scipy.fft
    >>> with scipy.fft.set_backend(ext.fft.scipy_backend("ndarray")):
    ...     spectrum = scipy.fft.rfft(np.ones(4))
    >>> spectrum.tolist()
    [(4+0j), 0j, 0j]
    """
    return _ScipyBackend(device)
