"""A SPIR-V module under construction, which comes out as a binary or as the standard assembly text.

An operand is a literal integer, or a string: an id ("%v3"), a quoted text, or the name of an enumerant.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple, TypeAlias

from ext import dtypes
from ext.dtypes import DType


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (entry.split("=") for entry in text.split())}


_OPCODES = _table("""
    Undef=1 Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16 Capability=17
    TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28 TypeRuntimeArray=29
    TypeStruct=30 TypePointer=32 TypeFunction=33
    ConstantTrue=41 ConstantFalse=42 Constant=43 ConstantComposite=44 ConstantNull=46
    Function=54 FunctionEnd=56 Variable=59 Load=61 Store=62 AccessChain=65 Decorate=71 MemberDecorate=72
    CompositeConstruct=80 CompositeExtract=81 CompositeInsert=82
    ConvertFToU=109 ConvertFToS=110 ConvertSToF=111 ConvertUToF=112 UConvert=113 SConvert=114 FConvert=115
    Bitcast=124 FNegate=127 IAdd=128 FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133 UDiv=134 FDiv=136 UMod=137
    IsNan=156 LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166 LogicalAnd=167 LogicalNot=168 Select=169
    IEqual=170 INotEqual=171 ULessThan=176 SLessThan=177 ULessThanEqual=178 SLessThanEqual=179
    FOrdEqual=180 FUnordNotEqual=183 FOrdLessThan=184 FOrdLessThanEqual=188
    ShiftRightLogical=194 ShiftRightArithmetic=195 ShiftLeftLogical=196
    BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199 Not=200
    BitFieldInsert=201 BitFieldSExtract=202 BitFieldUExtract=203 BitCount=205
    ControlBarrier=224 AtomicExchange=229 AtomicCompareExchange=230 AtomicIAdd=234
    AtomicSMin=236 AtomicUMin=237 AtomicSMax=238 AtomicUMax=239 AtomicAnd=240 AtomicOr=241 AtomicXor=242
    LoopMerge=246 SelectionMerge=247 Label=248 Branch=249 BranchConditional=250 Return=253 Unreachable=255
    GroupNonUniformShuffle=345 AtomicFAddEXT=6035
    TypeCooperativeMatrixKHR=4456 CooperativeMatrixLoadKHR=4457 CooperativeMatrixStoreKHR=4458
    CooperativeMatrixMulAddKHR=4459 CooperativeMatrixLengthKHR=4460
""")
# Some capabilities have the name of an execution mode, and another number.
_CAPABILITIES = _table("""
    Shader=1 Float16=9 Float64=10 Int64=11 Int64Atomics=12 Int16=22 Int8=39 GroupNonUniformShuffle=65
    StorageBuffer16BitAccess=4433 StorageBuffer8BitAccess=4448
    DenormPreserve=4464 SignedZeroInfNanPreserve=4466 RoundingModeRTE=4467
    AtomicFloat32AddEXT=6033 AtomicFloat64AddEXT=6034
    WorkgroupMemoryExplicitLayoutKHR=4428
    WorkgroupMemoryExplicitLayout8BitAccessKHR=4429 WorkgroupMemoryExplicitLayout16BitAccessKHR=4430
    VulkanMemoryModel=5345 VulkanMemoryModelDeviceScope=5346
    CooperativeMatrixKHR=6022 BFloat16TypeKHR=5116 BFloat16CooperativeMatrixKHR=5118
""")
_ENUMERANTS = _table("""
    None=0 DontUnroll=2 Logical=0 GLSL450=1 Vulkan=3 GLCompute=5 BFloat16KHR=0
    MakePointerAvailable|NonPrivatePointer=40 MakePointerVisible|NonPrivatePointer=48
    LocalSize=17 SubgroupUniformControlFlowKHR=4421
    DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462
    Input=1 Uniform=2 Workgroup=4 Function=7 PushConstant=9 StorageBuffer=12
    Block=2 ArrayStride=6 BuiltIn=11 Restrict=19 Aliased=20 Coherent=23 NonWritable=24
    Binding=33 DescriptorSet=34 Offset=35 NoContraction=42
    WorkgroupId=26 LocalInvocationIndex=29
    RoundEven=2 Trunc=3 FAbs=4 Floor=8 Ceil=9 Exp2=29 Sqrt=31 Fma=50 FindUMsb=75 NMin=79 NMax=80
""")
_MAGIC, _VERSION = 0x07230203, 0x00010500  # 1.5 is the newest that Vulkan 1.2 takes
_SECTIONS = ("capabilities", "extensions", "head", "modes", "decorations", "globals", "prologue", "body")


class Literal(NamedTuple):
    """A constant's value, whose encoding depends on its type."""

    text: str
    data: bytes

    def __str__(self) -> str:
        return self.text


Operand: TypeAlias = "str | int | Literal"


class Instruction(NamedTuple):
    """`op` is the name without its "Op"."""

    op: str
    operands: tuple[Operand, ...]
    result: str | None = None
    type: str | None = None


class Module:
    """One function, and its declarations. Integer types carry no sign: the instructions on them do."""

    def __init__(self) -> None:
        self._sections: dict[str, list[Instruction]] = {name: [] for name in _SECTIONS}
        self._stated: set[Instruction] = set()
        self._count = 0
        #: The global variables, which the entry point must list.
        self.interface: list[str] = []
        #: The widths of the float types in use.
        self.float_widths: set[int] = set()
        self.require("Shader")

    def add(
        self, section: str, op: str, *operands: Operand, result: str | None = None, type: str | None = None
    ) -> None:
        """Append an instruction to a section."""
        self._sections[section].append(Instruction(op, operands, result, type))

    def state(
        self, section: str, op: str, *operands: Operand, result: str | None = None, type: str | None = None
    ) -> None:
        """Append an instruction to a section, unless it is there already."""
        instruction = Instruction(op, operands, result, type)
        if instruction not in self._stated:
            self._stated.add(instruction)
            self._sections[section].append(instruction)

    def fresh(self, stem: str) -> str:
        """An id that nothing has yet."""
        self._count += 1
        return f"%{stem}{self._count}"

    def do(self, op: str, *operands: Operand) -> None:
        """Append an instruction with no result to the function."""
        self.add("body", op, *operands)

    def compute(self, op: str, type: str, *operands: Operand) -> str:
        """Append an instruction to the function, and return its result."""
        result = self.fresh("v")
        self.add("body", op, *operands, result=result, type=type)
        return result

    def require(self, capability: str) -> None:
        """Declare a capability."""
        self.state("capabilities", "Capability", capability)

    def extend(self, extension: str) -> None:
        """Declare an extension."""
        self.state("extensions", "Extension", f'"{extension}"')

    def decorate(self, target: str, *decoration: Operand) -> None:
        """Put a decoration on an id."""
        self.state("decorations", "Decorate", target, *decoration)

    def declare(self, name: str, op: str, *operands: Operand, type: str | None = None) -> str:
        """The id of a type or a constant. Equal declarations must have equal names."""
        self.state("globals", op, *operands, result=name, type=type)
        return name

    def type(self, dtype: DType, width: int = 1) -> str:
        """A scalar or vector type."""
        if width > 1:
            lane = self.type(dtype)
            return self.declare(f"{lane}x{width}", "TypeVector", lane, width)
        if dtype is dtypes.bool:
            return self.declare("%bool", "TypeBool")
        if dtype.bits != 32:
            self.require(f"{'Float' if dtype.is_float else 'Int'}{dtype.bits}")
        if dtype.is_float:
            self.float_widths.add(dtype.bits)
            return self.declare(f"%f{dtype.bits}", "TypeFloat", dtype.bits)
        return self.declare(f"%i{dtype.bits}", "TypeInt", dtype.bits, 0)

    def pointer(self, storage: str, type: str) -> str:
        """A pointer type."""
        return self.declare(f"{type}_in_{storage}", "TypePointer", storage, type)

    def zero(self, type: str) -> str:
        """The zero of any type."""
        return self.declare(f"{type}_zero", "ConstantNull", type=type)

    def constant(self, value: float, dtype: DType = dtypes.uint32, width: int = 1) -> str:
        """A constant of 32 or 64 bits, or a bool, in every lane."""
        type = self.type(dtype, width)
        if width > 1:
            lane = self.constant(value, dtype)
            return self.declare(f"{lane}_x{width}", "ConstantComposite", *[lane] * width, type=type)
        if dtype is dtypes.bool:
            return self.declare(f"%{bool(value)}".lower(), f"Constant{bool(value)}", type=type)
        if dtype.is_float:
            literal = _float_literal(value, dtype)
        else:
            bits = int(value) % (1 << dtype.bits)
            literal = Literal(str(bits), bits.to_bytes(dtype.itemsize, "little"))
        label = literal.text.replace("-", "n").replace("+", "").replace(".", "_")
        return self.declare(f"{type}_{label}", "Constant", literal, type=type)

    def variable(self, name: str, storage: str, type: str) -> str:
        """A variable, declared where its storage class belongs."""
        local = storage == "Function"
        pointer = self.pointer(storage, type)
        self.state("prologue" if local else "globals", "Variable", storage, result=name, type=pointer)
        if not local and name not in self.interface:
            self.interface.append(name)
        return name

    def listing(self) -> str:
        """The text that `spirv-as` turns into `binary()`."""
        lines = ["; SPIR-V 1.5"]
        for section in self._sections.values():
            for op, operands, result, type in section:
                words = " ".join(map(str, (f"Op{op}", *([type] if type else []), *operands)))
                lines.append(f"{f'{result} =' if result else '':>24} {words}")
        return "\n".join(lines) + "\n"

    def binary(self) -> bytes:
        """The module's words. Ids are numbered in the order in which the listing first names them."""
        ids: dict[str, int] = {}
        words: list[int] = []
        for section in self._sections.values():
            for op, operands, result, type in section:
                if result:
                    ids.setdefault(result, len(ids) + 1)
                start = len(words)
                words.append(_OPCODES[op])
                for operand in (*filter(None, (type, result)), *operands):
                    if isinstance(operand, int):
                        words.append(operand)
                    elif isinstance(operand, Literal):
                        words += _words(operand.data)
                    elif operand[0] == "%":
                        words.append(ids.setdefault(operand, len(ids) + 1))
                    elif operand[0] == '"':
                        words += _words(operand[1:-1].encode() + b"\0")
                    else:
                        words.append((_CAPABILITIES if op == "Capability" else _ENUMERANTS)[operand])
                words[start] |= len(words) - start << 16
        return struct.pack(f"={5 + len(words)}I", _MAGIC, _VERSION, 0, len(ids) + 1, 0, *words)


def _words(data: bytes) -> list[int]:
    return [int.from_bytes(data[start : start + 4], "little") for start in range(0, len(data), 4)]


def _float_literal(value: float, dtype: DType) -> Literal:
    code, digits, beyond = ("<f", 9, 128) if dtype.bits == 32 else ("<d", 17, 1024)
    if math.isfinite(value):
        return Literal(f"{value:.{digits}g}", struct.pack(code, value))
    # The assembly language writes these as hexadecimal floats with an exponent past the last.
    sign = "-" if math.copysign(1, value) < 0 else ""
    return Literal(f"{sign}0x1{'.8' if math.isnan(value) else ''}p+{beyond}", struct.pack(code, value))
