"""Checks one op: against a reference, its gradient against finite differences, and its shape rule."""

from __future__ import annotations

import asyncio
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ext
from ext import dtypes
from ext.dispatch import declare, table, trees
from ext.dispatch.tensor import DispatchTensor
from ext.errors import AssertionFailed, DataRace, ExtError, OutOfBounds, Unsupported
from ext.testing.inspector import Inspector

_TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


class CheckFailed(ExtError, AssertionError):
    """A result is not what it should be.

    >>> ext.testing.assert_close(ext.ones(2), [1.0, 1.1])
    Traceback (most recent call last):
    ext.testing.checks.CheckFailed: ...
    """


def _host(value: Any) -> Any:
    if isinstance(value, DispatchTensor):
        return (ext.quant.dequantize(value) if value.kind == "quantized" else value).numpy()
    return np.asarray(value)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    what: str = "the result",
) -> None:
    """Compare tensors or arrays: integers exactly, and floats to a tolerance that suits the dtype of `actual`.

    NaN equals NaN. `atol` defaults to `rtol` times the mean size of the expected values.

    >>> ext.testing.assert_close(ext.full(2, 0.1) * 3, [0.3, 0.3])
    """
    got, wanted = _host(actual), _host(expected)
    if got.shape != wanted.shape:
        raise CheckFailed(f"{what} has shape {got.shape}, and should have {wanted.shape}")
    dtype = dtypes.component(dtypes.as_dtype(got.dtype))
    if dtype.is_float:
        rtol = _TOLERANCES.get(dtype.name, 0.25) if rtol is None else rtol
        with np.errstate(all="ignore"):
            got, wanted = (each.astype(complex if each.dtype.kind == "c" else float) for each in (got, wanted))
        sizes = np.abs(wanted[np.isfinite(wanted)])
        atol = rtol * float((sizes / max(sizes.size, 1)).sum()) if atol is None else atol
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(got, wanted, rtol, atol, equal_nan=True)
    else:
        wrong = got != wanted
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise CheckFailed(
            f"{what} differs in {wrong.sum()} of {wrong.size} places; at {at} it is {got[at]}, not {wanted[at]}"
        )


def _tensors(value: Any) -> list[DispatchTensor]:
    return trees.leaves(value, DispatchTensor)


def _floats(value: Any) -> list[DispatchTensor]:
    return [tensor for tensor in _tensors(value) if tensor.kind == "float"]


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _moved(value: Any, device: ext.Device) -> Any:
    """Fresh copies, on a device, of the tensors and arrays in `value`."""
    uploaded = trees.map_leaves(lambda array: ext.asarray(array, device=device), value, np.ndarray)
    return trees.map_leaves(
        lambda tensor: ext.asarray(tensor.detach(), device=device, copy=True), uploaded, DispatchTensor
    )


def check_gradients(function: Callable[..., Any], *args: Any, directions: int = 3, seed: int = 0) -> None:
    """Compare the gradients of a function of tensors with central differences, along random directions.

    It works in float64 where the device has it. The arguments must not lie on a kink, such as 0 for `abs`.

    >>> ext.testing.check_gradients(lambda x: ext.tanh(x) * x, ext.asarray([0.5, -1.0]))
    """
    _check_gradients(function, args, directions, seed, own_dtypes=False)


def _check_gradients(function: Callable[..., Any], args: Any, directions: int, seed: int, own_dtypes: bool) -> None:
    if not _floats(args):
        raise CheckFailed("check_gradients needs a float tensor among the arguments")
    device, rng = _floats(args)[0].device, np.random.default_rng(seed)
    double = ext.float64 in device.properties.dtypes
    real, step, tolerance = (ext.float64, 1e-6, 1e-5) if double else (ext.float32, 2e-3, 2e-2)

    def precise(tensor: DispatchTensor) -> DispatchTensor:
        dtype = dtypes.complex_of(real) if tensor.dtype.is_complex else real
        return ext.astype(tensor.detach(), dtype) if tensor.kind == "float" else tensor

    def noise(like: DispatchTensor) -> Any:
        parts = rng.standard_normal((2, *like.shape))
        return parts[0] + 1j * parts[1] if like.dtype.is_complex else parts[0]

    def inner(a: Any, b: Any) -> float:
        return float(np.real(np.conj(a) * b).sum())

    def pulled_back(at: Any) -> list[DispatchTensor]:
        results, pullback = ext.vjp(lambda *given: _floats(_call(function, *given)), *at)
        weights.extend(noise(result) for result in results[len(weights) :])
        return _floats(pullback([ext.asarray(w, dtype=r.dtype, device=device) for w, r in zip(weights, results)]))

    weights: list[Any] = []
    original, args = args, trees.map_leaves(precise, args, DispatchTensor)
    shares = pulled_back(args)
    # A rule may take another path in the arguments' own dtypes, which are too coarse for finite differences.
    coarse = min((dtypes.component(x.dtype).bits for x in _floats(original)), default=64)
    if 16 <= coarse < real.bits and own_dtypes:
        for position, (rough, fine) in enumerate(zip(pulled_back(original), shares)):
            found, wanted = (each.numpy().astype(complex).ravel() for each in (rough, fine))
            if not np.linalg.norm(found - wanted) <= (0.01 if coarse == 32 else 0.2) * (np.linalg.norm(wanted) + 0.1):
                raise CheckFailed(
                    f"the gradient for float tensor {position} on {device} differs between {rough.dtype} and {real}"
                )

    def weighted(position: int, shift: Any) -> float:
        order = iter(range(len(shares)))

        def shifted(tensor: DispatchTensor) -> DispatchTensor:
            chosen = tensor.kind == "float" and next(order) == position
            return ext.asarray(tensor.numpy() + shift, dtype=tensor.dtype, device=device) if chosen else tensor

        moved = _floats(_call(function, *trees.map_leaves(shifted, args, DispatchTensor)))
        return sum(inner(weight, result.numpy()) for weight, result in zip(weights, moved))

    for position, share in enumerate(shares):
        gradient = share.numpy()
        for _ in range(directions):
            direction = noise(share)
            measured = (weighted(position, step * direction) - weighted(position, -step * direction)) / (2 * step)
            claimed, scale = inner(gradient, direction), float(np.linalg.norm(gradient.ravel()))
            if not abs(claimed - measured) <= tolerance * (scale + abs(measured) + 0.1):
                raise CheckFailed(
                    f"the gradient for float tensor {position} on {device} gives a slope of {claimed:.7g}, "
                    f"and finite differences give {measured:.7g}"
                )


class _Checked(list["ext.Device"]):
    """The devices that an op was checked on. `routes` says what served it on each."""

    def __init__(self) -> None:
        super().__init__()
        self.routes: dict[ext.Device, str] = {}


def check_op(
    op: Callable[..., Any],
    /,
    *args: Any,
    devices: Sequence[ext.Device | str] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> list[ext.Device]:
    """Check an op on every device that runs it, and return those. NumPy arrays in the arguments count as tensors.

    Its results, and the arguments that it writes, must match an oracle, for tracked arguments too. The oracle is
    `reference`, a function of NumPy arrays; or else the op's default body; or else the op on the first device, which is
    `ndarray` if that runs it.

    Its gradient must match finite differences, and `meta` must give the same shapes and dtypes. Its kernels must pass
    the interpreter's checks of bounds, races and asserts.

    It prints the route that served each device, and warns of an implementation that declined every call.

    >>> @ext.op
    ... def double(x: ext.FloatTensor) -> ext.FloatTensor:
    ...     return x + x
    >>> devices = ext.testing.check_op(double, np.ones(3, np.float32), reference=lambda x: 2 * x, devices=["ndarray"])
    double on ndarray:0 passed, by route: default; tracked: default
    """
    spec, host = declare.op_of(op), ext.device("ndarray")
    chosen = sorted(ext.devices(), key=lambda each: each is not host) if devices is None else map(ext.device, devices)
    if spec.default and not spec.elementwise and reference is None:
        given = _moved((args, kwargs), host)
        expected: Any = (_call(spec.function, *given[0], **given[1]), given)
    elif reference:
        given = trees.map_leaves(_host, _moved((args, kwargs), host), DispatchTensor)
        expected = (reference(*given[0], **given[1]), given)
    else:
        expected = None
    checked, inspector = _Checked(), Inspector(spec)
    for device in chosen:
        given = _moved((args, kwargs), device) if device.backend != "meta" and _fits((args, kwargs), device) else None
        if given is None or not table.routes(spec, device.backend, False):
            continue
        placed = {"device": device} if "device" in spec.parameters and not _tensors(given) else {}
        subject = f"{spec.name} on {device}"
        try:
            with inspector.on(device):
                result = _call(op, *given[0], **given[1] | placed)
                checked.routes[device] = inspector.route(tracked=False)
                expected = expected or (result, given)
                _compare(result, expected[0], f"{subject}: result", rtol, atol)
                _compare(given, expected[1], f"{subject}: after the call, arguments", rtol, atol)
                if spec.options.autodiff and not spec.writes and _floats(given) and _floats(result):
                    tracked = trees.map_leaves(lambda x: x.track() if x.kind == "float" else x, given, DispatchTensor)
                    again = _call(op, *tracked[0], **tracked[1])
                    route = inspector.route(tracked=True)
                    checked.routes[device] += f"; tracked: {route}"
                    _compare(again, expected[0], f"{subject}, tracked, through its {route}: result", rtol, atol)
                    _check_gradients(lambda pair: _call(op, *pair[0], **pair[1]), (given,), 3, 0, own_dtypes=True)
        except (OutOfBounds, DataRace, AssertionFailed) as error:
            raise CheckFailed(f"{subject}: {error}") from error
        if not checked and _tensors(given):
            _check_shapes(op, spec.name, given, result, required="shapes" in spec.rules)
        checked.append(device)
        print(f"{subject} passed, by route: {checked.routes[device]}")
    if not checked:
        raise CheckFailed(f"{spec.name} runs on none of the devices, so nothing was checked")
    for label in inspector.idle():
        warnings.warn(f"{spec.name}: its {label} declined every call, so it never ran and is unchecked", stacklevel=2)
    return checked


def _fits(value: Any, device: ext.Device) -> bool:
    held = [*_tensors(value), *trees.leaves(value, np.ndarray)]
    return all(dtypes.as_dtype(each.dtype) in device.properties.dtypes for each in held)


def _compare(actual: Any, expected: Any, what: str, rtol: float | None, atol: float | None) -> None:
    if isinstance(actual, DispatchTensor):
        if isinstance(expected, DispatchTensor) and actual.dtype is not expected.dtype:
            raise CheckFailed(f"{what} is {actual.dtype}, and should be {expected.dtype}")
        assert_close(actual, expected, rtol=rtol, atol=atol, what=what)
    elif _tensors(actual):
        ours, theirs = list(trees.children(actual)), list(trees.children(expected))
        if len(ours) != len(theirs):
            raise CheckFailed(f"{what} has {len(ours)} parts, and should have {len(theirs)}")
        for (step, part), (_, wanted) in zip(ours, theirs):
            _compare(part, wanted, trees.show((what, step)), rtol, atol)
    elif isinstance(actual, bool | int | str) and actual != expected:
        raise CheckFailed(f"{what} is {actual!r}, and should be {expected!r}")


def _check_shapes(op: Callable[..., Any], name: str, given: Any, result: Any, required: bool) -> None:
    args, kwargs = _moved(given, ext.device("meta"))
    try:
        predicted = _call(op, *args, **kwargs)
    except Unsupported:
        if required:
            raise
        return
    ours, theirs = ([ext.Like(t.shape, t.dtype) for t in _tensors(each)] for each in (predicted, result))
    if ours != theirs:
        raise CheckFailed(f"{name}: meta predicts {ours}, and the result is {theirs}")
