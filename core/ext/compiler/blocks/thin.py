"""What thin matmuls (GEMV) share on every device: their operands, and reading the long one a run at a time."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.products import holds, streamed
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import cast
from ext.compiler.ir import Node
from ext.compiler.runs import Run


class Stream:
    """The long operand of a thin matmul. It is a load that is contiguous along k."""

    def __init__(self, tiling: Tiling, dot: Node) -> None:
        self.side: int = dot.attr.side
        found = streamed(dot.args[self.side])
        assert found
        self.load, self.rounding = found
        self.port, self.pattern = tiling.analysis.port(self.load), tiling.pattern(self.load)
        #: The load's summed axis, and the dims of its rows, of the other operand's, and of the sum.
        self.axis = self.pattern.axis or 0
        self.rows, self.few = shape_of(dot)[self.side], shape_of(dot)[1 - self.side]
        self.summed = shape_of(self.load)[self.axis]

    @property
    def rounds(self) -> bool:
        """Whether the kernel's cast changes the values."""
        return self.rounding is not None and not holds(self.rounding, self.load.dtype)

    def run(self, index: Sequence[Node], width: int, rounded: bool = True) -> Run:
        """`width` values from an index on."""
        run = self.port.run(index, self.pattern.unit if width > 1 else None, width, self.load.dtype)
        if self.rounding and self.rounds and rounded:
            return Run(cast(run.value(self.load.dtype), self.rounding))
        return run
