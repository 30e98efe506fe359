"""An op as a PyTorch function. An eager call goes straight to it; a traced one goes through a `torch.library` operator.

`torch.compile` traces `_flatten` and the function that `wrap` returns, so those keep to simple Python.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ext import ops
from ext.backend.opened import Device
from ext.dispatch import trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.schema import Schema
from ext.dispatch.tensor import DispatchTensor, Like
from ext.dtypes import DType
from ext.errors import KindMismatch, NoGradient, Unsupported
from ext.interop import torch_derivatives as derivatives
from ext.interop.flat import Callee, Form
from ext.interop.torch_memory import TO_TORCH, Visit, dtype_of
from ext.interop.torch_shapes import result_shapes

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = "SymInt[] ints, float[] floats, str form"
_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _flatten(value: Any, tag: str, lists: dict[str, list[Any]]) -> Form:
    """The form of a value, whose tensors go to the list of `tag`."""
    if isinstance(value, torch.Tensor):
        lists[tag].append(value)
        return (tag,)
    if value is None or isinstance(value, (bool, str)):
        return ("value", value)
    if isinstance(value, (int, torch.SymInt)):
        lists["int"].append(value)
        return ("int",)
    if isinstance(value, (float, torch.SymFloat)):
        lists["float"].append(value)
        return ("float",)
    if isinstance(value, (list, tuple)):
        return ("list" if isinstance(value, list) else "tuple", *[_flatten(item, tag, lists) for item in value])
    if isinstance(value, dict):
        return ("dict", *[(name, _flatten(item, tag, lists)) for name, item in value.items()])
    if isinstance(value, (DType, torch.dtype)):
        return ("dtype", value.name if isinstance(value, DType) else str(value)[6:])
    if isinstance(value, PackedTensor):
        lists["quantized"].append(value)
        return ("quantized", value.handle)
    cls = type(value)
    if hasattr(cls, "__ext_fields__"):
        fields = [(name, _flatten(getattr(value, name), tag, lists)) for name in cls.__ext_fields__]
        return (cls.__module__ + "." + cls.__qualname__, *fields)
    lists["other"].append(value)
    return ("other",)


def _assembled(plan: Any, tensors: list[torch.Tensor]) -> Any:
    """A traced call's result, from the front of a list."""
    if plan == "tensor" or (plan == "any" and len(tensors) == 1):
        return tensors.pop(0)
    if isinstance(plan, str):
        return tuple(tensors) if plan != "none" else None
    cls, names, plans = plan
    items = [_assembled(each, tensors) for each in plans]
    return tuple(items) if cls is tuple else cls(**dict(zip(names, items)))


def _plan(schema: Schema, outermost: bool = True) -> Any:
    """How `_assembled` makes a result; None if its declaration leaves that open."""
    options = [bool(each) for each in (schema.kinds, schema.items, schema.values, *schema.tuples, *schema.structs)]
    if schema.plain or schema.kinds == {"quantized"}:
        return "none" if outermost and not any(options) and schema.plain == (type(None),) else None
    if schema.items and outermost and _plan(schema.items, False) == "tensor":
        return "any" if schema.kinds else "tuple"
    if sum(options) != 1 or schema.items or schema.values:
        return None
    if schema.kinds:
        return "tensor"
    cls = schema.structs[0] if schema.structs else tuple
    inner = schema._fields_of(cls) if schema.structs else dict(enumerate(next(iter(schema.tuples.values()))))
    plans = [_plan(each, False) for each in inner.values()]
    return None if None in plans else (cls, tuple(inner), plans)


class _Operator(Callee):
    """The op on PyTorch's tensors. Its lists are those of `_flatten`."""

    def __init__(self, caller: Callable[..., Any], copy: bool, device: Device | str | None) -> None:
        super().__init__(caller)
        self._copy, self._device = copy, device

    def _visit(self, tensors: Sequence[torch.Tensor]) -> Visit:
        if not tensors:
            raise KindMismatch(f"{self.op.name}: no argument is a PyTorch tensor, so nothing says where it runs")
        return Visit(self.op.name, tensors[0].device, self._copy, self._device)

    def _call(self, form: Form, read: Sequence[Any], written: Sequence[Any], rest: dict[str, Any], **more: Any) -> Any:
        sources = {"read": read, "written": written, **rest}
        return self.build(form, {tag: iter(items) for tag, items in sources.items()}, **more)

    def forward(self, form: Form, read: Sequence[Any], written: Sequence[Any], rest: dict[str, Any]) -> Any:
        with self._visit([*read, *written]) as visit:
            targets = [visit.enter(tensor) for tensor in written]
            args, kwargs = self._call(form, [visit.enter(tensor) for tensor in read], targets, rest)
            result = trees.map_leaves(visit.leave, self.caller(*args, **kwargs), DispatchTensor)
            for tensor, target in zip(written, targets):
                visit.write_back(tensor, target)
        return result

    def direct(self, args: Sequence[Any], first: torch.Tensor) -> Any:
        """`forward`, written out for arguments that need no flattening."""
        with Visit(self.op.name, first.device, self._copy, self._device) as visit:
            result = self.caller(*[visit.enter(arg) if arg.__class__ in _PLAIN else arg for arg in args])
            return trees.map_leaves(visit.leave, result, DispatchTensor)

    def backward(
        self, form: Form, read: Sequence[Any], rest: dict[str, Any], results: Any, grads: Any, needs: Sequence[bool]
    ) -> list[torch.Tensor]:
        with self._visit(read) as visit:
            inputs = [visit.enter(tensor) for tensor in read]
            given = [visit.enter(grad) if grad.is_floating_point() or grad.is_complex() else None for grad in grads]
            wanted = list(itertools.compress(inputs, needs))
            shares = self.pull_back(self._call(form, inputs, (), rest), wanted, list(map(visit.enter, results)), given)
            return [visit.leave(share) for share in shares]

    def fake(self, form: Form, read: Any, written: Any, ints: Any, floats: Any) -> list[torch.Tensor]:
        tensors = [*read, *written]

        def on_meta(sizes: list[list[int]]) -> list[Like]:
            blank = [ops.empty(shape, dtype=dtype_of(each), device="meta") for shape, each in zip(sizes, tensors)]
            rest = {"int": sizes[-1], "float": floats}
            args, kwargs = self._call(form, blank[: len(read)], blank[len(read) :], rest, held=lambda q: q.to("meta"))
            return [Like(each.shape, each.dtype) for each in trees.leaves(self.caller(*args, **kwargs), DispatchTensor)]

        found = result_shapes([*(list(tensor.shape) for tensor in tensors), list(ints)], on_meta)
        return [tensors[0].new_empty(shape, dtype=TO_TORCH[dtype]) for shape, dtype in found]


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """An eager call for autograd. `call` holds the operator, the form and the numbers, and gets the whole result."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], *read: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.operator, ctx.form, ctx.rest = call
        call.append(ctx.operator.forward(ctx.form, read, (), ctx.rest))
        results = tuple(trees.leaves(call[-1], torch.Tensor))
        ctx.save_for_backward(*read, *results * ctx.operator.keeps_result)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs, saved, name = ctx.needs_input_grad[1:], ctx.saved_tensors, ctx.operator.op.name
        derivatives.refuse_tangents(name, grads)
        read, results = saved[: len(needs)], saved[len(needs) :]
        compute = functools.partial(ctx.operator.backward, ctx.form, read, ctx.rest, results, grads, needs)
        recording = torch.is_grad_enabled()  # by create_graph=True
        shares = iter(derivatives.FirstDerivative.apply(name, compute, *read, *grads) if recording else compute())
        return None, *(next(shares) if need else None for need in needs)


def _register(operator: _Operator) -> Any:
    """The `torch.library` operator. Its name is new each time, so that no cache outlives the op's code."""
    name = f"ext::{re.sub('[^0-9A-Za-z]', '_', operator.op.name)}_{secrets.token_hex(4)}"

    def numbers(ints: Any, floats: Any) -> dict[str, Any]:
        return {"int": ints, "float": floats}

    if operator.op.writes:

        def write(read: Any, written: Any, ints: Any, floats: Any, form: str) -> None:
            operator.forward(_parsed(form), read, written, numbers(ints, floats))

        schema = f"(Tensor[] read, Tensor(a!)[] written, {_NUMBERS}) -> ()"
        writing = torch.library.custom_op(name, write, mutates_args=["written"], schema=schema)
        derivatives.guard(operator.op.name, name)
        return writing

    def forward(read: Any, ints: Any, floats: Any, form: str) -> list[torch.Tensor]:
        return trees.leaves(operator.forward(_parsed(form), read, (), numbers(ints, floats)), torch.Tensor)

    def backward(read: Any, results: Any, grads: Any, needs: Any, ints: Any, floats: Any, form: str) -> Any:
        return operator.backward(_parsed(form), read, numbers(ints, floats), results, grads, needs)

    def setup(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.count, ctx.rest = len(inputs[0]), inputs[1:]
        ctx.needs = [tensor.requires_grad for tensor in inputs[0]]
        ctx.save_for_backward(*inputs[0], *output * operator.keeps_result)

    def pull(ctx: Any, grads: Any) -> Any:
        saved = list(ctx.saved_tensors)
        shares = iter(gradient(saved[: ctx.count], saved[ctx.count :], grads, ctx.needs, *ctx.rest))
        # PyTorch takes an empty list of numbers for one of tensors.
        return [next(shares) if need else None for need in ctx.needs], *(None if each else [] for each in ctx.rest)

    made = torch.library.custom_op(name, forward, mutates_args=(), schema=f"(Tensor[] read, {_NUMBERS}) -> Tensor[]")
    made.register_fake(lambda read, ints, floats, form: operator.fake(_parsed(form), read, (), ints, floats))
    made.register_autograd(pull, setup_context=setup)
    schema = f"(Tensor[] read, Tensor[] results, Tensor[] grads, bool[] needs, {_NUMBERS}) -> Tensor[]"
    gradient = torch.library.custom_op(f"{name}_backward", backward, mutates_args=(), schema=schema)
    gradient.register_fake(
        lambda read, _, grads, needs, *rest: [t.new_empty(t.shape) for t in itertools.compress(read, needs)]
    )
    gradient.register_autograd(functools.partial(derivatives.refuse_second_derivative, operator.op.name))
    for each in (name, f"{name}_backward"):
        derivatives.guard(operator.op.name, each)
    return made


def _is_traced() -> bool:
    """Whether something other than plain autograd must see the call."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


@functools.lru_cache(maxsize=256)
def wrap(caller: Callable[..., Any], copy: bool, device: Device | str | None) -> Callable[..., Any]:
    """See `ext.interop.to_torch`."""
    operator = _Operator(caller, copy, device)
    op, registered = operator.op, _register(operator)
    name, writes, plan = op.name, op.writes, _plan(op.result)
    tags = {
        p: "written" if any(s.written for s in schema.reachable()) else "read"
        for p, schema in zip(op.parameters, op.schemas)
    }
    in_order, simple = (*tags.values(),), {int, float, bool, str, type(None), DType, PackedTensor}

    def flattened(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form, dict[str, list[Any]]]:
        lists: dict[str, list[Any]] = {"read": [], "written": [], "int": [], "float": [], "quantized": [], "other": []}
        given = [_flatten(arg, in_order[min(n, len(in_order) - 1)], lists) for n, arg in enumerate(args)]
        named = [(key, _flatten(arg, tags.get(key, in_order[-1]), lists)) for key, arg in kwargs.items()]
        return ("tuple", ("tuple", *given), ("dict", *named)), lists

    def operands(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        form, lists = flattened(args, kwargs)
        if lists["other"] or plan is None or (writes and (plan != "none" or lists["quantized"])):
            raise Unsupported(
                f"{name} can only be traced with tensors, numbers, strings, dtypes and structs of them, and a result "
                "of one fixed form. If it writes, it must return None and take no quantized tensor"
            )
        tensors = (lists["read"], lists["written"]) if writes else (lists["read"],)
        return (*tensors, lists["int"], lists["float"], f"{form}")

    def eager(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recording = torch.is_grad_enabled()
        if not (kwargs or writes or forward_ad._current_level >= 0):
            tensors = [arg for arg in args if arg.__class__ not in simple]
            if tensors and all(
                t.__class__ in _PLAIN and not (recording and t.requires_grad) and not t.is_meta for t in tensors
            ):
                return operator.direct(args, tensors[0])
        form, lists = flattened(args, kwargs)
        read, written = lists.pop("read"), lists.pop("written")
        if any(tensor.__class__ not in _PLAIN or tensor.is_meta for tensor in (*read, *written)):
            return _assembled(plan, [*(registered(*operands(*args, **kwargs)) or ())])
        del lists["quantized"]
        derivatives.refuse_tangents(name, (*read, *written))
        if not (recording and any(t.requires_grad for t in (*read, *written))):
            result = operator.forward(form, read, written, lists)
            torch.autograd.graph.increment_version([tensor for tensor in written if not tensor.is_inference()])
            return result
        if writes:
            raise NoGradient(f"{name} writes in place, which has no gradient; call it under torch.no_grad()")
        call = [operator, form, lists]
        results = iter(_Recorded.apply(call, *read))
        return trees.map_leaves(lambda _: next(results), call[-1], torch.Tensor)

    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_traced():
            return _assembled(plan, [*(registered(*operands(*args, **kwargs)) or ())])
        return eager(args, kwargs)

    # `torch.compile` keeps its graphs with a code object, and allows each only a few.
    function.__code__ = function.__code__.replace(co_name=caller.__name__)
    function.__name__, function.__qualname__, function.__doc__ = caller.__name__, name, caller.__doc__
    function.op, function.operands = registered, operands  # type: ignore[attr-defined]
    return function
