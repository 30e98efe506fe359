"""Ops that copy: between dtypes, and from the host or another device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ext import dtypes, late
from ext.autodiff.graph import Move, attach
from ext.autodiff.rules import backward
from ext.autodiff.views import node_of
from ext.backend import lookup
from ext.backend.device import Device
from ext.dispatch import memory, trees
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, ExtError, InvalidArgument
from ext.lang.frontend.functions import Builtin
from ext.lang.parameters import ANY_INPUT
from ext.lang.pointwise import Pointwise
from ext.ops import checks
from ext.ops.creation import empty
from ext.ops.primitives import assign

_identity = Pointwise("assign", Builtin(lambda value: value), [ANY_INPUT])


@implements(assign, KERNELS)
def _assign(target: DispatchTensor, source: Any) -> None:
    _identity.into(target, source)


@extension(autodiff=True, name="ext", cheap=True)
class _Conversion:
    @staticmethod
    def convert(x: DenseTensor, dtype: DType) -> DenseTensor:
        """A contiguous copy in `dtype`."""
        if x.dtype.is_complex and not (dtype.is_complex or dtype is dtypes.bool):
            raise DTypeError(f"astype: converting {x.dtype} to {dtype} would drop a part; use ext.real or ext.abs")
        out = empty(x.shape, dtype=dtype, device=x.device)
        assign(out, x)
        return out


@backward(_Conversion.convert)
def _convert_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x": grad}


def copy(x: DispatchTensor) -> DispatchTensor:
    """A contiguous copy."""
    return _Conversion.convert(x, x.dtype)


def astype(x: DenseTensor, dtype: DType, /, *, copy: bool = True, device: Device | str | None = None) -> DispatchTensor:
    """`x` in another dtype. Float to integer truncates and saturates, and NaN gives 0.

    With `copy=False`, a tensor that already has the dtype is returned as it is.

    >>> ext.astype(ext.asarray([-1.7, 2.9, 300.0]), ext.int8).tolist()
    [-1, 2, 127]
    """
    if x.__class__ is not DispatchTensor or dtype.__class__ is not DType:
        x, dtype = checks.tensor("astype", x), checks.dtype_of("astype", dtype)
    if device is not None and x.kind != "quantized":
        return asarray(x, dtype=dtype, device=device, copy=copy or None)
    same = not copy and x.__class__ is DispatchTensor and x.dtype is dtype
    return x if same else _Conversion.convert(x, dtype)


def asarray(
    obj: Any, /, dtype: DType | None = None, *, device: Device | str | None = None, copy: bool | None = None
) -> DispatchTensor:
    """A tensor from a NumPy array, nested lists, a number, another library's array or another tensor.

    Anything but a tensor is copied, unless `copy=False`. Arrays keep their dtype. Python floats become float32, and
    Python ints int64. Another library's array stays on its own device, unless `device` is given. Lists that hold
    tensors are stacked: by default on the first one's device, and in the dtype that their items promote to.

    >>> x = ext.asarray([[1.0, 2.0]])
    >>> x.shape, x.dtype
    ((1, 2), ext.float32)
    >>> ext.asarray(np.arange(3), dtype=ext.float16).tolist()
    [0.0, 1.0, 2.0]
    """
    dtype = None if dtype is None else checks.dtype_of("asarray", dtype)
    if isinstance(obj, DispatchTensor):
        return _from_tensor(obj, dtype or obj.dtype, obj.device if device is None else lookup.device(device), copy)
    foreign = hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__")
    if foreign and (copy is False or not isinstance(obj, np.ndarray)):
        shared = late.from_foreign(obj, device, False if copy is False else None)
        return _from_tensor(shared, dtype or shared.dtype, shared.device, copy is not False)
    if copy is False:
        raise InvalidArgument(f"asarray: a {type(obj).__name__} has no memory to share, so copy=False is impossible")
    if isinstance(obj, list | tuple) and (leaves := _leaves_with_tensors(obj)):
        if any(isinstance(leaf, DispatchTensor) for leaf in leaves):
            return _stacked(obj, leaves, dtype, device)
        obj = trees.map_leaves(late.resolved, obj, tuple(set(map(type, leaves))))
    target = lookup.device(device)
    return memory.upload(_host_array(obj, dtype, target), target)


def _leaves_with_tensors(obj: Sequence[Any]) -> list[Any]:
    """The innermost items of nested lists, if any is an `ext` or PyTorch tensor.

    It tests types and not items, since most lists hold many numbers.
    """
    levels, level, found = [], obj, False
    for _ in range(64):  # a list may hold itself
        levels.append(level)
        types = set(map(type, level))
        found = found or any(issubclass(each, DispatchTensor) or hasattr(each, "resolve_neg") for each in types)
        if not any(issubclass(each, list | tuple) for each in types):
            return [item for each in levels for item in each if not isinstance(item, list | tuple)] if found else []
        rows = level if types <= {list, tuple} else [item for item in level if isinstance(item, list | tuple)]
        level = list(itertools.chain.from_iterable(rows))
    raise InvalidArgument(f"asarray: this {type(obj).__name__} is nested more than 64 deep")


def _stacked(obj: Sequence[Any], leaves: list[Any], dtype: DType | None, device: Device | str | None) -> DispatchTensor:
    device = device or next(leaf.device for leaf in leaves if isinstance(leaf, DispatchTensor))
    dtype = dtype or checks.result_type(
        *(leaf if isinstance(leaf, DispatchTensor | int | float | complex) else asarray(leaf).dtype for leaf in leaves)
    )
    return late.stack([asarray(item, dtype=dtype, device=device) for item in obj])


def _from_tensor(x: DispatchTensor, dtype: DType, device: Device, copy: bool | None) -> DispatchTensor:
    device = x.device if device.root is x.device.root else device.root
    if device is x.device and dtype is x.dtype and not copy:
        return x
    if copy is False:
        raise InvalidArgument(f"asarray: {x.dtype} on {x.device} cannot become {dtype} on {device} with copy=False")
    if isinstance(x, PackedTensor):
        if not dtype.is_float:
            raise DTypeError(f"asarray: a quantized tensor cannot be used as {dtype}; call ext.quant.dequantize first")
        parts = {name: _from_tensor(part, part.dtype, device, copy) for name, part in x.parts.items()}
        return PackedTensor(x.scheme, parts, x.shape, dtype)
    if device is x.device:
        return astype(x, dtype)
    if dtype is not x.dtype:  # wherever both dtypes exist
        here = dtype in x.device.properties.dtypes
        if here or x.tracked or x.device.level or x.dtype in device.properties.dtypes:
            return moved(astype(x, dtype), device) if here else astype(moved(x, device), dtype)
    made = empty(x.shape, dtype=dtype, device=device) if device.backend == "meta" else None
    made = x.device.level.moved(x, device) if x.device.level else made
    made = memory.upload(_host_array(x.numpy(), dtype, device), device) if made is None else made
    return attach(made, Move(node_of(x), x.device)) if x.tracked else made


def moved(x: DispatchTensor, device: Device | str) -> DispatchTensor:
    """See `DispatchTensor.to`."""
    return _from_tensor(x, x.dtype, lookup.device(device), None)


def _host_array(obj: Any, dtype: DType | None, device: Device) -> Any:
    python = isinstance(obj, list | tuple | range) or type(obj) in (bool, int, float, complex)
    try:
        array = np.asarray(obj)
        if python and dtype is not None and dtype.is_integer and _all_ints(obj):
            array = np.asarray(obj, dtype.dtype)  # NumPy checks the range
    except ExtError:
        raise
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InvalidArgument(f"asarray: cannot read this {type(obj).__name__}: {error}") from error
    if type(obj).__module__.startswith("numpy.ma"):
        raise InvalidArgument("asarray: a masked array would lose its mask; fill it first")
    found = checks.dtype_of("asarray", array.dtype)
    if dtype is None and python and not _holds_arrays(obj):
        narrower = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}
        if found is dtypes.int64 and checks.default_integer(device) is not found:
            return _host_array(obj, dtypes.int32, device)
        dtype = narrower.get(found)
    if dtype is None or dtype is found:
        return array
    if found.is_complex and not (dtype.is_complex or dtype is dtypes.bool):
        raise DTypeError(f"asarray: converting {found} to {dtype} would drop a part; take .real or abs() first")
    from ext.compiler.evaluate import convert

    return convert(array, dtype)


def _all_ints(obj: Any) -> bool:
    return all(isinstance(item, int) for item in np.asarray(obj, object).flat)


def _holds_arrays(obj: Any) -> bool:
    while isinstance(obj, list | tuple) and obj:
        obj = obj[0]
    return isinstance(obj, np.ndarray | np.generic)
