"""A kernel's memory in SPIR-V: its variables, and the reads, writes, atomics and barriers on them."""

from __future__ import annotations

from collections import defaultdict

from ext import dtypes
from ext.compiler import Kernel, Node, opcodes, walk
from ext.compiler.ir import Block
from ext.dtypes import DType, uint32
from ext_backend_vulkan.features import Features
from ext_backend_vulkan.spirv import Module, Operand

DEVICE, WORKGROUP, SUBGROUP = 1, 2, 3  # scopes
_RELAXED, _ACQUIRE_RELEASE, _BUFFER_MEMORY, _SHARED_MEMORY = 0, 0x8, 0x40, 0x100  # memory semantics

_CLASSES = {"buffer": "StorageBuffer", "shared": "Workgroup", "local": "Function"}
_ATOMICS = {
    "add": "IAdd",
    "and": "And",
    "or": "Or",
    "xor": "Xor",
    "exchange": "Exchange",
    "compare_exchange": "CompareExchange",
}


class Storage:
    """Buffer `i` is binding `i` of set 0.

    Pointers cannot be cast, so a buffer has one variable for each type that it is accessed as. The same goes for a
    shared array that holds vectors or matrices, which needs an explicit layout. Other arrays can have only one type, so
    one whose floats are exchanged as bits holds integers.
    """

    def __init__(self, module: Module, kernel: Kernel, features: Features) -> None:
        self._module = module
        self._features = features
        self._bindings = {buffer: binding for binding, buffer in enumerate(kernel.buffers)}
        self._arrays = {array: f"%{array.op}{number}" for number, array in enumerate(kernel.arrays)}
        self._views: dict[Node, dict[str, None]] = defaultdict(dict)
        nodes = list(walk(kernel.body))
        atomics = [node for node in nodes if node.op == "atomic"]
        self._as_bits = {node.args[0] for node in atomics if not node.dtype.is_float}
        self._across_barriers = _written_across_barriers(kernel)
        self._coherent = self._across_barriers | {node.args[0] for node in atomics}
        matrices = any(node.op in ("matrix", "matrix_load", "mma") for node in nodes)
        vectors = any(node.op.endswith("_words") and node.args[0].op == "shared" for node in nodes)
        self._starts = _shared_starts(kernel) if matrices or vectors else {}
        #: Cooperative matrices need Vulkan's own model, in which each access says who else must see it.
        self.model = "Vulkan" if matrices else "GLSL450"
        if matrices:
            module.require("VulkanMemoryModel")
            module.require("VulkanMemoryModelDeviceScope")

    def access(self, node: Node, offset: str, values: list[str]) -> str | None:
        """Emit a memory instruction whose mask lowering has removed, and return its result."""
        module, memory, index = self._module, node.args[0], node.args[1].dtype
        value = node.args[3] if values else node
        if node.op == "atomic":
            return self._atomic(node, self._element(memory, offset, value.dtype), values)
        if node.op in ("read_words", "write_words"):
            position = self._divide(offset, index, 4 * value.width // memory.dtype.itemsize)
            held, pointer = uint32, self._element(memory, position, uint32, value.width)
        elif self._is_packed(memory):
            return self._packed(memory, offset, index, values)
        else:
            held = self._held(memory)
            pointer = self._element(memory, offset, held)
        if values:
            module.do("Store", pointer, self._convert(values[0], value.dtype, held), *self.available(memory))
            return None
        loaded = module.compute("Load", module.type(held, value.width), pointer, *self.visible(memory))
        return self._convert(loaded, held, node.dtype)

    def vector(self, memory: Node, offset: str, index: DType, further: int) -> str:
        """A pointer to the 16 bytes at element `offset + further`. Both are multiples of that size."""
        module, elements = self._module, 16 // memory.dtype.itemsize
        terms = self._divide(offset, index, elements), module.constant(further // elements, index)
        return self._element(memory, module.compute("IAdd", module.type(index), *terms), uint32, 4)

    def available(self, memory: Node) -> tuple[Operand, ...]:
        """The last operands of a write, which let other threads see it after a barrier."""
        return self._sharing(memory, "Available")

    def visible(self, memory: Node) -> tuple[Operand, ...]:
        """The last operands of a read, which let it see what other threads wrote."""
        return self._sharing(memory, "Visible")

    def barrier(self) -> None:
        """Emit a barrier. Ordering buffers too is slow, so it is asked for only where it can matter."""
        semantics = _ACQUIRE_RELEASE | _SHARED_MEMORY | (_BUFFER_MEMORY if self._across_barriers else 0)
        self._module.do("ControlBarrier", *map(self._module.constant, (WORKGROUP, WORKGROUP, semantics)))

    def finish(self) -> None:
        """Decorate the variables, now that all are known."""
        shared = [variable for array in self._starts for variable in self._views.pop(array, ())]
        for variable in shared if len(shared) > 1 else ():
            self._module.decorate(variable, "Aliased")
        for buffer, variables in self._views.items():
            for variable in variables:
                self._module.decorate(variable, "DescriptorSet", 0)
                self._module.decorate(variable, "Binding", self._bindings[buffer])
                written = buffer.attr == "write"
                self._module.decorate(variable, "Aliased" if written and len(variables) > 1 else "Restrict")
                if not written:
                    self._module.decorate(variable, "NonWritable")
                elif self.model == "GLSL450" and self._is_coherent(buffer):
                    self._module.decorate(variable, "Coherent")

    def _is_coherent(self, memory: Node) -> bool:
        if memory.op != "buffer":
            return memory.op == "shared"
        return memory.attr == "write" and (memory in self._coherent or self._is_packed(memory))

    def _scope(self, memory: Node) -> str:
        return self._module.constant(DEVICE if memory.op == "buffer" else WORKGROUP)

    def _sharing(self, memory: Node, state: str) -> tuple[Operand, ...]:
        if self.model == "GLSL450" or not self._is_coherent(memory):
            return ()
        return f"MakePointer{state}|NonPrivatePointer", self._scope(memory)

    def _is_packed(self, memory: Node) -> bool:
        return memory.dtype.bits < 32 and memory.dtype.bits not in self._features.narrow_widths

    def _held(self, memory: Node) -> DType:
        if memory.dtype.is_float and memory.op != "buffer" and memory in self._as_bits:
            return dtypes.integer(memory.dtype.bits, signed=False)
        return memory.dtype

    def _convert(self, value: str, source: DType, target: DType) -> str:
        if source.is_float != target.is_float:
            return self._module.compute("Bitcast", self._module.type(target), value)
        if source.bits == target.bits:
            return value
        op = "SConvert" if source.category == "int" and source.bits < target.bits else "UConvert"
        return self._module.compute(op, self._module.type(target), value)

    def _divide(self, offset: str, index: DType, divisor: int) -> str:
        if divisor == 1:
            return offset
        shift = self._module.constant(divisor.bit_length() - 1)
        return self._module.compute("ShiftRightLogical", self._module.type(index), offset, shift)

    def _element(self, memory: Node, position: str, dtype: DType, width: int = 1) -> str:
        """A pointer to one element of the memory, seen as an array of this type."""
        module, storage = self._module, _CLASSES[memory.op]
        type = module.type(dtype, width)
        if memory.op != "buffer" and memory not in self._starts:
            length = -(-memory.attr * memory.dtype.itemsize // dtype.itemsize)
            array = module.declare(f"{type}_times_{length}", "TypeArray", type, module.constant(length))
            variable = module.variable(self._arrays[memory], storage, array)
            return module.compute("AccessChain", module.pointer(storage, type), variable, position)
        variable = self._view(memory, dtype, width)
        self._views[memory][variable] = None
        pointer = module.pointer(storage, type)
        return module.compute("AccessChain", pointer, variable, module.constant(0), position)

    def _view(self, memory: Node, dtype: DType, width: int) -> str:
        """The variable of a block whose one member is the memory, as an array of this type.

        No two variables share a block type. If a written buffer shares one with a `NonWritable` buffer, NVIDIA's driver
        can treat it as constant, and move its loads past its stores.
        """
        module, type, size = self._module, self._module.type(dtype, width), dtype.itemsize * width
        if memory.op == "buffer":
            name = f"%b{self._bindings[memory]}_{type[1:]}"
            array = module.declare(f"{name}_array", "TypeRuntimeArray", type)
            access = f"StorageBuffer{dtype.bits}BitAccess"
        else:
            name = f"{self._arrays[memory]}_{type[1:]}"
            length = module.constant(-(-memory.attr * memory.dtype.itemsize // size))
            array = module.declare(f"{name}_array", "TypeArray", type, length)
            access = f"WorkgroupMemoryExplicitLayout{dtype.bits}BitAccessKHR"
            module.extend("SPV_KHR_workgroup_memory_explicit_layout")
            module.require("WorkgroupMemoryExplicitLayoutKHR")
        if dtype.bits < 32:
            module.require(access)
        module.decorate(array, "ArrayStride", size)
        block = module.declare(f"{name}_block", "TypeStruct", array)
        module.decorate(block, "Block")
        module.state("decorations", "MemberDecorate", block, 0, "Offset", self._starts.get(memory, 0))
        return module.variable(name, _CLASSES[memory.op], block)

    def _atomic(self, node: Node, pointer: str, values: list[str]) -> str:
        module, dtype = self._module, node.dtype
        if dtype.is_float:
            module.extend("SPV_EXT_shader_atomic_float_add")
            module.require(f"AtomicFloat{dtype.bits}AddEXT")
            op = "FAddEXT"
        else:
            if dtype.bits == 64:
                module.require("Int64Atomics")
            op = _ATOMICS.get(node.attr) or ("S" if dtype.category == "int" else "U") + node.attr.title()
        return self._update(op, node.args[0], module.type(dtype), pointer, *values)

    def _update(self, op: str, memory: Node, type: str, pointer: str, *values: str) -> str:
        # A compare-exchange has a second value, and a second ordering for when it fails.
        orderings = [self._module.constant(_RELAXED)] * len(values)
        return self._module.compute(f"Atomic{op}", type, pointer, self._scope(memory), *orderings, *values)

    def _packed(self, memory: Node, offset: str, index: DType, values: list[str]) -> str | None:
        """Access a narrow element as a field of a word, whose other fields other threads may be writing."""
        module, bits = self._module, memory.dtype.bits
        word = module.type(uint32)
        pointer = self._element(memory, self._divide(offset, index, 32 // bits), uint32)
        start = module.compute("IMul", word, self._convert(offset, index, uint32), module.constant(bits))
        field = (module.compute("BitwiseAnd", word, start, module.constant(31)), module.constant(bits))
        if not values:
            op = "BitFieldSExtract" if memory.dtype.category == "int" else "BitFieldUExtract"
            return module.compute(op, word, module.compute("Load", word, pointer, *self.visible(memory)), *field)
        if memory.op == "local":
            old = module.compute("Load", word, pointer)
            module.do("Store", pointer, module.compute("BitFieldInsert", word, old, values[0], *field))
            return None
        for op, others in (("And", -1), ("Or", 0)):
            operand = module.compute("BitFieldInsert", word, module.constant(others), values[0], *field)
            self._update(op, memory, word, pointer, operand)
        return None


def _shared_starts(kernel: Kernel) -> dict[Node, int]:
    """The byte at which each shared array starts. All blocks in shared memory overlay the same bytes."""
    starts, end = {}, 0
    for array in kernel.arrays:
        if array.op == "shared":
            starts[array] = end
            end += -(-array.attr * array.dtype.itemsize // 16) * 16
    return starts


def _written_across_barriers(kernel: Kernel) -> set[Node]:
    """The writable buffers that may be accessed on both sides of a barrier."""
    seen: set[Node] = set()
    before: set[Node] = set()
    across: set[Node] = set()

    def scan(block: Block) -> None:
        for node in block:
            if node.op == "barrier":
                before.update(seen)
            elif node.args and node.args[0].op in opcodes.MEMORIES:
                seen.add(node.args[0])
                if node.args[0] in before:
                    across.add(node.args[0])
            for inner in node.blocks:
                scan(inner)
            if node.op == "loop" and any(each.op == "barrier" for each in walk(node.blocks[0])):
                across.update(arg for each in walk(node.blocks[0]) for arg in each.args[:1])

    scan(kernel.body)
    return {buffer for buffer in kernel.buffers if buffer.attr == "write" and buffer in across}
