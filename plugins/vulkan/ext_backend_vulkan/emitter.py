"""A lowered kernel as a SPIR-V module: values, structured control flow and the entry point."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import ENTRY_POINT, Kernel, MatrixInstruction, Node, opcodes, walk
from ext.compiler.ir import Block
from ext.dtypes import DType, float16, float32, uint32
from ext.errors import CompileError
from ext_backend_vulkan.features import Features
from ext_backend_vulkan.fragments import Fragments
from ext_backend_vulkan.matrices import Matrices
from ext_backend_vulkan.spirv import Module
from ext_backend_vulkan.storage import SUBGROUP, Storage

# Opcode -> the instruction for operands of each of `_CATEGORIES`.
_CATEGORIES = ("float", "int", "uint", "bool")
_INSTRUCTIONS: dict[str, tuple[str | None, ...]] = {
    "add": ("FAdd", "IAdd", "IAdd", None),
    "sub": ("FSub", "ISub", "ISub", None),
    "mul": ("FMul", "IMul", "IMul", None),
    "div": ("FDiv", None, None, None),
    "neg": ("FNegate", None, None, None),
    "udiv": (None, None, "UDiv", None),
    "urem": (None, None, "UMod", None),
    "shl": (None, "ShiftLeftLogical", "ShiftLeftLogical", None),
    "shr": (None, "ShiftRightArithmetic", "ShiftRightLogical", None),
    "and": (None, "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": (None, "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": (None, "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "not": (None, "Not", "Not", "LogicalNot"),
    "eq": ("FOrdEqual", "IEqual", "IEqual", "LogicalEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual", "LogicalNotEqual"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan", None),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual", None),
    "popcount": (None, "BitCount", "BitCount", None),
    "select": (None, None, None, "Select"),
}
_EXTENDED = {
    "abs": "FAbs",
    "sqrt": "Sqrt",
    "floor": "Floor",
    "ceil": "Ceil",
    "trunc": "Trunc",
    "round": "RoundEven",
    "fma": "Fma",
    "exp2": "Exp2",
    "number_min": "NMin",
    "number_max": "NMax",
}
# Unless these are marked, a driver may reassociate them, which undoes the maths functions' exact steps.
_ROUNDED = frozenset({"add", "sub", "mul", "div", "fma"})
_PURE = opcodes.PURE | _EXTENDED.keys()
_MAIN, _GLSL = "%main", "%glsl"


class Emitter:
    """Emits one kernel. Its parameter block is push constants, or the binding after the last buffer."""

    def __init__(
        self, kernel: Kernel, features: Features, matrix: Sequence[MatrixInstruction], group_size: int, pushed: bool
    ) -> None:
        self._kernel = kernel
        self._features = features
        self._group_size = group_size
        self._push_constants = pushed
        self._module = Module()
        self._storage = Storage(self._module, kernel, features)
        self._matrices = Matrices(self._module, self._storage, matrix)
        self._fragments = Fragments(self._module, self._storage, matrix, dict(features.element_orders))
        self._unused = _unused(kernel)
        self._ids: dict[Node, str] = {}
        self._exits: list[str] = []  # the merge block of each loop that is open
        self._reached: set[str] = set()  # the blocks that something branches to

    def module(self) -> Module:
        """The whole module."""
        module = self._module
        void = module.declare("%void", "TypeVoid")
        signature = module.declare("%signature", "TypeFunction", void)
        module.add("prologue", "Function", "None", signature, result=_MAIN, type=void)
        module.add("prologue", "Label", result="%entry")
        self._parameters()
        if self._block(self._kernel.body):
            module.do("Return")
        module.do("FunctionEnd")
        self._storage.finish()
        module.add("head", "ExtInstImport", '"GLSL.std.450"', result=_GLSL)
        module.add("head", "MemoryModel", "Logical", self._storage.model)
        module.add("head", "EntryPoint", "GLCompute", _MAIN, f'"{ENTRY_POINT}"', *module.interface)
        module.add("modes", "ExecutionMode", _MAIN, "LocalSize", self._group_size, 1, 1)
        for width in self._features.preserved_widths:
            if width in module.float_widths:
                self._float_mode("SignedZeroInfNanPreserve", width)
        return module

    def _float_mode(self, mode: str, width: int) -> None:
        self._module.require(mode)
        self._module.state("modes", "ExecutionMode", _MAIN, mode, width)

    def _parameters(self) -> None:
        module, kernel = self._module, self._kernel
        if not kernel.scalars:
            return
        types = [module.type(scalar.dtype) for scalar in kernel.scalars]
        block = module.declare("%Parameters", "TypeStruct", *types)
        module.decorate(block, "Block")
        storage = "PushConstant" if self._push_constants else "Uniform"
        variable = module.variable("%parameters", storage, block)
        if not self._push_constants:
            module.decorate(variable, "DescriptorSet", 0)
            module.decorate(variable, "Binding", len(kernel.buffers))
        for member, (scalar, type, offset) in enumerate(zip(kernel.scalars, types, kernel.scalar_offsets)):
            module.add("decorations", "MemberDecorate", block, member, "Offset", offset)
            pointer = module.pointer(storage, type)
            field = module.compute("AccessChain", pointer, variable, module.constant(member))
            self._ids[scalar] = module.compute("Load", type, field)

    def _block(self, block: Block) -> bool:
        """Emit a block, and say whether control can run off its end."""
        for node in block:
            if node.op == "break":
                self._branch(self._exits[-1])
                return False
            if node.op in ("if", "loop"):
                if not self._merge(self._if(node) if node.op == "if" else self._loop(node)):
                    return False
            elif node not in self._unused and (result := self._instruction(node)) is not None:
                self._ids[node] = result
        return True

    def _label(self, label: str) -> None:
        self._fragments.begin_block()
        self._module.add("body", "Label", result=label)

    def _branch(self, label: str) -> None:
        self._reached.add(label)
        self._module.do("Branch", label)

    def _merge(self, label: str) -> bool:
        self._label(label)
        if label not in self._reached:
            self._module.do("Unreachable")
        return label in self._reached

    def _if(self, node: Node) -> str:
        then, otherwise, merge = map(self._module.fresh, ("then", "else", "endif"))
        sides = list(zip((then, otherwise), node.blocks))
        if not node.blocks[1]:
            otherwise = merge
            self._reached.add(merge)
            sides.pop()
        self._module.do("SelectionMerge", merge, "None")
        self._module.do("BranchConditional", self._value(node.args[0]), then, otherwise)
        for label, block in sides:
            self._label(label)
            if self._block(block):
                self._branch(merge)
        return merge

    def _loop(self, node: Node) -> str:
        header, body, again, merge = map(self._module.fresh, ("loop", "do", "again", "endloop"))
        self._branch(header)
        self._label(header)
        # In an unrolled loop, NVIDIA's driver moves each prefetch down to the iteration that uses it.
        pipelined = any(each.op == "mma" for each in node.blocks[0])
        self._module.do("LoopMerge", merge, again, "DontUnroll" if pipelined else "None")
        self._branch(body)
        self._label(body)
        self._exits.append(merge)
        if self._block(node.blocks[0]):
            self._branch(again)
        self._exits.pop()
        self._label(again)
        self._branch(header)
        return merge

    def _value(self, node: Node) -> str:
        if node.op == "const":
            return self._module.constant(node.attr, node.dtype, node.width)
        return self._ids[node]

    def _instruction(self, node: Node) -> str | None:
        module, op = self._module, node.op
        if op in ("matrix_load", "matrix_length", "matrix_bits"):
            return self._matrices.inspect(node, self._ids[node.args[0]] if op == "matrix_bits" else None)
        if op.startswith("matrix"):
            self._matrices.emit(node, [self._value(offset) for offset in node.args[2::2]])
            return None
        if op == "mma_load":
            return self._fragments.load(node, self._value(node.args[1]))
        if node.args and node.args[0].op in opcodes.MEMORIES:
            values = [self._value(arg) for arg in node.args[3:]]
            return self._storage.access(node, self._value(node.args[1]), values)
        args = [self._value(arg) for arg in node.args]
        if op == "barrier":
            self._storage.barrier()
            return None
        if op == "mma":
            self._fragments.multiply_add(node.attr, args)
            return None
        if op == "set":
            self._fragments.overwrite(args[0])
            module.do("Store", *args)
            return None
        type = module.type(node.dtype, node.width)
        match op:
            case "var":
                variable = module.variable(module.fresh("var"), "Function", type)
                module.do("Store", variable, module.zero(type))
                return variable
            case "get":
                return module.compute("Load", type, *args)
            case "pack" | "splat":
                return module.compute("CompositeConstruct", type, *args * (node.width // len(args)))
            case "extract":
                return module.compute("CompositeExtract", type, *args, node.attr)
            case "cast":
                return self._cast(args[0], node.args[0].dtype, node.dtype)
            case "bitcast":
                return module.compute("Bitcast", type, *args)
            case "from_half" | "to_half":
                return self._half(node, args)
            case "local_index":
                return self._built_in("LocalInvocationIndex", type)
            case "hardware_group":
                group = self._built_in("WorkgroupId", module.type(uint32, 3))
                return module.compute("CompositeExtract", type, group, node.attr)
            case "shuffle":
                return self._shuffle(type, args)
        return self._arithmetic(node, type, args)

    def _arithmetic(self, node: Node, type: str, args: list[str]) -> str:
        module, op, dtype = self._module, node.op, node.args[0].dtype
        if op in ("eq", "ne") and dtype.is_float and args[0] == args[1]:
            # Compilers fold a comparison of a value with itself.
            is_nan = module.compute("IsNan", type, args[0])
            return is_nan if op == "ne" else module.compute("LogicalNot", type, is_nan)
        if op == "clz":
            highest = module.compute("ExtInst", type, _GLSL, "FindUMsb", *args)  # -1 for zero
            return module.compute("ISub", type, module.constant(31), highest)
        if op in _EXTENDED:
            result = module.compute("ExtInst", type, _GLSL, _EXTENDED[op], *args)
        elif op in _INSTRUCTIONS and (name := _INSTRUCTIONS[op][_CATEGORIES.index(dtype.category)]):
            result = module.compute(name, type, *args)
        else:
            raise CompileError(f"{self._kernel.name}: SPIR-V has no {op} on {dtype}", node.trace)
        if dtype.is_float and op in _ROUNDED:
            module.decorate(result, "NoContraction")
        return result

    def _cast(self, value: str, source: DType, target: DType, width: int = 1) -> str:
        letters = {"float": "F", "int": "S", "uint": "U"}
        if source.is_float != target.is_float:
            op = f"Convert{letters[source.category]}To{letters[target.category]}"
        elif source.bits == target.bits:
            return value
        else:
            op = f"{letters[source.category]}Convert"
        result = self._module.compute(op, self._module.type(target, width), value)
        if op == "FConvert":
            self._module.decorate(result, "NoContraction")  # or Mesa drops a rounding that is widened again
        return result

    def _half(self, node: Node, args: list[str]) -> str:
        """PackHalf2x16 may round either way and flush subnormals; a conversion obeys the execution modes."""
        module = self._module
        for width in self._features.half_mode_widths:
            self._float_mode("DenormPreserve", width)
            self._float_mode("RoundingModeRTE", width)
        halves = module.type(float16, 2)
        if node.op == "from_half":
            both = module.compute("Bitcast", halves, *args)
            return self._cast(
                module.compute("CompositeExtract", module.type(float16), both, node.attr), float16, float32
            )
        low, high, *_ = (*args, module.constant(0, float32))
        floats = module.compute("CompositeConstruct", module.type(float32, 2), low, high)
        return module.compute("Bitcast", module.type(uint32), self._cast(floats, float32, float16, 2))

    def _built_in(self, name: str, type: str) -> str:
        variable = self._module.variable(f"%{name}", "Input", type)
        self._module.decorate(variable, "BuiltIn", name)
        return self._module.compute("Load", type, variable)

    def _shuffle(self, type: str, args: list[str]) -> str:
        module = self._module
        module.require("GroupNonUniformShuffle")
        if self._features.reconvergence:
            module.extend("SPV_KHR_subgroup_uniform_control_flow")
            module.state("modes", "ExecutionMode", _MAIN, "SubgroupUniformControlFlowKHR")
        return module.compute("GroupNonUniformShuffle", type, module.constant(SUBGROUP), *args)


def _unused(kernel: Kernel) -> set[Node]:
    """The values that rewrites have left with no user. A driver would drop them, but they clutter the listing."""
    used: set[Node] = set()
    unused = set()
    for node in reversed(list(walk(kernel.body))):
        if node.op in _PURE and node not in used:
            unused.add(node)
        else:
            used.update(node.args)
    return unused
