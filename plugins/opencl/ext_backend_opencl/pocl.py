"""How to get correct and quick builds from PoCL, the usual driver for CPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ext.compiler import opcodes

PLATFORM = "Portable Computing Language"
# In characters. A longer kernel takes several seconds to optimise, though it would then run many times faster.
_LONGEST_OPTIMISED = 150_000


def builds(source: str, driver_version: str) -> Iterator[tuple[str, str]]:
    """The texts and extra flags to try in turn."""
    # PoCL's vectoriser gives wrong sums between barriers, and takes many seconds over them.
    flags = " -cl-opt-disable" if "barrier(" in source or len(source) > _LONGEST_OPTIMISED else ""
    # Parsing the 18,000 lines that declare the built-ins is most of a build. Their include guard skips them.
    if re.match(r"3\.1\b", driver_version):
        called = sorted(set(re.findall(r"(\w+)\(", source)))
        lines = [f"__attribute__((overloadable)) {each};" for name in called for each in _overloads(name)]
        yield "\n".join([*lines, source]), flags + " -D_OPENCL_H_"
    yield source, flags


_FLOAT_OPERANDS = {
    **dict.fromkeys(opcodes.MATHS_UNARY | {"sqrt", "floor", "ceil", "trunc", "rint", "fabs"}, 1),
    **dict.fromkeys(opcodes.MATHS_BINARY | {"copysign"}, 2),
    "fma": 3,
}
_PURE = "__attribute__((const))"
_OTHERS = {
    "get_group_id": f"{_PURE} size_t get_group_id(uint)",
    "get_local_id": f"{_PURE} size_t get_local_id(uint)",
    "barrier": "__attribute__((convergent)) void barrier(cl_mem_fence_flags)",
    "vload_half": "__attribute__((pure)) float vload_half(size_t, const private half*)",
    "vstore_half_rte": "void vstore_half_rte(float, size_t, private half*)",
}


def _overloads(name: str) -> list[str]:
    """The scalar forms of a built-in that the printer uses; none for any other name."""
    if name in _FLOAT_OPERANDS:
        return [f"{_PURE} {t} {name}({', '.join([t] * _FLOAT_OPERANDS[name])})" for t in ("float", "double")]
    if name in ("popcount", "clz"):
        return [f"{_PURE} {t} {name}({t})" for t in ("int", "uint", "long", "ulong")]
    if name == "select":
        return [f"{_PURE} {t} select({t}, {t}, int)" for t in ("int", "uint", "float")]
    if name.startswith(("atomic_", "atom_")):
        return [
            f"{t} {name}(volatile {space} {t}*{f', {t}' * (1 + name.endswith('cmpxchg'))})"
            for t in (("int", "uint") if name.startswith("atomic_") else ("long", "ulong"))
            for space in ("global", "local")
        ]
    return [_OTHERS[name]] if name in _OTHERS else []
