"""The backward kernel of a thread kernel. Each thread reruns its own code, and then transposes it.

A load becomes an addition to its memory's gradient. A store reads that gradient, and zeroes it. Both are atomic, unless
the index shows that only one thread touches the element.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import attrs

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import ACCESSES, WRITES
from ext.compiler.build import (
    assign,
    cast,
    const,
    counting,
    emit,
    get,
    if_,
    into,
    lane,
    pack,
    reduce,
    splat,
    var,
    where,
)
from ext.compiler.derivatives import checkpoints, dataflow, footprints
from ext.compiler.derivatives.checkpoints import Slots
from ext.compiler.derivatives.control import Copier
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import Temp, Tensors, index_of, refusal, written_value
from ext.compiler.derivatives.reverse import Derivation, Reverse, State, words_of
from ext.compiler.ir import Block, Kernel, Node, walk
from ext.compiler.passes.simplify import Folder, folded
from ext.compiler.properties import Properties
from ext.compiler.uniformity import Uniformity, ValueScope
from ext.dtypes import DType

_MOST_SPREAD = 32  # up to this many elements, each thread gets its own copy of a tensor's gradient
_LANES, _MOST_IN_LANES = 32, 1 << 18  # copies of a gradient, and the most elements of each
_MOST_SLOTS, _UNIFORM_SLOTS = 32, 4
_AGAIN = "a loop's iteration is being run again"
_NOWHERE = Temp("scratch", None)  # nothing reads it, so writes to it are pruned
_LOST = Temp("scratch", None)  # a placeholder for values that have been overwritten


@attrs.frozen
class LaunchShape:
    """A launch's shape, as `Kernel` has it."""

    extents: tuple[Node, ...]
    group: tuple[int, ...] | None
    index: DType
    properties: Properties

    @property
    def group_size(self) -> int:
        """Threads in a group."""
        return math.prod(self.group or ())

    def last_id(self) -> Node:
        """Emit the thread's position along the last axis, in a launch without groups."""
        return emit("thread_id", dtype=self.index, attr=len(self.extents) - 1)

    def local(self) -> Node:
        """Emit the thread's position in its group."""
        return cast(emit("local_index", dtype=dtypes.int32), self.index)


class _Merger(Folder):
    """Merges loads of the tensors that the source launch does not write, whichever buffers a derived launch writes."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors = tensors

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op != "load":
            return super().rule(old, args)
        memory = self._tensors.of(old)
        steady = isinstance(memory, int) and memory not in self._tensors.written
        return (folded(old, args) or self.merged(old, args)) if steady else None


def simplified(body: Block, tensors: Tensors) -> Block:
    """A copy of a kernel's body, with equal instructions merged."""
    with into([]) as result:
        _Merger(tensors).block(body)
    return result


def derive(body: Block, tensors: Tensors, varying: Collection[int], threads: LaunchShape, facts: Facts) -> Derivation:
    """The gradient of a launch for some of its tensors."""
    body = simplified(body, tensors)
    return _Threads(body, tensors, dataflow.active_in(body, tensors, varying), threads, varying, facts).run()


class _Gradient(NamedTuple):
    """Where the gradient of a tensor is. `private` says that no two threads touch one element."""

    temp: Temp
    private: bool


def _is_small(*shape: int) -> bool:
    return math.prod(shape) <= _MOST_IN_LANES


def _flat(memory: Node, index: DType) -> Node:
    return Node("view", memory.dtype, args=(memory, *(const(n, index) for n in (0, memory.attr, 1))), attr=True)


def _load(view: Node, *index: Node, width: int = 1) -> Node:
    return emit("load", view, *index, dtype=view.dtype, width=width, attr=True)


class _Threads(Reverse):
    def __init__(
        self,
        body: Block,
        tensors: Tensors,
        active: set[Any],
        threads: LaunchShape,
        varying: Collection[int],
        facts: Facts,
    ) -> None:
        self._threads, self._varying, self._facts = threads, varying, facts
        self._sites: dict[Any, list[Node]] = defaultdict(list)
        for node in walk(body):
            if node.op in ACCESSES:
                self._sites[tensors.of(node)].append(node)
        #: The tensors whose loads may see the launch's own writes.
        self._copies: dict[int, Temp] = {}
        #: The loads whose elements may be overwritten later. One that reads each element once can save its values here.
        self._overwritten: dict[Node, Temp | None] = {}
        before = CodeStructure(body)
        for k in sorted(tensors.written):
            self._follow_writes(k, before)
        levels = Uniformity(Kernel("", (), (), threads.extents, threads.group, threads.index, body))
        #: The loads at which neighbouring threads read one element.
        loads = (node for node in before.nodes if node.op == "load")
        self._common = {load for load in loads if all(levels.of(each) < ValueScope.THREAD for each in index_of(load))}
        self._lanes: dict[int, Temp] = {}
        super().__init__(body, tensors, active, threads.index)
        self._gradients: dict[int, _Gradient] = {}
        self._arrays: dict[Node, Node] = {}
        self._spread: dict[int, dict[tuple[int, ...], Node]] = {}
        self._start: Block = []
        self._cleared: set[Node] = set()

    def _follow_writes(self, k: int, structure: CodeStructure) -> None:
        sites, threads = self._sites[k], self._threads
        talks = any(node.op == "barrier" for node in structure.nodes)
        alone = not (sites and talks) or footprints.is_private(sites, threads.group, len(threads.extents))
        may_follow = partial(footprints.may_follow, structure=structure, alone=alone)
        writes = [site for site in sites if site.op != "load"]
        for load in (site for site in sites if site.op == "load"):
            if any(may_follow(load, write) for write in writes):
                self._copies.setdefault(k, Temp("copy", None, k))
            if any(may_follow(write, load) for write in writes):
                self._overwritten[load] = None if may_follow(load, load) else Temp("scratch", None, k)

    def run(self) -> Derivation:
        """Derive the backward kernel."""
        for k in range(len(self.tensors.arrays)):
            if k in self.active:
                self._place_gradient(k)
        with into([]) as body:
            emit("slot", blocks=(self._start,))
            self.sweep(self.body, Copier())
            spread = [self._leave(k, sums) for k, sums in self._spread.items()] + list(self._lanes.values())
        if any(memory.op == "shared" for memory in self._cleared):
            self._start.append(Node("barrier"))
        results = {*spread, *(each.temp for each in self._gradients.values())}
        dataflow.pruned(
            body, self.tensors, lambda node: node.op == "barrier" or dataflow.target_of(node, self.tensors) in results
        )
        for node in walk(body):
            if node.op == "load" and self.tensors.of(node) is _LOST:
                problem = "the gradient needs each value that this loop reads from an element which it overwrites"
                raise refusal(node, problem, "keep them in a variable or a kl.local")
            for arg in node.args:
                if arg.op == "atomic" and self.tensors.of(arg) not in self.sinks:
                    problem = "the gradient needs the value that this atomic returned, which differs from run to run"
                    raise refusal(arg, problem, "store it in one kernel and use it in the next")
        used = {self.tensors.of(node) for node in walk(body) if node.op in ACCESSES}
        temps = [each.temp for each in self._gradients.values()] + spread
        temps += (each for each in (*self._copies.values(), *self._overwritten.values()) if each and each in used)
        changed = {temp.tensor for temp in temps if temp.result}
        passing = frozenset(k for k in self._varying if k in self.tensors.written and k not in changed)
        return Derivation([], [body], temps, passing)

    # Where gradients are

    def _place_gradient(self, k: int) -> None:
        sites, dtype = self._sites[k], self.tensors.arrays[k].dtype
        if k not in self.tensors.written:
            sites = [site for site in sites if site in self.active]
            fixed = [site for site in sites if footprints.corner(site) is not None]
            if fixed and not dtype.is_complex and math.prod(footprints.box(fixed)) <= _MOST_SPREAD:
                with into(self._start):
                    places = itertools.product(*map(range, footprints.box(fixed)))
                    self._spread[k] = {place: emit("var", dtype=dtypes.widened(dtype)) for place in places}
                self.sinks.update(self._spread[k].values())
                sites = [site for site in sites if site not in fixed]
            if self._takes_lanes(k, sites):
                shape = (*self.tensors.arrays[k].shape, const(_LANES, self.index))
                self._lanes[k] = Temp("spread", dtypes.widened(dtype), k, shape, zeroed=True, result=True)
                self.sinks.add(self._lanes[k])
                sites = [site for site in sites if site not in self._common]
            temp = Temp("share", dtypes.widened(dtype), k, zeroed=True, result=True)
            changes = [*sites]
        else:
            stores = [site for site in sites if site.op == "store"]
            changes = [site for site in sites if site.op == "load" and site in self.active]
            once = not stores or (
                k not in self._varying
                and footprints.is_private(sites, self._threads.group, len(self._threads.extents))
                and not any(each.op == "loop" for store in stores for each in self.structure.around(store))
                and all(footprints.are_apart(a, b, (), self.structure) for a, b in itertools.combinations(sites, 2))
            )
            changes += [] if once else stores
            temp = Temp("seed", dtypes.widened(dtype) if changes else None, k, result=bool(changes))
        if sites:
            self._gradients[k] = _Gradient(
                temp, footprints.is_private(sites, self._threads.group, len(self._threads.extents))
            )
            self.sinks.update([temp] if changes else [])

    def _takes_lanes(self, k: int, sites: Sequence[Node]) -> bool:
        """On a GPU, atomics on one address serialise.

        So if neighbours read one element, each lane gets its own copy.
        """
        array = self.tensors.arrays[k]
        if self._threads.properties.kind != "gpu" or array.dtype.is_complex or self._common.isdisjoint(sites):
            return False
        return bool(self._facts.ask(_is_small, *array.shape))

    def _leave(self, k: int, sums: dict[tuple[int, ...], Node]) -> Temp:
        threads, dtype = self._threads, dtypes.widened(self.tensors.arrays[k].dtype)
        own, count = const(0, self.index), const(threads.group_size, self.index)
        for axis, extent in enumerate(threads.extents):
            own = own * extent + emit("group_id" if threads.group else "thread_id", dtype=self.index, attr=axis)
            count = Node("mul", self.index, args=(count, extent))
        own = own * threads.group_size + threads.local() if threads.group else own
        temp = Temp("spread", dtype, k, (*(const(n + 1, self.index) for n in max(sums)), count), result=True)
        for place, total in sums.items():
            emit("store", temp.view(dtype), get(total), *(const(n, self.index) for n in place), own, attr=True)
        return temp

    # The forward pass

    def is_steady(self, load: Node) -> bool:
        memory = self.tensors.of(load)
        if isinstance(memory, frozenset) and memory & self.tensors.written:
            raise refusal(load, "an operand that is read and written has no derivative", "pass a dense tensor")
        return not isinstance(memory, Node) and memory not in self._copies

    def replay(self, node: Node, new: Copier) -> None:
        memory = self.tensors.of(node) if node.op in ACCESSES else None
        if node.op == "load":
            self.is_steady(node)
        new.emit([node])
        if memory in self._copies and (node.op == "load" or _AGAIN not in new):
            new[node].args = (self._copies[memory].view(node.args[0].dtype), *new[node].args[1:])
        elif node.op in WRITES and not isinstance(memory, Node):
            new[node].args = (_NOWHERE.view(node.args[0].dtype), *new[node].args[1:])
        if memory in self._copies and node in self._overwritten:
            kept, index = (self._overwritten[node] or _LOST).view(node.dtype), new[node].args[1:]
            if _AGAIN in new:
                new[node].args = (kept, *index)
            elif self._overwritten[node]:
                emit("store", kept, new[node], *index, attr=True)

    def _clear(self, memory: Node) -> Node:
        if memory not in self._cleared:
            self._cleared.add(memory)
            with into(self._start):
                view = _flat(memory, self.index)
                self._each(memory, lambda at, _: emit("store", view, const(0, memory.dtype), at, attr=True))
        return memory

    def _each(self, memory: Node, body: Callable[[Node, Node], object]) -> None:
        """Emit a loop over the thread's part of an array. `body` gets an element's position, and its number."""
        with counting(const(self._part(memory), self.index)) as number:
            shared = memory.op == "shared"
            body(number * self._threads.group_size + self._threads.local() if shared else number, number)

    def _part(self, memory: Node) -> int:
        return int(-(-memory.attr // self._threads.group_size) if memory.op == "shared" else memory.attr)

    def _copy(self, memory: Node, move: Callable[[Node, Node], object]) -> None:
        for step in ("barrier", "move", "barrier"):
            if step == "move":
                self._each(memory, move)
            elif memory.op == "shared":
                emit("barrier")

    def shadow_memory(self, loop: Node, slot: Block, new: Copier) -> Callable[[set[Any]], list[State]]:
        structure, inside = self.structure, set(walk(loop.blocks[0]))
        before: dict[Node, Node] = {}

        def changes_later(sites: Sequence[Node]) -> bool:
            return any(site.op != "load" and structure.position[site] > structure.position[loop] for site in sites)

        for memory, sites in self._sites.items():
            changing = isinstance(memory, Node) and not inside.isdisjoint(sites) and changes_later(sites)
            if changing and (memory.op == "shared" or not inside.issuperset(sites)):
                before[memory], new[memory] = new[memory], Node(memory.op, memory.dtype, attr=memory.attr)
        new[_AGAIN] = True

        def finish(live: set[Any]) -> list[State]:
            read = [memory for memory in before if dataflow.is_read(new[memory], live)]
            for memory in read:
                source, target = (_flat(each, self.index) for each in (before[memory], new[memory]))
                if memory.op == "shared":
                    self._clear(memory)
                with into(slot):
                    self._copy(memory, lambda at, _, a=source, b=target: emit("store", b, _load(a, at), at, attr=True))  # type: ignore[misc]
            carried = (each for each in read if any(site.op != "load" for site in inside & set(self._sites[each])))
            return [self._array_state(new[memory]) for memory in carried]

        return finish

    def _array_state(self, memory: Node) -> State:
        size, view = self._part(memory), _flat(memory, self.index)

        def slots(count: int) -> Slots:
            room = _flat(Node("local", memory.dtype, attr=count * size), self.index)
            return Slots(
                lambda k: self._copy(memory, lambda at, n: emit("store", room, _load(view, at), k * size + n)),
                lambda k: self._copy(
                    memory, lambda at, n: emit("store", view, _load(room, k * size + n), at, attr=True)
                ),
            )

        return State(size * max(memory.dtype.bits // 32, 1), slots)

    def _cooperates(self, loop: Node) -> bool:
        return any(
            node.op == "barrier"
            or node.op in opcodes.SUBGROUP
            or (node.op in ACCESSES and node.args[0].args[0].op == "shared")
            for node in walk(loop.blocks[0])
        )

    def state_of(self, variable: Node, loop: Node) -> State:
        def slots(count: int) -> Slots:
            if self._cooperates(loop):
                return checkpoints.in_variables(variable, count)
            width = variable.width
            room = _flat(Node("local", variable.dtype, attr=count * width), self.index)
            return Slots(
                lambda k: emit("store", room, get(variable), k * width),
                lambda k: assign(variable, _load(room, k * width, width=width)),
            )

        return State(words_of(variable), slots)

    def places_for(self, loop: Node, position: Node, count: int) -> Slots:
        if self._threads.properties.kind == "cpu":  # its lanes stay in lockstep only on variables
            return super().places_for(loop, position, count)
        return self.state_of(position, loop).slots(count)

    def slot_count(self, words: int, loop: Node) -> int:
        room = min(self._threads.properties.max_local_bytes // 32, 512)
        return max(min(room // words, _UNIFORM_SLOTS if self._cooperates(loop) else _MOST_SLOTS), 2)

    # The backward pass

    def transpose(self, node: Node, gradient: Node | None, new: Copier) -> None:
        op, args = node.op, node.args
        if op == "barrier":
            emit("barrier")
        elif op in ACCESSES:
            if self.tensors.of(node) in self.active and (gradient or op != "load"):
                self._access(node, gradient, new)
        elif gradient and op == "pack":
            for position, arg in enumerate(args):
                self.add(arg, lane(gradient, position), new)
        elif gradient:
            self.add(args[0], self._moved(node, gradient, new), new)

    def _moved(self, node: Node, gradient: Node, new: Copier) -> Node:
        op, source, zero = node.op, new[node.args[0]], const(0, gradient.dtype)
        if op == "splat":
            return reduce("add", gradient)
        if op in ("extract", "pick"):
            taken = (node.attr,) if op == "extract" else node.attr
            lanes = ([lane(gradient, k) for k, own in enumerate(taken) if own == at] for at in range(source.width))
            return pack([sum(parts[1:], parts[0]) if parts else zero for parts in lanes])
        if op == "shuffle":
            size, total = self._threads.properties.subgroup_size, var(zero)
            own = emit("local_index", dtype=dtypes.int32) % size
            with counting(size) as other:
                asked, share = (emit(op, each, other, dtype=each.dtype) for each in (new[node.args[1]], gradient))
                assign(total, get(total) + where(asked.eq(own), share, 0))
            return get(total)

        def summed(value: Node) -> Node:
            return emit(op, value, dtype=value.dtype, attr="add")

        whole = splat(gradient, source.width) if op == "reduce" else summed(gradient)
        if node.attr == "add":
            return whole
        chosen = cast(source, gradient.dtype).eq(cast(new[node], gradient.dtype))
        return where(chosen, whole / summed(cast(chosen, gradient.dtype)), 0)

    def _access(self, node: Node, gradient: Node | None, new: Copier) -> None:
        memory, index = self.tensors.of(node), [new[each] for each in index_of(node)]
        dtype, corner = dtypes.widened(node.args[0].dtype), footprints.corner(node)
        if gradient and node.op == "load" and corner is not None and memory in self._spread:
            for k in range(node.width):
                total = self._spread[memory][(*corner[:-1], corner[-1] + k) if k else corner]
                assign(total, get(total) + lane(gradient, k))
            return
        if gradient and node in self._common and memory in self._lanes:
            own = self._threads.local() if self._threads.group else self._threads.last_id()
            view = self._lanes[memory].view(dtype)
            for k in range(node.width):
                at = [*index[:-1], index[-1] + k] if k else index
                with if_(emit("inside", view, *at, place := own & _LANES - 1, dtype=dtypes.bool)):
                    emit("atomic", view, lane(gradient, k), *at, place, dtype=dtype, attr="add")
            return
        if isinstance(memory, Node):
            if memory not in self._arrays:
                self._arrays[memory] = self._clear(Node(memory.op, dtype, attr=memory.attr))
                self.sinks.add(self._arrays[memory])
            view = Node("view", dtype, args=(self._arrays[memory], *node.args[0].args[1:]), attr=True)
            private, changes = memory.op == "local" or self._threads.group_size == 1, True
        else:
            temp, private = self._gradients[memory]
            view, changes = temp.view(dtype if temp.result else node.args[0].dtype), temp.result
        width = (node if node.op == "load" else written_value(node)).width

        def atomically(kind: str, value: Node) -> Node:
            found = []
            for k in range(width):
                at, old = [*index[:-1], index[-1] + k] if k else index, var(const(0, dtype))
                with if_(emit("inside", view, *at, dtype=dtypes.bool)) if node.attr else nullcontext():
                    assign(old, emit("atomic", view, lane(value, k), *at, dtype=dtype, attr=kind))
                found.append(get(old))
            return pack(found)

        if gradient and node.op == "load":
            if private:
                emit("store", view, _load(view, *index, width=width) + gradient, *index, attr=True)
            else:
                atomically("add", gradient)
        elif node.op == "atomic" or not changes:
            self.add(written_value(node), _load(view, *index, width=width), new)
        elif private:
            self.add(written_value(node), _load(view, *index, width=width), new)
            emit("store", view, const(0, dtype, width), *index, attr=True)
        else:  # of the threads that stored the same value there, only one gets its gradient
            self.add(written_value(node), atomically("exchange", const(0, dtype, width)), new)
