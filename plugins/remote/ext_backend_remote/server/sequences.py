"""The sequences of requests that one client has stored.

A mistake here ends the session. Without the sequence, the server cannot tell which buffers should hold the failure.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

import ext
from ext.errors import RemoteError
from ext_backend_remote import protocol
from ext_backend_remote.protocol import Allocate, Call, Free, Keep, Repeat, Repeatable, Run, Write
from ext_backend_remote.server.fusing import Fused, with_runs
from ext_backend_remote.server.running import Runner


@attrs.define
class _Sequence:
    variables: list[int]
    requests: Sequence[Repeatable | Fused]
    nbytes: int
    is_fused: bool = False


class Sequences:
    """Stored sequences. Their requests are checked on every replay, as if they had just arrived."""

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
        self._kept[request.handle] = _Sequence(variables, requests, nbytes)
        self._nbytes += nbytes

    def expand(self, request: Repeat, runner: Runner, device: ext.Device) -> Iterator[Repeatable]:
        """The requests of a `Repeat`, except for the fused runs, which this runs itself."""
        sequence = self._kept.get(request.sequence)
        if sequence is None or len(sequence.variables) != len(request.handles):
            raise RemoteError(f"this client has no sequence {request.sequence} of {len(request.handles)} handles")
        names = dict(zip(sequence.variables, request.handles))
        if not sequence.is_fused:
            plain: Any = sequence.requests
            sequence.requests, sequence.is_fused = list(with_runs(plain, runner.form_of, device)), True
        apart = len(set(request.handles)) == len(request.handles)
        for each in sequence.requests:
            if not isinstance(each, Fused):
                yield _renamed(each, names)
            elif not (apart and runner.run_fused(each, names)):
                yield from (_renamed(own, names) for own in each.requests)

    def free(self, handle: int) -> None:
        """Forget a handle, if it names a sequence."""
        if handle in self._kept:
            self._nbytes -= self._kept.pop(handle).nbytes

    def clear(self) -> None:
        """Forget everything."""
        self._kept.clear()
        self._nbytes = 0


def _renamed(request: Repeatable, names: Mapping[int, int]) -> Repeatable:
    def each(handles: list[int]) -> list[int]:
        return [names.get(handle, handle) for handle in handles]

    match request:
        case Call():
            return Call(request.signature, each(request.inputs), each(request.outputs), each(request.written))
        case Run():
            return Run(request.kernel, each(request.buffers), request.parameters, each(request.written))
        case Allocate():
            return Allocate(each([request.handle])[0], request.nbytes)
        case Write():
            return Write(each([request.handle])[0], request.offset, request.data)
    return Free(each([request.handle])[0])
