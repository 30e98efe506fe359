"""A kernel's prints and failed asserts: `report` instructions, and the log buffer that carries them to the host."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.build import assign, bitcast, break_if, cast, const, emit, get, if_, into, loop, unsigned
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.passes.simplify import without_dead_code
from ext.compiler.rewrite import DONE, Rewriter, rewrite
from ext.dtypes import uint32
from ext.errors import AssertionFailed, show_lines

# Asserts have records of their own, so that no amount of printing can crowd out a failure.
_CAPACITY = {"assert": 1 << 10, "print": 1 << 14}


class Record(NamedTuple):
    """One `report` by one thread. `position` is the thread's id, or its group's id and then its local index."""

    position: tuple[int, ...]
    site: Node
    fields: Sequence[Any]


def thread_name(kernel: Kernel, position: Sequence[int]) -> str:
    """A `Record.position` in words."""
    ids = tuple(map(int, position[: len(kernel.extents)]))
    shown = ids[0] if len(ids) == 1 else ids
    return f"thread {shown}" if kernel.group is None else f"thread {position[-1]} of group {shown}"


def deliver(kernel: Kernel, records: Sequence[Record], dropped: int = 0) -> None:
    """Print the records, thread by thread, then raise the first thread's failed assert if there is one."""
    failure = None
    for position, site, fields in sorted(records, key=lambda record: record.position):
        (kind, template), thread = site.attr, thread_name(kernel, position)
        text = template.format(*fields)
        if kind == "print":
            file, line = site.trace[-1]
            print(f"{os.path.basename(file)}:{line}, {thread}: {text}")
        elif failure is None:
            message = f"{kernel.name}: an assertion failed in {thread}" + f": {text}" * bool(text)
            failure = AssertionFailed(message + show_lines(site.trace))
    if dropped:
        print(f"{kernel.name}: {dropped} more lines did not fit in the log")
    if failure:
        raise failure


def sites_of(kernel: Kernel) -> list[Node]:
    """A kernel's `report` instructions."""
    return [node for node in walk(kernel.body) if node.op == "report"]


def without_reports(kernel: Kernel) -> Kernel:
    """The kernel without prints and asserts, as it is compiled outside `EXT_DEBUG`."""
    quiet = rewrite(kernel, lambda old, args: DONE if old.op == "report" else None)
    return attrs.evolve(quiet, body=without_dead_code(quiet.body))


class Log:
    """The format of a uint32 buffer: a count for each kind of report, then each kind's records, all of one length.

    A record holds the site's number, the thread's position, and the fields, with two words for each 64-bit value.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._sites = kernel, sites_of(kernel)
        self._position = [kernel.index] * len(kernel.extents) + [dtypes.int32] * (kernel.group is not None)
        self._length = max(1 + sum(-(-dtype.bits // 32) for dtype in self._dtypes(site)) for site in self._sites)
        self.words = len(_CAPACITY) + sum(_CAPACITY.values()) * self._length

    def _dtypes(self, site: Node) -> list[dtypes.DType]:
        return [*self._position, *(field.dtype for field in site.args)]

    def _region(self, kind: str) -> tuple[int, int]:
        """Where a kind's count is, and where its records start."""
        later = kind == "print"
        return int(later), len(_CAPACITY) + later * _CAPACITY["assert"] * self._length

    def instrumented(self) -> Kernel:
        """The kernel with the log as one more buffer. A failed assert ends its thread, unless others wait for it."""
        kernel, log = self._kernel, self
        buffer = Node("buffer", uint32, attr="write")
        view = Node("view", uint32, args=(buffer, *(const(n, kernel.index) for n in (0, self.words, 1))), attr=True)
        alone = not any(node.op == "barrier" or node.op in opcodes.SUBGROUP for node in walk(kernel.body))

        class Instrumenter(Rewriter):
            def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
                if old.op == "report":
                    log._append(view, old, args)
                    if alone and old.attr[0] == "assert":
                        assign(failed, True)
                        emit("break")
                    return DONE
                if alone and old.op == "loop":
                    self.copy(old, args)
                    break_if(get(failed))
                    return DONE
                return None

        with into([]) as body:
            failed = emit("var", dtype=dtypes.bool)
            with loop():
                Instrumenter().block(kernel.body)
                emit("break")
        return attrs.evolve(kernel, buffers=(*kernel.buffers, buffer), body=body)

    def _append(self, view: Node, site: Node, fields: Sequence[Node]) -> None:
        kernel, kind = self._kernel, site.attr[0]
        identity = "thread_id" if kernel.group is None else "group_id"
        position = [emit(identity, dtype=kernel.index, attr=axis) for axis in range(len(kernel.extents))]
        if kernel.group is not None:
            position.append(emit("local_index", dtype=dtypes.int32))
        words = [const(self._sites.index(site), uint32)]
        for value in (*position, *fields):
            if value.dtype.bits == 64:
                words += [cast(unsigned(value) >> shift, uint32) for shift in (0, 32)]
            else:
                words.append(bitcast(value, uint32) if value.dtype.is_float else cast(value, uint32))
        counter, start = self._region(kind)
        number = emit("atomic", view, const(1, uint32), const(counter, kernel.index), dtype=uint32, attr="add")
        with if_(number < _CAPACITY[kind]):
            first = cast(number, kernel.index) * self._length + start
            for offset, word in enumerate(words):
                emit("store", view, word, first + offset, attr=True)

    def deliver(self, words: NDArray[np.uint32]) -> None:
        """`deliver` what a launch left in the buffer."""
        dropped = max(int(words[self._region("print")[0]]) - _CAPACITY["print"], 0)
        deliver(self._kernel, list(self._records(words)), dropped)

    def _records(self, words: NDArray[np.uint32]) -> Iterator[Record]:
        for kind, capacity in _CAPACITY.items():
            counter, start = self._region(kind)
            count = min(int(words[counter]), capacity)
            for row in words[start : start + count * self._length].reshape(count, self._length):
                site, found, at = self._sites[row[0]], [], 1
                for dtype in self._dtypes(site):
                    own = row[at : at + -(-dtype.bits // 32)]
                    found.append((own.view(dtype.dtype) if dtype.bits >= 32 else own.astype(dtype.dtype))[0])
                    at += len(own)
                rank = len(self._position)
                yield Record(tuple(map(int, found[:rank])), site, found[rank:])
