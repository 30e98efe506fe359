"""Converts lists, tuples and ranges to tensors, where NumPy's functions and operators would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ext import dtypes, late
from ext.dispatch import trees
from ext.errors import DTypeError, InvalidArgument, attributed

if TYPE_CHECKING:
    from ext.dispatch.schema import Schema
    from ext.dispatch.spec import Op
    from ext.dispatch.tensor import DispatchTensor

SEQUENCES = (list, tuple, range)


def as_tensor(
    subject: str, items: Sequence[Any], beside: Sequence[DispatchTensor], device: Any = None
) -> DispatchTensor:
    """Convert a sequence, with the device and float precision of the other tensors. `device` is the default."""
    items, device = items if isinstance(items, list | tuple) else list(items), beside[0].device if beside else device
    try:
        tensor: DispatchTensor = late.asarray(items, device=device)
    except (DTypeError, InvalidArgument) as error:
        raise attributed(error, subject) from None
    if tensor.kind == "float" and any(dtypes.component(x.dtype) is dtypes.float64 for x in beside):
        tensor = late.asarray(items, dtype=dtypes.promote(tensor.dtype, dtypes.float64), device=device)
    return tensor


def with_tensors(op: Op, args: Sequence[Any], cls: type) -> list[Any]:
    """Convert each sequence that is passed for a tensor parameter, to a tensor of class `cls`."""
    beside, device = trees.leaves(list(args), cls), dict(zip(op.parameters, args)).get("device")

    def convert(value: Any, schema: Schema) -> Any:
        if not isinstance(value, SEQUENCES) or schema.tuples:
            return value
        if schema.items:
            return [convert(item, schema.items) for item in value]
        if not schema.kinds or isinstance(value, schema.plain):
            return value
        tensor = as_tensor(op.name, value, beside, device)
        if tensor.kind == "int" and schema.kinds == {"float"}:
            return as_tensor(op.name, trees.map_leaves(float, list(value), int), beside, device)
        if not tensor.size and schema.kinds & {"int", "float"} == {"int"}:
            return late.astype(tensor, dtypes.int32)
        return tensor

    return [convert(arg, schema) for arg, schema in zip(args, op.schemas)]
