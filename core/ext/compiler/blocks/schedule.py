"""Chooses tile sizes, the number of threads and the number of pipeline stages.

The choice depends on the device, and on what the kernel does with each dim. It never depends on the length of a tiled
axis, so one compilation serves every length.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ext.compiler.blocks import ir, resources
from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.gpu.copies import is_copyable
from ext.compiler.blocks.gpu.loops import across_blocks, is_hot
from ext.compiler.blocks.gpu.planes import stage_bytes
from ext.compiler.blocks.ir import Dim, Schedule, shape_of
from ext.compiler.blocks.linear import power_above
from ext.compiler.blocks.products import THIN, Thin, by_outer_products, decoded_run, is_held
from ext.compiler.blocks.thin import Stream
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.ir import Node, walk
from ext.compiler.properties import MatrixInstruction, Properties
from ext.errors import InvalidArgument, ResourceLimit

_REGISTER_FILE = 1 << 16  # 32-bit registers that one group can count on
_OTHER_REGISTERS = 40  # for each thread's addresses and temporaries
_MOST_VALUES = 512  # for each thread, spills included; beyond this a vendor's compiler takes minutes
_BARRIER_BYTES = 1024
_MOST_RESIDENT = 4
_MOST_STAGES = 6
_PLAIN = frozenset({"load", "iota", "add", "arrange", "get", "set", "dot"})


class Choice(NamedTuple):
    """A complete schedule. `steps` has each dim's tile size, and the chunk size of each long whole axis."""

    steps: dict[Dim, int]
    threads: int
    stages: int
    #: Occupancy: how many groups should fit on an SM.
    resident: int = 1
    #: Whether only the resident groups are launched, and each loops over many blocks.
    persistent: bool = False


def subgroup_width(properties: Properties) -> int:
    """The threads that count as one subgroup of a schedule."""
    return properties.subgroup_size if properties.subgroup_size > 1 else 32


class Scheduler:
    """Yields choices, from the best to the smallest. All of them keep what the user chose."""

    def __init__(self, analysis: Analysis, schedule: Schedule, properties: Properties) -> None:
        self._analysis, self._schedule, self._properties = analysis, schedule, properties
        self._name, self._cpu = analysis.program.name, properties.kind == "cpu"
        self._dots = [node for node in analysis.nodes if node.op == "dot"]
        self._thin = bool(self._dots) and all(isinstance(dot.attr, Thin) for dot in self._dots)
        self._units = any(isinstance(dot.attr, MatrixInstruction) for dot in self._dots)
        dims, given = analysis.program.dims(), dict(schedule.sizes)
        self._given = {dim: given[dim.name] for dim in dims if dim.site and dim.name in given}
        for dim, size in self._given.items():
            if dim.size not in (None, size):
                raise InvalidArgument(
                    f"{self._name}: the schedule has {dim}={size}, but the kernel fixes size={dim.size}"
                )
        self._free = [dim for dim in dims if dim.size is None and dim not in self._given]
        sorted_dims = {shape_of(node)[node.attr] for node in analysis.nodes if node.op == "sort"}
        self._warpgroups = self._units and "wgmma" in properties.intrinsics
        hot = [node for loop in filter(is_hot, analysis.nodes) for node in walk(loop.blocks[0]) if shape_of(node)]
        #: Whether its inner loops do nothing but load and multiply.
        self._plain = bool(hot) and all(node.op in _PLAIN for node in hot)
        tiling = self._tiling(dict.fromkeys(self._free, 64) | self._given)
        self._plain &= all(is_copyable(node, tiling, properties) for node in hot if node.op == "load")
        operands = analysis.cone((arg for dot in self._dots for arg in dot.args[:2]), lambda node: True)
        self._chained = any(node.op == "dot" for node in operands)
        self._wholes = [dim for dim in dims if dim.extent and dim is not ir.ONE and dim not in sorted_dims]

    def _tiling(self, steps: dict[Dim, int]) -> Tiling:
        return Tiling(self._analysis, steps)

    def start(self) -> Choice:
        """The choice for a device with no limits."""
        return Choice(self._grown(self._given | (self._for_products() if self._dots else {})), 1, 1)

    def __iter__(self) -> Iterator[Choice]:
        steps = self.start().steps
        if self._warpgroups and self._chained:
            # One group's matmuls overlap another's elementwise work. Small groups also have shorter prologues and
            # epilogues.
            small = steps | {dim: min(steps[dim], 64) for dim in self._free}
            choice, excess = self._completed(small)
            steps = small if choice.resident > 1 and not any(excess) else steps
        while True:
            choice, excess = self._completed(steps)
            smaller = self._smaller(steps, excess)
            if not any(excess) or smaller is None:
                self._refuse_huge(choice)
                if self._pays_to_persist(choice):
                    yield choice._replace(persistent=True)
                yield choice
                copied = smaller is not None and "async_copy" in self._properties.intrinsics
                fewer = () if self._schedule.stages else range(choice.stages - 1, int(copied), -1)
                yield from (choice._replace(stages=stages) for stages in fewer)
            if smaller is None:
                return
            steps = smaller

    # Where to start

    def _for_products(self) -> dict[Dim, int]:
        """Tile sizes for matmuls: large enough that each loaded element is reused many times."""
        triples = [(*shape_of(dot), shape_of(dot.args[0])[1]) for dot in self._dots]
        steps = {dim: 128 for dim in self._wholes if (dim.size or 0) > ir.SHORT_AXIS}
        for dim in self._free:
            own = [(dot, triple) for dot, triple in zip(self._dots, triples) if dim in triple]
            summed_only = all(dim not in triple[:2] for _, triple in own)
            if not own:
                continue
            if any(triple.count(dim) > 1 for _, triple in own):  # the work grows with the square of its size
                steps[dim] = 64
            elif self._thin:
                steps[dim] = self._thin_depth(own[0][0]) if summed_only else 32
            elif self._cpu:
                steps[dim] = 256 if len(triples) == 1 else 128
            elif self._units:
                steps[dim] = max(128 // min(dot.args[0].dtype.itemsize for dot, _ in own), 32) if summed_only else 128
            else:
                steps[dim] = 32 if summed_only else 64
        if self._warpgroups and self._plain and len(triples) == 1:
            (rows, columns, _), parallel = triples[0], self._analysis.program.grid.attr
            if rows in self._free and columns in self._free and rows in parallel and columns not in parallel:
                steps |= {rows: 64, columns: 256}  # the same work in each step, for twice the blocks
        elif (
            self._warpgroups
            and len(triples) == 1
            and is_held(self._dots[0], tiling := self._tiling(steps | self._given), self._properties)
        ):
            # Threads recompute the left operand for each block of columns, and decode it in long runs.
            (_, columns, summed), decoded = triples[0], decoded_run(self._dots[0], tiling, self._properties)
            steps |= {
                dim: size for dim, size in ((columns, 256), (summed, 128 if decoded else 64)) if dim in self._free
            }
        return steps

    def _thin_depth(self, dot: Node) -> int:
        """A thin matmul's k. A GPU keeps 64 to 128 bytes in flight a thread. A CPU keeps the short operand in cache."""
        stream = Stream(self._tiling(dict.fromkeys(self._free, 1024) | self._given), dot)
        if self._cpu:
            return 16384 // power_above(self._given.get(stream.few) or stream.few.size or 1)
        fewer = min(max(32 // power_above(self._given.get(stream.rows) or stream.rows.size or 32), 1), 8)
        many = "tma" in self._properties.intrinsics and (self._given.get(stream.few) or stream.few.size or 1) > THIN
        return max((64 if stream.port.raw else 16 if many else 32) * stream.pattern.width, 256) * fewer

    def _grown(self, steps: dict[Dim, int]) -> dict[Dim, int]:
        """Double the other dims until there is enough work: first the contiguous one, and then all evenly."""
        free = [dim for dim in self._free if dim not in steps]
        steps = steps | dict.fromkeys(free, 1)
        tiling, accesses = self._tiling(steps), [node for node in self._analysis.nodes if node.op in ir.ACCESSES]
        patterns = ((shape_of(node), tiling.pattern(node).axis) for node in accesses)
        runs = {shape[axis] for shape, axis in patterns if axis is not None and len(shape) > 1}
        target = max(4096 if self._cpu else 2048, resources.largest_tile(tiling))
        parallel, narrow = self._analysis.program.grid.attr, set[Dim]()
        if not self._cpu and runs <= set(parallel) and not set(free) <= set(parallel):
            # A loop goes down the columns. Narrow tiles give many blocks, and tall ones keep many loads in flight.
            narrow, target = runs, max(target, 4096)
        while free:
            dim = min(reversed(free), key=lambda each: steps[each] / (64 if each in runs else 1))
            larger = steps | {dim: 2 * steps[dim]}
            if resources.largest_tile(self._tiling(larger)) > target or larger[dim] > (64 if dim in narrow else target):
                free.remove(dim)
            else:
                steps = larger
        return steps

    # Resources

    def _threads(self, tiling: Tiling) -> int:
        properties = self._properties
        if self._cpu:
            return 1
        if self._schedule.subgroups:
            threads = self._schedule.subgroups * subgroup_width(properties)
            if threads > properties.max_group_size:
                raise ResourceLimit.over(self._name, "threads in a group", threads, properties.max_group_size)
            return threads
        if self._dots:
            short = self._units and all(tiling.size(shape_of(dot)[0]) <= 64 for dot in self._dots)
            short |= self._warpgroups and self._plain
            if "async_copy" in properties.intrinsics and not (self._units or self._thin):
                # With no tensor cores, a larger register tile makes fewer reads of shared memory for each multiply-add.
                short = not any(by_outer_products(dot, tiling) for dot in self._dots)
            wanted = 128 if short and resources.registers(tiling, properties) <= 128 * self._budget(128) else 256
        else:
            largest = resources.largest_tile(tiling)
            wanted = min(max(power_above(largest // (40 if largest <= 16384 else 32)), 128), 1024)
            if self._wholes and all(tiling.step(dim) == 1 for dim in self._free):  # more threads, rather than chunks
                words = resources.registers(tiling, properties)
                wanted = next((n for n in (128, 256, 512) if n >= wanted and words <= n * self._budget(n)), wanted)
        return min(max(wanted, properties.subgroup_size), power_above(properties.max_group_size + 1) // 2)

    def _budget(self, threads: int) -> int:
        """The values that each thread can keep in registers."""
        if self._cpu:
            return min(self._properties.max_shared_bytes // 16, 1 << 16)
        most = (
            255 - _OTHER_REGISTERS if self._units and "mma" in self._properties.intrinsics else 96 if self._dots else 64
        )
        return max(min(most, _REGISTER_FILE // threads - _OTHER_REGISTERS), 32)

    def _completed(self, steps: dict[Dim, int]) -> tuple[Choice, tuple[int, int]]:
        """The choice for some sizes, and by how much it exceeds the registers and the shared memory."""
        tiling, properties = self._tiling(steps), self._properties
        threads, words = self._threads(tiling), resources.registers(tiling, properties)
        spilled = max(words - threads * self._budget(threads), 0)
        if self._cpu:
            return Choice(steps, 1, 1), (spilled, 0)
        room = properties.max_shared_bytes - _BARRIER_BYTES * bool(properties.intrinsics)
        if self._thin and (streaming := self._streaming(tiling, threads, room)):
            return Choice(steps, threads, *streaming), (spilled, 0)
        outer = any(by_outer_products(dot, tiling) for dot in self._dots)
        if "async_copy" not in properties.intrinsics or not self._dots or self._thin or outer:
            lean = self._thin or (outer and len(self._dots) == 1 and resources.largest_tile(tiling) <= 64 * threads)
            single, double = (resources.shared_bytes(tiling, properties, stages) for stages in (1, 2))
            twice = "async_copy" not in properties.intrinsics and single < double <= room and self._schedule.stages != 1
            over = max(single - room, 0)
            return Choice(steps, threads, 1 + twice, max(512 // threads, 1) if lean else 1), (spilled, over)
        options = [self._schedule.stages] if self._schedule.stages else [4, 3, 2]
        sizes = {stages: resources.shared_bytes(tiling, properties, stages) for stages in options}
        each = words // threads + _OTHER_REGISTERS + (8 if self._chained else 4)
        by_registers = min(_REGISTER_FILE // (threads * min(each, 256)), _MOST_RESIDENT)

        def resident(stages: int) -> int:
            return min((room + 2 * _BARRIER_BYTES) // (sizes[stages] + 2 * _BARRIER_BYTES), max(by_registers, 1))

        # Occupancy hides more latency than stages do, but an asynchronous matmul holds one stage past its iteration.
        deep = [stages for stages in options if (stages > 2 or self._chained) and resident(stages)]
        stages = max(deep, key=resident, default=options[-1])
        return Choice(steps, threads, stages, max(resident(stages), 1)), (spilled, max(sizes[stages] - room, 0))

    def _streaming(self, tiling: Tiling, threads: int, room: int) -> tuple[int, int] | None:
        """The stages and resident groups of thin matmuls whose long operands can go through shared memory.

        Two groups should fit an SM with room to spare, so that the next kernel's can start their copies early.
        """
        loops = filter(is_hot, self._analysis.nodes)
        size = max((stage_bytes(loop, tiling, self._properties) for loop in loops), default=0)
        if not size:
            return None
        half, roomy = (room // 2 - _BARRIER_BYTES) // size, room * 45 // 100 // size
        stages = self._schedule.stages or min(max(roomy, 3) if half >= 3 else min(room // size, 4), _MOST_STAGES)
        if stages < 2 or stages * size > room:
            return None
        return stages, max(min(room // (stages * size + _BARRIER_BYTES), 512 // threads), 1)

    def _pays_to_persist(self, choice: Choice) -> bool:
        """Whether to use persistent groups.

        A group that is alone on its SM cannot hide the wait for its first tiles.
        """
        alone = self._warpgroups and choice.resident == 1 and choice.stages > 1
        return alone and across_blocks(self._tiling(choice.steps), self._properties) is not None

    def _refuse_huge(self, choice: Choice) -> None:
        each = resources.registers(self._tiling(choice.steps), self._properties) // choice.threads
        if not self._cpu and each > _MOST_VALUES:
            raise ResourceLimit.over(self._name, "registers for each thread", each, _MOST_VALUES)

    # Shrinking

    def _smaller(self, steps: dict[Dim, int], excess: tuple[int, int]) -> dict[Dim, int] | None:
        """The next sizes to try: the first halving that reduces the excess.

        With no estimated excess, the first halving.
        """
        for dim, size in self._halvings(steps):
            after = self._completed(smaller := steps | {dim: size})[1]
            if not any(excess) or any(new < old for new, old in zip(after, excess)):
                return smaller
        return None

    def _halvings(self, steps: dict[Dim, int]) -> Iterator[tuple[Dim, int]]:
        parallel = self._analysis.program.grid.attr
        pieces = sorted(self._free, key=lambda dim: (-steps[dim], dim in parallel))
        for floor in (64, 16):
            yield from ((dim, steps[dim] // 2) for dim in pieces if steps[dim] > floor)
        sizes = {dim: steps.get(dim) or power_above(dim.size or 1) for dim in self._wholes}
        multiplied = {dim for dot in self._dots for arg in dot.args for dim in shape_of(arg)}
        yield from ((dim, steps[dim] // 2) for dim in pieces if steps[dim] > 1 and dim not in multiplied)
        for dim in sorted(sizes, key=lambda each: -sizes[each]):
            if sizes[dim] > (32 if dim in multiplied else 1):
                yield dim, min(sizes[dim] // 2, 4096)
        yield from ((dim, steps[dim] // 2) for dim in pieces if steps[dim] > 1)
