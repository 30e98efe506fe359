"""Runs an elementwise function with no compiler: one primitive for each instruction, both sides of each branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import dtypes, late
from ext.backend.device import Device
from ext.compiler import Node, opcodes
from ext.compiler.ir import Block, runs_once
from ext.dispatch import memory
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import Unsupported, show_lines
from ext.lang.frontend.values import Complex
from ext.lang.pointwise import Pointwise, broadcast_shapes


def with_primitives(op: Op, pointwise: Pointwise, args: Sequence[Any]) -> Any:
    """The default body of every elementwise op."""
    arguments = pointwise.flatten(args)
    tensors = [arg for arg in args if isinstance(arg, DispatchTensor)]
    device, shape = tensors[0].device, broadcast_shapes(op.name, [tensor.shape for tensor in tensors])
    traced = pointwise.trace(device.properties, arguments.tokens)
    pointwise.guards = traced.guards
    run, numbers = _Run(op.name, device), iter(arguments.numbers)
    for arg, nodes in zip(args, traced.inputs):
        for part, node in enumerate(nodes):
            if isinstance(arg, DispatchTensor):
                run.values[node] = late.astype(
                    memory.component(arg, part) if arg.dtype.is_complex else arg, node.dtype, copy=False
                )
            else:
                run.values[node] = run.constant(next(numbers), node.dtype)
    run.block(traced.body, None)
    outputs = []
    for result, dtype in zip(traced.results, traced.dtypes):
        if isinstance(result, Complex):
            out = late.empty(shape, dtype=dtype, device=device)
            for part, node in enumerate(result):
                late.assign(memory.component(out, part), run.value(node))
        else:
            out = run.value(result)
            if (out.shape, out.dtype) != (shape, dtype):
                out, value = late.empty(shape, dtype=dtype, device=device), out
                late.assign(out, value)
        outputs.append(out)
    return tuple(outputs) if traced.several else outputs[0]


class _Run:
    """A mask says for which elements an instruction counts; None stands for all."""

    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device
        self.values: dict[Node, DispatchTensor] = {}

    def constant(self, value: Any, dtype: DType) -> DispatchTensor:
        out = late.empty((), dtype=dtype, device=self.device)
        late.assign(out, value)
        return out

    def value(self, node: Node) -> DispatchTensor:
        return self.values[node] if node in self.values else self.constant(node.attr, node.dtype)

    def block(self, block: Block, mask: DispatchTensor | None) -> DispatchTensor | None:
        """Run a block, and return the mask of the elements that did not break."""
        for node in block:
            op = node.op
            if node.width > 1 or (op == "loop" and not runs_once(node)) or op in ("load", "store", "inside"):
                raise Unsupported(
                    f"{self.name} has a loop, an array or a vector, and {self.device.backend} has no compiler for "
                    f"those; unroll it with kl.unroll, or register an implementation{show_lines(node.trace)}"
                )
            args = [self.value(arg) for arg in node.args]
            if op == "if":
                sides = (args[0], _logic("not", args[0]))
                masks = [side if mask is None else _logic("and", mask, side) for side in sides]
                then, otherwise = (self.block(inner, side) for inner, side in zip(node.blocks, masks))
                if then is not masks[0] or otherwise is not masks[1]:
                    mask = _logic("or", then, otherwise)
            elif op == "loop":
                self.block(node.blocks[0], mask)
            elif op == "break":
                return self.constant(False, dtypes.bool)
            elif op == "set":
                new = (
                    args[1]
                    if mask is None
                    else late.Primitives.lanewise("select", [mask, args[1], args[0]], args[1].dtype)
                )
                self.values[node.args[0]] = new
            elif op in ("var", "get"):
                self.values[node] = args[0] if args else self.constant(0, node.dtype)
            elif op == "cast":
                self.values[node] = late.astype(args[0], node.dtype)
            elif op in opcodes.LANEWISE:
                self.values[node] = late.Primitives.lanewise(op, args, node.dtype)
        return mask


def _logic(op: str, *masks: Any) -> DispatchTensor:
    return late.Primitives.lanewise(op, list(masks), dtypes.bool)
