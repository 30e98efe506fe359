"""Runs ATen ops on fake tensors of concrete sizes, and records the lowerings that compute them.

An op with no lowering runs as its decomposition, whose own ops come back here. Sizes are never symbolic,
so a decomposition may branch on them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ext import dtypes
from ext.aten.decompositions import decomposition_of
from ext.aten.lowerings import lowering_of, views
from ext.aten.lowerings.table import CallInfo, OpLowering
from ext.aten.values import Value, span_of
from ext.backend.device import Device
from ext.interop.torch_memory import FROM_TORCH

aten = torch.ops.aten

_MAX_DEPTH = 24  # of decompositions, some of which lead back to their own op
_SAME = (aten.detach.default, aten.alias.default)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
#: Ops that give no tensor, and read no elements.
QUERIES = {
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.is_same_size.default),
    *(aten._assert_scalar.default, aten._assert_tensor_metadata.default, torch.ops.prim.device.default),
    *(aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default),
}


class NotLowered(Exception):
    """We cannot compute an op as PyTorch does. The message may say why."""


class LoweredOp(NamedTuple):
    """A lowering, and its arguments with a `Value` for each tensor."""

    lowering: OpLowering
    call: CallInfo
    args: Sequence[Any]


def flat(tree: Any) -> list[Any]:
    """The items of nested lists and tuples."""
    return [leaf for item in tree for leaf in flat(item)] if isinstance(tree, list | tuple) else [tree]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors among them."""
    return [leaf for leaf in flat(tree) if isinstance(leaf, torch.Tensor)]


def _in_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[str, ...], list[Any]]:
    """The names of all an op's parameters, and their values."""
    if not isinstance(op, OpOverload):
        return (), list(args)
    declared = op._schema.arguments
    rest = [kwargs.get(each.name, each.default_value) for each in declared[len(args) :]]
    return tuple(each.name for each in declared), [*args, *rest]


class StageRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Records one stage, for tensors that PyTorch has on `place` and that we compute on `device`."""

    def __init__(self, device: Device, place: torch.device) -> None:
        super().__init__()
        self._device, self._place = device, place
        self.steps: list[LoweredOp] = []
        #: The real tensors that decompositions made.
        self.constants: dict[Value, torch.Tensor] = {}
        #: By the id of a fake tensor, which is kept alive.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._inputs: set[Value] = set()
        #: What the current node's decomposition has made, and has no views of; and what it has written in their place.
        self._writable: set[Value] = set()
        self._rewritten: dict[Value, Value] = {}
        self._depth = 0

    @contextmanager
    def faking(self) -> Iterator[None]:
        """The context for all other calls."""
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():  # noqa: SIM117
            with torch._dispatch.python.enable_python_dispatcher(), FakeTensorMode(allow_fallback_kernels=False):
                yield

    def stand_in(self, like: torch.Tensor) -> torch.Tensor:
        """A fake input. It has a value unless ours cannot hold it."""
        if like.layout is not torch.strided:
            return like
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        if like.dtype in FROM_TORCH:
            self._inputs.add(self._bind(fake, Value(tuple(fake.shape), fake.stride(), FROM_TORCH[like.dtype])))
        return fake

    def holds(self, fake: Any) -> bool:
        """Whether this is a tensor that has a value."""
        return id(fake) in self._values

    def value_of(self, fake: torch.Tensor) -> Value:
        """What a fake tensor holds now."""
        if not self.holds(fake):
            raise NotLowered(f" on {fake.dtype} in the layout {fake.layout}")
        value = self._values[id(fake)][1]
        while value in self._rewritten:
            value = self._rewritten[value]
        return value

    def node(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], paired: bool) -> Any:
        """Record a node of the graph and give its fake result, or record nothing and raise `NotLowered`."""
        start, self._writable = len(self.steps), set()
        try:
            return self._call(op, args, kwargs, paired)
        except Exception as error:  # PyTorch will run the op, and raise if the fault is the caller's
            if paired and not isinstance(error, NotLowered):
                raise  # the other op of the pair may be ours
            del self.steps[start:]
            raise NotLowered(str(error) if isinstance(error, NotLowered) else "") from error

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._call(op, args, kwargs or {}, False)

    def _bind(self, fake: torch.Tensor, value: Value) -> Value:
        self._values[id(fake)] = fake, value
        return value

    def _call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], paired: bool) -> Any:
        if op in QUERIES:
            return op(*args, **kwargs)
        if op in _LIFTS:
            if not isinstance(source := args[0], FakeTensor):
                self.constants[self.value_of(source := self.stand_in(source))] = args[0]
            op, args = aten.clone.default, [source]
        if isinstance(op, OpOverload) and op._schema.is_mutable:
            return self._write(op, args, kwargs)
        lowering, decomposition = lowering_of(op), decomposition_of(op)
        if not (lowering or decomposition or getattr(op, "is_view", False)):
            raise NotLowered
        names, given = _in_order(op, args, kwargs)
        sources, result = tensors_in(given), op(*args, **kwargs)
        if op in _SAME and self._depth:
            self._bind(result, self.value_of(args[0]))
            return result
        operands = self._plain(given)
        results = tuple(self._result(each, sources) if torch.is_tensor(each) else None for each in flat(result))
        values = [each for each in (*flat(operands), *results) if isinstance(each, Value)]
        if missing := {each.dtype for each in values} - set(self._device.properties.dtypes):
            raise NotLowered(f" on {missing.pop()}")
        if any(each.device != self._place and (each.ndim or not each.is_cpu) for each in sources):
            raise NotLowered(" across devices")
        common = FROM_TORCH[torch.result_type(*given[:2])] if lowering and lowering.compares else None
        call = CallInfo(results, self._device, names, common, paired)
        if any(results) and not any(each.size for each in results if each):
            self.steps.append(LoweredOp(views.NOTHING, call, ()))
        elif lowering and lowering.takes(call, operands, values):
            self.steps.append(LoweredOp(lowering, call, operands))
        elif any(each and each.base for each in results) and getattr(op, "is_view", False):
            self._view(call, op is aten.as_strided.default and given[3] is not None)
        else:
            self._decompose(decomposition, args, kwargs, call)
        for fake, value in zip(flat(result), results):
            if value:
                self._bind(fake, value)
                self._writable.discard(value.base) if value.base else self._writable.add(value)
        return result

    def _plain(self, arg: Any) -> Any:
        """An argument with nothing of PyTorch's in it."""
        if isinstance(arg, list | tuple):
            return [self._plain(each) for each in arg]
        if isinstance(arg, torch.Tensor):
            return self.value_of(arg)
        if isinstance(arg, torch.dtype):
            return FROM_TORCH[arg]
        if isinstance(arg, torch.device | torch.layout | torch.memory_format):
            return None  # the fake result shows their effect
        if arg is None or isinstance(arg, int | float | complex | str):
            return arg
        raise NotLowered(f" with a {type(arg).__name__}")

    def _result(self, fake: torch.Tensor, sources: Sequence[torch.Tensor]) -> Value:
        if fake.layout is not torch.strided or fake.device != self._place or fake.is_conj() or fake.is_neg():
            raise NotLowered
        shape, dtype, memory = tuple(fake.shape), FROM_TORCH[fake.dtype], fake.untyped_storage()._cdata
        source = next((each for each in sources if each.untyped_storage()._cdata == memory), None)
        if source is None:
            return Value(shape, fake.stride(), dtype)
        viewed = self.value_of(source)
        if viewed.dtype is not dtype:
            raise NotLowered
        offset = viewed.offset + fake.storage_offset() - source.storage_offset()
        return Value(shape, fake.stride(), dtype, viewed.root, offset)

    def _view(self, call: CallInfo, absolute: bool) -> None:
        """Any view, by its strides. Where an input starts in its storage is not known, nor what lies around it."""
        for value in filter(None, call.results):
            base = value.root
            inside = 0 <= value.offset <= base.size - span_of(value.shape, value.strides)
            if not (value.base and inside and base.is_dense) or (absolute and base in self._inputs):
                raise NotLowered
            self.steps.append(LoweredOp(views.STRIDED, call._replace(results=(value,)), [base]))

    def _decompose(self, decomposition: Any, args: Sequence[Any], kwargs: dict[str, Any], call: CallInfo) -> None:
        if decomposition is None or self._depth > _MAX_DEPTH:
            raise NotLowered(" with these arguments")
        self._depth += 1
        try:
            with self:
                found = flat(decomposition(*args, **kwargs))
        finally:
            self._depth -= 1
        for value, fake in zip(call.results, found, strict=True):
            if value is not None:
                self._become(value, fake, call)

    def _become(self, value: Value, fake: torch.Tensor, call: CallInfo) -> None:
        call = call._replace(results=(value,))
        if not value.size:
            self.steps.append(LoweredOp(views.NOTHING, call, ()))
        elif (source := self.value_of(fake)).shape == value.shape and (
            dtypes.widened(source.dtype) is dtypes.widened(value.dtype)
        ):
            self.steps.append(LoweredOp(views.SAME, call, [source]))
        else:
            raise NotLowered

    def _write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A decomposition may write to a whole tensor of its own, which then stands for a new value."""
        name, target = op.overloadpacket.__name__, args[0]
        name = "copy_" if op is torch.ops.prims.copy_to.default else name
        if self._depth and op is aten._native_batch_norm_legit.default:  # it writes only in training, by `copy_`
            with self:
                return decomposition_table[op](*args, **kwargs)
        if not name.endswith("_") or torch.Tag.inplace_view in op.tags:
            raise NotLowered
        if (old := self.value_of(target)) not in self._writable:
            raise NotLowered
        functional = getattr(aten, name[:-1])
        found = self._call(getattr(functional, op._overloadname, None) or functional.default, args, kwargs, False)
        new = Value(old.shape, old.strides, old.dtype)
        self.steps.append(LoweredOp(views.SAME, CallInfo((new,), self._device), [self.value_of(found)]))
        self._rewritten[old] = new
        self._writable.add(new)
        return target
