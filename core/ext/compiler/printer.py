"""The C-family printer. By default it prints C for GCC and Clang; a dialect overrides tables and small methods."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.ir import Block, Kernel, Node
from ext.dtypes import DType
from ext.errors import CompileError

_LIBM = opcodes.MATHS_UNARY - {"rsqrt"} | opcodes.MATHS_BINARY | {"sqrt", "floor", "ceil", "trunc", "fma", "copysign"}


def c_maths(single_suffix: str) -> dict[str, str]:
    """Templates for the functions of C's `math.h`, whose float32 forms end in `single_suffix`.

    >>> templates = ext.compiler.c_maths("f")
    >>> templates["exp.float32"], templates["exp.float64"]
    ('expf({0})', 'exp({0})')
    """
    names = {**{op: op for op in _LIBM}, "round": "rint", "abs": "fabs"}
    return {
        f"{op}.{dtype}": f"{name}{suffix}({', '.join(f'{{{k}}}' for k in range(opcodes.ARITHMETIC[op][0]))})"
        for op, name in names.items()
        for dtype, suffix in (("float32", single_suffix), ("float64", ""))
    }


class CPrinter:
    """Prints one lowered kernel, one statement an instruction.

    A dialect supplies the function around `body()`, and templates for `hardware_group`, `local_index`, `barrier`,
    `shuffle` and the atomics. In that text buffer `i` is `b<i>`, scalar `i` is `p.s<i>`, and shared arrays have
    the names that `value` gives them.

    >>> class Dialect(ext.compiler.CPrinter):
    ...     templates = ext.compiler.CPrinter.templates | ext.compiler.c_maths("f") | {"barrier": "__syncthreads()"}
    >>> Dialect.templates["barrier"]
    '__syncthreads()'
    """

    #: The name of each value and element type.
    types: ClassVar[Mapping[DType, str]] = {
        dtypes.bool: "bool",
        dtypes.int8: "signed char",
        dtypes.uint8: "unsigned char",
        dtypes.int16: "short",
        dtypes.uint16: "unsigned short",
        dtypes.int32: "int",
        dtypes.uint32: "unsigned int",
        dtypes.int64: "long long",
        dtypes.uint64: "unsigned long long",
        dtypes.float32: "float",
        dtypes.float64: "double",
    }
    suffixes: ClassVar[Mapping[DType, str]] = {
        dtypes.uint32: "u",
        dtypes.int64: "ll",
        dtypes.uint64: "ull",
        dtypes.float32: "f",
    }
    #: Format strings, found under "op.dtype" and then "op"; the dtype is the first operand's, or for memory the
    #: value's. {0}, {1}... are the operands, {type} is the result's type and {attr} the attribute. For memory,
    #: {0} is the array, {1} the offset, {2} and {3} the values, and {space} what `spaces` gives.
    #: An atomic's op is "atomic_add" and so on, and a subgroup reduction's "subgroup_add".
    templates: ClassVar[Mapping[str, str]] = {
        **{op: f"{{0}} {sign} {{1}}" for op, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()},
        **{op: f"{{0}} {sign} {{1}}" for op, sign in {"udiv": "/", "urem": "%", "shl": "<<", "shr": ">>"}.items()},
        **{op: f"{{0}} {sign} {{1}}" for op, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}.items()},
        **{op: f"{{0}} {sign} {{1}}" for op, sign in {"and": "&", "or": "|", "xor": "^"}.items()},
        **c_maths("f"),
        "neg": "-{0}",
        "not": "~{0}",
        "not.bool": "!{0}",
        "and.bool": "{0} && {1}",
        "or.bool": "{0} || {1}",
        "xor.bool": "{0} != {1}",
        "select": "{0} ? {1} : {2}",
        "get": "{0}",
        "set": "{0} = {1}",
        "break": "break",
        "read": "{0}[{1}]",
        "write": "{0}[{1}] = {2}",
        **{f"popcount.{name}": "__builtin_popcount({0})" for name in ("int32", "uint32")},
        **{f"popcount.{name}": "__builtin_popcountll({0})" for name in ("int64", "uint64")},
        **{f"clz.{name}": "{0} ? __builtin_clz({0}) : 32" for name in ("int32", "uint32")},
        **{f"clz.{name}": "{0} ? __builtin_clzll({0}) : 64" for name in ("int64", "uint64")},
    }
    #: The address-space qualifier of "buffer" and "shared" memory.
    spaces: ClassVar[Mapping[str, str]] = {}
    #: Whether signed overflow is undefined, so that wrapping arithmetic must be done unsigned.
    wrap_through_unsigned: ClassVar[bool] = True

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.names = {buffer: f"b{i}" for i, buffer in enumerate(kernel.buffers)}
        self.names |= {scalar: f"p.s{i}" for i, scalar in enumerate(kernel.scalars)}
        self.names |= {array: f"{array.op}{i}" for i, array in enumerate(kernel.arrays)}

    def body(self) -> str:
        """The statements of the kernel's function, with its local arrays."""
        arrays = [self.declare_array(array) for array in self.kernel.arrays if array.op == "local"]
        return "\n".join(self.indent(arrays) + self.block(self.kernel.body))

    def parameter_struct(self) -> str:
        """The C declaration of the parameter block, `struct Params`."""
        fields = "".join(f" {self.type(scalar)} s{i};" for i, scalar in enumerate(self.kernel.scalars))
        return f"struct __attribute__((aligned(8))) Params {{{fields} }};"

    def shared_arrays(self) -> list[Node]:
        """The shared memories, which the dialect declares where its language wants them."""
        return [array for array in self.kernel.arrays if array.op == "shared"]

    def indent(self, lines: list[str]) -> list[str]:
        """Lines, one level deeper."""
        return ["  " + line for line in lines]

    def block(self, block: Block) -> list[str]:
        """A block's lines, indented."""
        return self.indent([line for node in block for line in self.statement(node)])

    def statement(self, node: Node) -> list[str]:
        """One instruction's lines."""
        if node.op == "if":
            then, otherwise = map(self.block, node.blocks)
            return [
                f"if ({self.value(node.args[0])}) {{",
                *then,
                *(["} else {", *otherwise] if otherwise else []),
                "}",
            ]
        if node.op == "loop":
            return [self.loop_head(node), *self.block(node.blocks[0]), "}"]
        if node.dtype is dtypes.void:
            return [self.expression(node) + ";"]
        initial = self.constant(0, node.dtype, node.width) if node.op == "var" else self.expression(node)
        self.names[node] = f"v{len(self.names)}"
        return [self.declare(node, initial)]

    def loop_head(self, node: Node) -> str:
        """The line that opens an endless loop."""
        return "for (;;) {"

    def declare(self, node: Node, initial: str) -> str:
        """The statement that names a value or a variable."""
        return f"{self.type(node)} {self.names[node]} = {initial};"

    def declare_array(self, array: Node) -> str:
        """The declaration of a shared or local array, without its address space."""
        return f"{self.type(array)} {self.names[array]}[{array.attr}];"

    def type(self, node: Node) -> str:
        """A node's type. The only vectors are 2 or 4 words, and only with `Lowering.words`."""
        return self.types[node.dtype] if node.width == 1 else f"uint{node.width}"

    def value(self, node: Node) -> str:
        """An operand: a name or a constant."""
        return self.constant(node.attr, node.dtype, node.width) if node.op == "const" else self.names[node]

    def constant(self, value: float, dtype: DType, width: int = 1) -> str:
        """A constant that is safe to use as an operand."""
        if width > 1:
            return self.vector([self.constant(value, dtype)] * width)
        if dtype is dtypes.bool:
            return "true" if value else "false"
        suffix = self.suffixes.get(dtype, "")
        if dtype.is_float and not math.isfinite(value):
            word = dtypes.integer(dtype.bits, signed=False)
            return self.bitcast(self.constant(int(np.asarray(value, dtype.dtype).view(word.dtype)), word), word, dtype)
        if dtype.category == "int" and value == dtypes.int_range(dtype)[0]:
            return f"({value + 1}{suffix} - 1{suffix})"
        text = f"{float(value) if dtype.is_float else value!r}{suffix}"
        return f"({text})" if text.startswith("-") else text

    def vector(self, lanes: list[str]) -> str:
        """A vector of words."""
        return f"uint{len(lanes)}({', '.join(lanes)})"

    def cast(self, text: str, source: DType, target: DType) -> str:
        """A conversion by value."""
        return f"({self.types[target]})({text})"

    def bitcast(self, text: str, source: DType, target: DType) -> str:
        """A reinterpretation between a float and an integer of its size."""
        return f"((union {{ {self.types[source]} a; {self.types[target]} b; }}){{{text}}}).b"

    def expression(self, node: Node) -> str:
        """The right-hand side of an instruction."""
        op, args = node.op, list(node.args)
        if args and args[0].op in opcodes.MEMORIES:
            return self.access(node)
        texts = [self.value(arg) for arg in args]
        if op in ("cast", "bitcast"):
            return (self.cast if op == "cast" else self.bitcast)(texts[0], args[0].dtype, node.dtype)
        if op in ("pack", "splat"):
            return self.vector(texts * (node.width // len(texts)))
        if op == "extract":
            return f"{texts[0]}.{'xyzw'[node.attr]}"
        dtype = args[0].dtype if args else node.dtype
        if op in ("add", "sub", "mul", "shl") and dtype.category == "int" and self.wrap_through_unsigned:
            word = dtypes.integer(dtype.bits, signed=False)
            return self.cast(self.fill(op, word, node, [self.cast(text, dtype, word) for text in texts]), word, dtype)
        return self.fill(f"subgroup_{node.attr}" if op == "subgroup_reduce" else op, dtype, node, texts)

    def access(self, node: Node) -> str:
        """A read, a write or an atomic, whose mask lowering has removed."""
        memory, offset, _, *values = node.args
        value = values[0] if values else node
        op = f"atomic_{node.attr}" if node.op == "atomic" else node.op
        texts = [self.value(arg) for arg in (memory, offset, *values)]
        return self.fill(op, value.dtype, value, texts, space=self.spaces.get(memory.op, ""))

    def fill(self, op: str, dtype: DType, node: Node, operands: list[str], space: str = "") -> str:
        """Fill in the template for `op` on `dtype`."""
        template = self.templates.get(f"{op}.{dtype}") or self.templates.get(op)
        if template is None:
            raise CompileError(f"{type(self).__name__} has no template for {op} on {dtype}", node.trace)
        name = "void" if node.dtype is dtypes.void else self.type(node)
        return template.format(*operands, type=name, attr=node.attr, space=space)
