"""The processors that code can be generated for, and what each does in one instruction."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    """A processor, in LLVM's names. `features` is a list such as "+avx2,-avx512f"."""

    #: "x86_64", "aarch64", ...
    architecture: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        """Whether a feature is switched on."""
        return f"+{feature}," in f"{self.features},"

    @property
    def vector_bytes(self) -> int:
        """The size of a vector register."""
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.has("avx512bw") or self.architecture == "aarch64" else 16

    @property
    def converts_halves(self) -> bool:
        """Without such instructions LLVM calls a helper, which the process may not have."""
        return self.has("f16c") or self.architecture == "aarch64"

    @property
    def gathers_slowly(self) -> bool:
        """AMD's gathers and scatters are microcode, and lose to plain accesses."""
        return self.cpu.startswith("znver")

    @property
    def byte_dots(self) -> tuple[str, ...]:
        """The kinds of `dot4` that take it a few instructions."""
        narrow = [f"uint{bits}" for bits in range(1, 8)]
        if self.has("dotprod") or self.cpu.startswith("apple-m"):  # macOS may tell only the name
            return (*narrow, "int8")
        return (*narrow, *["uint8"] * self.has_vnni) if self.has("avx2") else ()

    @property
    def has_vnni(self) -> bool:
        """Whether one x86 instruction does a `dot4` of whole registers."""
        return self.has("avx512vnni") or (self.vector_bytes == 32 and self.has("avxvnni"))

    @property
    def has_amx(self) -> bool:
        """Whether it has the tile instructions for bytes, and vectors as wide as a tile's row."""
        return self.has("amx-tile") and self.has("amx-int8") and self.vector_bytes == 64

    def masks(self, bits: int) -> bool:
        """Whether it loads and stores consecutive elements of this size under a mask."""
        return self.has("avx512bw") or (self.has("avx2") and bits >= 32)

    def gathers(self, bits: int) -> bool:
        """Whether it gathers and scatters elements of this size under a mask."""
        return self.has("avx512bw") and bits >= 32


_AVX2 = "+avx2,+fma,+f16c"

NAMED = {
    "haswell": Target("x86_64", "haswell", _AVX2),
    "skylake-avx512": Target("x86_64", "skylake-avx512", f"{_AVX2},+avx512f,+avx512bw"),
    "x86-64-v2": Target("x86_64", "x86-64-v2", "+sse4.2"),
    "aarch64": Target("aarch64", "generic", "+neon"),
}
