"""A run of ATen ops at concrete sizes, as one jitted function from PyTorch's tensors to PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ext import dtypes, ops, random
from ext.aten.memory import Copied, Shared, conformed
from ext.aten.recording import LoweredOp, StageRecorder, flat
from ext.aten.values import Value, laid_out
from ext.dispatch import watching
from ext.dispatch.tensor import DispatchTensor
from ext.errors import ShapeError
from ext.graph.function import jit
from ext.graph.traces import Trace


def _needed(
    steps: Sequence[LoweredOp], results: Collection[Value]
) -> tuple[list[tuple[LoweredOp, list[Value]]], set[Value]]:
    """The steps that lead to the results, each with the values that it reads last; and all the values read."""
    live, kept = set(results), []
    for step in reversed(steps):
        if any(wanted := tuple(each in live for each in step.call.results)):
            last = [each for each in dict.fromkeys(flat(step.args)) if isinstance(each, Value) and each not in live]
            kept.append((step._replace(call=step.call._replace(wanted=wanted)), last))
            live.update(last)
    return kept[::-1], live


def _filled(arg: Any, known: dict[Value, DispatchTensor]) -> Any:
    if isinstance(arg, list):
        return [_filled(each, known) for each in arg]
    return known[arg] if isinstance(arg, Value) else arg


def _function(
    steps: Sequence[tuple[LoweredOp, list[Value]]], inputs: Sequence[Value], results: dict[Value, bool]
) -> Callable[..., list[DispatchTensor]]:
    """Each result has memory of its own, and PyTorch's order of axes if it maps to True. A last argument is a seed."""
    draws = sum(step.lowering.draws for step, _ in steps)

    def aten_graph(*args: DispatchTensor) -> list[DispatchTensor]:
        known = dict(zip(inputs, args))
        keys = iter(random.split(ops.astype(args[-1], dtypes.uint32), draws) if draws else ())
        for (lowering, call, operands), last in steps:
            call = call._replace(key=next(keys)) if lowering.draws else call
            found = lowering.function(call, *(_filled(each, known) for each in operands))
            for value, wanted, x in zip(call.results, call.wanted, flat(found)):
                if value and wanted:
                    if x.shape != value.shape:
                        name = lowering.function.__name__
                        raise ShapeError(f"torch.compile: {name} gave shape {x.shape}, and PyTorch {value.shape}")
                    known[value] = ops.astype(x, value.dtype, copy=False)
            for value in last:
                del known[value]
        taken, made = {x._storage for x in args}, []
        for value, exact in results.items():
            x = known[value]
            shared = x._storage in taken or x._layout.offset != 0
            made.append(laid_out(x, value.strides if exact else x.strides, shared))
            taken.add(made[-1]._storage)
        return made

    return aten_graph


class Stage:
    """An output that is a view is made by PyTorch from its base, so outputs share memory as they do in eager mode."""

    def __init__(
        self,
        recorder: StageRecorder,
        memory: Shared | Copied,
        inputs: Sequence[Value],
        weights: Collection[Value],
        outputs: Sequence[Value],
        private: Collection[Value],
        starts_eager: bool,
    ) -> None:
        """Only our backward pass reads the `private` outputs. If it `starts_eager`, its first call is not jitted."""
        self._memory, self._outputs, self._starts_eager = memory, outputs, starts_eager
        self._constants = list(recorder.constants.values())
        self._position = {value: n for n, value in enumerate((*inputs, *recorder.constants))}
        self._made = {each.root: False for each in outputs if each.root not in self._position}
        self._public = {each.root for each in outputs if each not in private}
        for each in outputs:
            if each.root in self._made:
                whole = (each.shape, each.strides, each.offset) == (each.root.shape, each.root.strides, 0)
                self._made[each.root] |= each.root in self._public or not whole or not each.is_dense
        steps, read = _needed(recorder.steps, self._made)
        given = [value for value in self._position if value in read]
        self._read = [(self._position[value], value in weights or value in recorder.constants) for value in given]
        self._draws = any(step.lowering.draws for step, _ in steps)
        self._plain = _function(steps, given, self._made)
        self._jitted = jit(self._plain)
        self._entered: dict[int, Any] = {}
        self._latest: tuple[list[Any], Trace | None] = [], None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [*inputs, *self._constants]
        if not self._made:
            return self._viewed({}, tensors)
        with self._memory.visit():  # whose end may wait for the device
            return self._viewed(self._compute(tensors), tensors)

    def _viewed(self, roots: dict[Value, torch.Tensor], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found, memory = [], self._memory
        for value in self._outputs:
            if (root := value.root) not in roots:
                tensor = memory.readable(tensors[self._position[root]])
                roots[root] = conformed(tensor, root.strides)
            tensor = roots[root]
            if value.base and self._made.get(root, True):
                tensor = tensor.as_strided(value.shape, value.strides, tensor.storage_offset() + value.offset)
            found.append(tensor.detach() if value.base else tensor)
        return found

    def _compute(self, tensors: Sequence[torch.Tensor]) -> dict[Value, torch.Tensor]:
        memory, place = self._memory, self._memory.place
        given = [(tensors[position], weight) for position, weight in self._read]
        if self._draws:  # from PyTorch's generator, so that `torch.manual_seed` decides the numbers
            given.append((torch.randint(1 << 31, (2,), dtype=torch.int32, device=place), False))
        eager = self._starts_eager or (place.type == "cuda" and torch.cuda.is_current_stream_capturing())
        self._starts_eager = False
        held = memory.enter(given, self._entered)
        args = [x for x, _ in held]
        results = self._plain(*args) if eager else self._replayed(args) if memory.shares else self._jitted(*args)
        return {
            value: memory.leave(x, value if exact else None, value in self._public or not value.is_dense)
            for (value, exact), x in zip(self._made.items(), results)
        }

    def _replayed(self, args: list[DispatchTensor]) -> Any:
        """Each argument has a storage of its own and the function reads no state, so layouts decide the trace."""
        layouts, (earlier, trace) = [x._layout for x in args], self._latest
        if trace and layouts == earlier and not watching.watchers:
            return trace.replay([x._storage for x in args], {})
        results = self._jitted(*args)
        self._latest = layouts, self._jitted._trace_for(args)
        return results
