"""The transforms, under NumPy's names and with its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from ext.dispatch.tensor import DispatchTensor
from ext.docstrings import with_example
from ext.fft.plans import PlanCache
from ext.fft.requests import run


class _OverOneAxis(Protocol):
    def __call__(
        self,
        x: Any,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = "backward",
        cache: PlanCache | None = None,
        *,
        out: DispatchTensor | None = None,
    ) -> DispatchTensor: ...


class _OverAxes(Protocol):
    def __call__(
        self,
        x: Any,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = ...,
        norm: str | None = "backward",
        cache: PlanCache | None = None,
        *,
        out: DispatchTensor | None = None,
    ) -> DispatchTensor: ...


_ARGUMENTS = """

The input is cut or padded with zeros to the given lengths, and never written. `norm` names the direction that is
scaled by 1 / n, or is "ortho". With no `cache`, plans live in the device's engine."""


def _named(function: Any, name: str, doc: str, signal: str, result: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "ext.fft"
    function.__doc__ = with_example(doc + _ARGUMENTS, f"ext.fft.{name}(ext.asarray({signal})).tolist()", result)
    return function


def _family(name: str, doc: str, signal: str, result: str) -> tuple[_OverOneAxis, _OverAxes, _OverAxes]:
    """A transform over one axis, over two and over all. `signal` and `result` are its example."""

    def one(
        x: Any, n: Any = None, axis: Any = -1, norm: Any = "backward", cache: Any = None, *, out: Any = None
    ) -> DispatchTensor:
        return run(name, x, (n,), (axis,), norm, cache, out)

    def several(suffix: str, default: Any, where: str) -> Any:
        def over_axes(
            x: Any, s: Any = None, axes: Any = default, norm: Any = "backward", cache: Any = None, *, out: Any = None
        ) -> DispatchTensor:
            return run(name + suffix, x, s, axes, norm, cache, out)

        return _named(over_axes, name + suffix, f"{doc}, over {where}.", f"[{signal}]", f"[{result}]")

    first = _named(one, name, f"{doc}.", signal, result)
    return first, several("2", (-2, -1), "two axes"), several("n", None, "some axes or all")


fft, fft2, fftn = _family("fft", "The discrete Fourier transform", "[1.0, 3.0]", "[(4+0j), (-2+0j)]")
ifft, ifft2, ifftn = _family("ifft", "The inverse of `fft`", "[4.0, -2.0]", "[(1+0j), (3+0j)]")
rfft, rfft2, rfftn = _family(
    "rfft",
    "The first n // 2 + 1 values of the transform of a real signal",
    "[1.0, 2.0, 3.0, 4.0]",
    "[(10+0j), (-2+2j), (-2+0j)]",
)
irfft, irfft2, irfftn = _family(
    "irfft", "The inverse of `rfft`, by default of even length", "[10, -2 + 2j, -2]", "[1.0, 2.0, 3.0, 4.0]"
)
hfft, hfft2, hfftn = _family(
    "hfft",
    "The real transform of a Hermitian signal, given its first half",
    "[1.0, 2.0, 3.0]",
    "[8.0, -2.0, 0.0, -2.0]",
)
ihfft, ihfft2, ihfftn = _family("ihfft", "The inverse of `hfft`", "[8.0, -2.0, 0.0, -2.0]", "[(1+0j), (2+0j), (3+0j)]")
