"""The C++ that CUDA and HIP have in common. It includes no header."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import ext
from ext.compiler import ENTRY_POINT, CPrinter, Kernel, Node, c_maths, walk
from ext.compiler.alignment import constant_apart

#: Shared memory beyond this must be asked for at launch.
STATIC_SHARED_BYTES = 48 * 1024

NATIVE = frozenset({*c_maths("f"), "rsqrt", "from_half", "to_half", "atomic_add", "shared_words"})


def dynamic_shared_bytes(kernel: Kernel) -> int:
    """The shared memory that a launch must ask for."""
    needed = kernel.array_bytes("shared")
    return needed if needed > STATIC_SHARED_BYTES else 0


def _atomics() -> dict[str, str]:
    names = {
        "add": "Add",
        "min": "Min",
        "max": "Max",
        "and": "And",
        "or": "Or",
        "xor": "Xor",
        "exchange": "Exch",
    }
    found = {f"atomic_{op}": f"atomic{name}(&{{0}}[{{1}}], {{2}})" for op, name in names.items()}
    found["atomic_compare_exchange"] = "atomicCAS(({type}*)&{0}[{1}], {3}, {2})"
    # The 64-bit forms that do not depend on the sign exist only as unsigned.
    word = "unsigned long long"
    for op in ("add", "and", "or", "xor", "exchange"):
        found[f"atomic_{op}.int64"] = f"(long long)atomic{names[op]}(({word}*)&{{0}}[{{1}}], ({word}){{2}})"
    found["atomic_compare_exchange.int64"] = (
        f"(long long)atomicCAS(({word}*)&{{0}}[{{1}}], ({word}){{3}}, ({word}){{2}})"
    )
    return found


class GpuPrinter(CPrinter):
    """A dialect adds `shuffle`, `from_half` and `to_half`, and defines in `prelude` what they call."""

    prelude: ClassVar[str] = ""
    #: The alignment of the first shared array, in bytes.
    shared_alignment = 16
    templates: ClassVar[Mapping[str, str]] = {
        **CPrinter.templates,
        **_atomics(),
        "local_index": "(int)threadIdx.x",
        "barrier": "__syncthreads()",
        "rsqrt.float32": "rsqrtf({0})",
        "rsqrt.float64": "rsqrt({0})",
        "read_words": "*(const {type}*)({0} + {1})",
        "write_words": "*({type}*)({0} + {1}) = {2}",
        **{f"popcount.{name}": "__popc({0})" for name in ("int32", "uint32")},
        **{f"popcount.{name}": "__popcll({0})" for name in ("int64", "uint64")},
        **{f"clz.{name}": "__clz({0})" for name in ("int32", "uint32")},
        **{f"clz.{name}": "__clzll({0})" for name in ("int64", "uint64")},
    }

    def access(self, node: Node) -> str:
        """Add constant offsets to a shared pointer instead of its index, which may wrap.

        They then become immediates.
        """
        memory, offset, _, *values = node.args
        if memory.op != "shared" or node.op == "atomic":
            return super().access(node)
        offset, added = constant_apart(offset)
        value = values[0] if values else node
        texts = [f"({self.value(memory)} + {added})", *map(self.value, (offset, *values))]
        return self.fill(node.op, value.dtype, value, texts, space=self.spaces.get(memory.op, ""))

    def expression(self, node: Node) -> str:
        return f"blockIdx.{'xyz'[node.attr]}" if node.op == "hardware_group" else super().expression(node)

    def vector(self, lanes: list[str]) -> str:
        return f"uint{len(lanes)}{{{', '.join(lanes)}}}"

    def bitcast(self, text: str, source: ext.DType, target: ext.DType) -> str:
        if source.bits == 64:
            call = f"__longlong_as_double((long long){text})" if target.is_float else f"__double_as_longlong({text})"
        else:
            call = f"__int_as_float((int){text})" if target.is_float else f"__float_as_int({text})"
        return call if target.is_float else self.cast(call, source, target)

    def program(self, group_size: int) -> str:
        """The whole translation unit."""
        # `restrict` would let the compiler keep a value in a register while another thread changes it.
        cooperative = any(node.op in ("barrier", "atomic", "shuffle") for node in walk(self.kernel.body))
        parameters = [
            f"const {self.type(buffer)}* __restrict__ b{i}"
            if buffer.attr == "read"
            else f"{self.type(buffer)}*{'' if cooperative else ' __restrict__'} b{i}"
            for i, buffer in enumerate(self.kernel.buffers)
        ]
        head = f'extern "C" __global__ void __launch_bounds__({self.launch_bounds(group_size)}) {ENTRY_POINT}('
        signature = head + ", ".join([*parameters, self.parameter_block()]) + ") {"
        return "\n".join(
            [
                self.prelude,
                self.parameter_struct(),
                signature,
                *self.indent(self._shared()),
                self.body(),
                "}",
                "",
            ]
        )

    def launch_bounds(self, group_size: int) -> str:
        """The kernel's `__launch_bounds__`."""
        return str(group_size)

    def parameter_block(self) -> str:
        """The kernel's last parameter."""
        return "const Params p"

    def _shared(self) -> list[str]:
        aligned = f"__shared__ __attribute__((aligned({self.shared_alignment})))"
        if not dynamic_shared_bytes(self.kernel):
            others = "__shared__ __attribute__((aligned(16)))"
            return [f"{others if k else aligned} {self.declare_array(a)}" for k, a in enumerate(self.shared_arrays())]
        lines, offset = [f"extern {aligned} unsigned char pool[];"], 0
        for array in self.shared_arrays():
            lines.append(f"{self.type(array)}* {self.value(array)} = ({self.type(array)}*)(pool + {offset});")
            offset += -(-array.attr * array.dtype.itemsize // 16) * 16
        return lines
