"""An op as a PyTorch function. An eager call goes straight to it; a traced one goes through a `torch.library` operator.

`torch.compile` traces `Function.__call__` and what that calls when compiling, so those keep to simple Python.
"""

from __future__ import annotations

import collections
import functools
import pkgutil
import re
import types
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ext.backend.device import Device
from ext.dispatch import trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Like
from ext.dtypes import DType
from ext.errors import NoGradient, Unsupported
from ext.interop import torch_derivatives as derivatives
from ext.interop.torch_forms import Form, assembled, flatten, plan_of
from ext.interop.torch_programs import PLAIN, SALT, Operator, TransformedCall, is_concrete

_NUMBERS = "SymInt[] ints, float[] floats, str form"
_DEVICES = ("CPU", "CUDA", "MPS", "XPU", "XLA", "PrivateUse1", "Meta")
_SIMPLE = frozenset({int, float, bool, str, type(None), DType, PackedTensor})
_library = torch.library.Library("ext", "FRAGMENT")
_names: collections.Counter[str] = collections.Counter()


def _write(program: TransformedCall, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> Any:
    with program.operator.visit([*read, *written]) as visit:
        targets = [visit.enter(tensor) for tensor in written]
        result = program.result([visit.enter(tensor) for tensor in read], targets)
        result = trees.map_leaves(visit.leave, result, DispatchTensor)
        for tensor, target in zip(written, targets):
            visit.write_back(tensor, target)
    return result


def _refuse_derivative(name: str, tensors: Sequence[torch.Tensor]) -> None:
    if derivatives.is_followed(tensors):
        raise NoGradient(
            f"{name} writes in place, which has no derivative; detach its arguments, or use torch.no_grad()"
        )


def _register_writing(operator: Operator, name: str) -> Any:
    def write(read: Any, written: Any, ints: Any, floats: Any, form: str) -> None:
        _write(TransformedCall.parsed(operator, ints, floats, form), read, written)

    def guarded(keys: Any, read: Any, written: Any, *rest: Any) -> Any:
        _refuse_derivative(operator.op.name, [*read, *written])
        return kernel.call_boxed(keys, read, written, *rest)

    schema = f"(Tensor[] read, Tensor(a!)[] written, {_NUMBERS}) -> ()"
    made = torch.library.custom_op(name, write, mutates_args=["written"], schema=schema)
    kernel = torch.library.get_kernel(name, "AutogradCPU")
    for device in _DEVICES:
        _library.impl(name, guarded, f"Autograd{device}", with_keyset=True)
    return made


def _register(operator: Operator, name: str) -> Any:
    """An operator that runs any program. The kernels of `custom_op` support neither tangents nor `torch.func`."""

    def compute(read: Any, *rest: Any) -> list[torch.Tensor]:
        return TransformedCall.parsed(operator, *rest).compute(read)

    def applied(read: Any, *rest: Any) -> list[torch.Tensor]:
        return derivatives.apply(TransformedCall.parsed(operator, *rest), read)

    def autograd(keys: Any, read: Any, *rest: Any) -> Any:
        return applied(read, *rest) if derivatives.is_followed(read) else kernel.call_boxed(keys, read, *rest)

    made = torch.library.custom_op(name, compute, mutates_args=(), schema=f"(Tensor[] read, {_NUMBERS}) -> Tensor[]")
    made.register_fake(lambda read, *rest: TransformedCall.parsed(operator, *rest).fake(read))
    kernel = torch.library.get_kernel(name, "AutogradCPU")
    for device in _DEVICES:
        _library.impl(name, autograd, f"Autograd{device}", with_keyset=True)
    _library.impl(name, applied, "FuncTorchDynamicLayerFrontMode")
    return made


def _name_of(operator: Operator) -> str:
    """The operator's name. It is the same in every process, so that an exported program finds it.

    An id that is declared again gets a numeric suffix.
    """
    identity = f"{operator.op.id} {operator.copy} {operator.device}"
    name = f"ext::{re.sub('[^0-9A-Za-z]', '_', operator.op.name)}_{zlib.crc32(identity.encode()):08x}"
    _names[name] += 1
    return name if _names[name] == 1 else f"{name}_{_names[name]}"


def _is_intercepted() -> bool:
    """Whether a tracer, or a rule that a user gave the operator, must see the call."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state() or torch._C._is_any_autocast_enabled()
    )


class Function:
    """See `ext.interop.to_torch`."""

    def __init__(self, operator: Operator) -> None:
        op, name = operator.op, _name_of(operator)
        self.__name__, self.__qualname__, self.__doc__ = operator.caller.__name__, op.name, operator.caller.__doc__
        self._operator, self._writes, self._plan = operator, op.writes, plan_of(op.result)
        written = (any(each.written for each in schema.reachable()) for schema in op.schemas)
        self._in_order = tuple("written" if each else "read" for each in written)
        self._tags = dict(zip(op.parameters, self._in_order))
        if op.writes:
            self.op = _register_writing(operator, name)
        else:
            self.op, operator.derived = _register(operator, name), _register(operator, f"{name}_derived")
        operator.plain = self.op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._traced(args, kwargs)
        return self._eager(args, kwargs)

    def operands(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The arguments of `op` for a call."""
        form, lists = self._flattened(args, kwargs)
        if not self._is_traceable(lists):
            raise Unsupported(
                f"{self.__qualname__} can only be traced with tensors, numbers, strings, dtypes and structs of them, "
                "and a result of one fixed form. If it writes, it must return None and take no quantized tensor"
            )
        tensors = (lists["read"], lists["written"]) if self._writes else (lists["read"],)
        return (*tensors, lists["int"], lists["float"], f"{(SALT, form)}")

    def _flattened(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form, dict[str, list[Any]]]:
        lists: dict[str, list[Any]] = {"read": [], "written": [], "int": [], "float": [], "quantized": [], "other": []}
        tags = self._in_order
        given = [flatten(arg, tags[min(n, len(tags) - 1)], lists) for n, arg in enumerate(args)]
        named = [(key, flatten(arg, self._tags.get(key, tags[-1]), lists)) for key, arg in kwargs.items()]
        return ("tuple", ("tuple", *given), ("dict", *named)), lists

    def _is_traceable(self, lists: dict[str, list[Any]]) -> bool:
        if self._writes and (self._plan != "none" or lists["quantized"]):
            return False
        return self._plan is not None and not lists["other"]

    def _traced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return assembled(self._plan, [*(self.op(*self.operands(*args, **kwargs)) or ())])

    def _eager(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operator, intercepted = self._operator, _is_intercepted()
        transformed = torch._C._are_functorch_transforms_active()
        if not (kwargs or self._writes or intercepted or transformed or forward_ad._current_level >= 0):
            tensors, recording = [arg for arg in args if arg.__class__ not in _SIMPLE], torch.is_grad_enabled()
            if all(t.__class__ in PLAIN and not (recording and t.requires_grad) and not t.is_meta for t in tensors):
                with operator.visit(tensors) as visit:  # the rest of this method, for arguments that need no flattening
                    result = operator.caller(*[visit.enter(arg) if arg.__class__ in PLAIN else arg for arg in args])
                    return trees.map_leaves(visit.leave, result, DispatchTensor)
        form, lists = self._flattened(args, kwargs)
        read, written = lists["read"], lists["written"]
        hidden = not is_concrete([*read, *written]) or torch._C._get_tracing_state() or (self._writes and transformed)
        if hidden or (intercepted and self._is_traceable(lists)):
            return self._traced(args, kwargs)
        program = TransformedCall(
            operator, form, lists["int"], lists["float"], lists["other"], outcome=(outcome := list[Any]())
        )
        if self._writes:
            _refuse_derivative(self.__qualname__, [*read, *written])
            result = _write(program, read, written)
            torch.autograd.graph.increment_version([tensor for tensor in written if not tensor.is_inference()])
            return result
        results = iter(derivatives.apply(program, read))
        return trees.map_leaves(lambda _: next(results), outcome[0], Like)

    def __reduce__(self) -> tuple[Any, ...]:
        operator = self._operator
        built_in = operator.op.id.startswith("ext.")  # some have no name in the module that defines them
        return restore, (operator.op.id if built_in else operator.caller, operator.copy, operator.device)

    def __repr__(self) -> str:
        return f"ext.interop.to_torch({self.__qualname__})"


def restore(op: Callable[..., Any] | str, copy: bool, device: Device | str | None) -> Function:
    """What a pickle calls, so it must keep its name and module."""
    return wrap(pkgutil.resolve_name(op) if isinstance(op, str) else op, copy, device)


@functools.cache
def wrap(caller: Callable[..., Any], copy: bool, device: Device | str | None) -> Function:
    """`torch.compile` caches a limited number of graphs for each code object, so each op gets its own."""
    operator = Operator(caller, copy, device)
    call = types.FunctionType(Function.__call__.__code__.replace(co_name=caller.__name__), globals())
    made: Function = type("Function", (Function,), {"__call__": call})(operator)
    return made
