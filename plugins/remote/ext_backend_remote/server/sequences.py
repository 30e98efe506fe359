"""The sequences of requests that one client has had kept.

A mistake here ends the session: with no sequence to go by, there is no telling which buffers should hold the failure.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ext.errors import RemoteError
from ext_backend_remote import protocol
from ext_backend_remote.protocol import Allocate, Call, Free, Keep, Repeat, Repeatable, Run, Write


class _Sequence(NamedTuple):
    variables: list[int]
    #: Each request, and whether it names a variable.
    requests: list[tuple[Repeatable, bool]]
    nbytes: int


class Sequences:
    """They only stand for requests, which are checked each time as if they had just arrived."""

    def __init__(self) -> None:
        self._kept: dict[int, _Sequence] = {}
        self._nbytes = 0

    def keep(self, request: Keep) -> None:
        """Give a new handle its sequence."""
        nbytes = len(request.script)
        if request.handle in self._kept:
            raise RemoteError(f"sequence {request.handle} is in use")
        if not protocol.may_keep(len(self._kept) + 1, self._nbytes + nbytes):
            raise RemoteError(
                f"a client may keep {protocol.MAX_SEQUENCES} sequences, of {protocol.MAX_SEQUENCE_BYTES} bytes in all"
            )
        variables, requests = protocol.decode_script(request.script)
        named = set(variables)
        marked = [(each, not named.isdisjoint(_buffers(each))) for each in requests]
        self._kept[request.handle] = _Sequence(variables, marked, nbytes)
        self._nbytes += nbytes

    def expand(self, request: Repeat) -> Iterator[Repeatable]:
        """The requests that a `Repeat` stands for."""
        sequence = self._kept.get(request.sequence)
        if sequence is None or len(sequence.variables) != len(request.handles):
            raise RemoteError(f"this client has no sequence {request.sequence} of {len(request.handles)} handles")
        names = dict(zip(sequence.variables, request.handles))
        return (_renamed(each, names) if varies else each for each, varies in sequence.requests)

    def free(self, handle: int) -> None:
        """Forget a handle, if it names a sequence."""
        if handle in self._kept:
            self._nbytes -= self._kept.pop(handle).nbytes

    def clear(self) -> None:
        """Forget everything."""
        self._kept.clear()
        self._nbytes = 0


def _buffers(request: Repeatable) -> list[int]:
    match request:
        case Call():
            return [*request.inputs, *request.outputs, *request.written]
        case Run():
            return [*request.buffers, *request.written]
    return [request.handle]


def _renamed(request: Repeatable, names: Mapping[int, int]) -> Repeatable:
    def each(handles: list[int]) -> list[int]:
        return [names.get(handle, handle) for handle in handles]

    match request:
        case Call():
            return Call(request.signature, each(request.inputs), each(request.outputs), each(request.written))
        case Run():
            return Run(request.kernel, each(request.buffers), request.parameters, each(request.written))
        case Allocate():
            return Allocate(names[request.handle], request.nbytes)
        case Write():
            return Write(names[request.handle], request.offset, request.data)
    return Free(names[request.handle])
