"""The actor behind one device of a pool: a session, and the exchanges that it makes with other workers.

Data goes through Ray's object store, put there by the worker that has it. What returns to the client is only a
`Parcel` of references, since Ray would pass a small returned array through the caller.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayError

import ext
from ext.errors import RemoteError
from ext_backend_remote import values
from ext_backend_remote.failures import error_of
from ext_backend_remote.protocol import Failure
from ext_backend_remote.server.command import import_modules, served_folder
from ext_backend_remote.server.holdings import Held
from ext_backend_remote.server.policy import Policy
from ext_backend_remote.server.session import Session, served_ops

#: A reference to each piece of some bytes, or why there are none.
Parcel = list[Any] | Failure


class Setup(NamedTuple):
    """What a pool tells each worker."""

    device: str
    modules: tuple[str, ...]
    allow_kernels: bool
    files: str | None
    max_memory: int


class Worker:
    """Ray runs a caller's calls in order, which orders exchanges among the frames."""

    def start(self, setup: Setup) -> str:
        """Open the device, and give the id of this node."""
        device = ext.device(setup.device)
        os.environ["EXT_DEVICE"] = device.name
        import_modules(setup.modules)
        policy = Policy(setup.max_memory, setup.allow_kernels, served_folder(setup.files))
        self._session = Session([device], policy, served_ops())
        return str(ray.get_runtime_context().get_node_id())

    def feed(self, frame: bytes) -> list[bytes]:
        """The replies to a frame."""
        return list(self._session.feed(frame))

    def offer(self, handle: int, ranges: Sequence[tuple[int, int]]) -> Parcel:
        """Ranges of a buffer's bytes."""
        holdings = self._session.holdings
        try:
            holdings.storage(handle, 0)
            pieces = (holdings.read(handle, start, end - start) if end > start else b"" for start, end in ranges)
            return [ray.put(np.frombuffer(piece, np.uint8)) for piece in pieces]
        except Exception as error:
            return holdings.report(holdings.fault_of(error, "sending a tensor to another worker"))

    def combine(self, offers: list[Any], piece: int, dtype: str, mean: bool) -> Parcel:
        """The sum or the mean of one piece of every offer, computed on this device."""
        holdings, kind = self._session.holdings, values.dtype_named(dtype)
        try:
            rows = ext.asarray(np.stack(_fetch(offers, piece)).view(kind.dtype), device=holdings.device)
            total = ext.mean(rows, axis=0) if mean else ext.sum(rows, axis=0, dtype=kind)
            return [ray.put(total.numpy().view(np.uint8))]
        except Exception as error:
            return holdings.fault_of(error, "all_reduce").failure

    def accept(self, handle: int, parcels: list[Any]) -> None:
        """A new buffer that holds the first piece of each parcel, one after another."""
        holdings = self._session.holdings
        try:
            pieces, offset = _fetch(parcels, 0), 0
            holdings.add(handle, Held(sum(piece.size for piece in pieces)))
            for piece in pieces:
                holdings.write(handle, offset, piece.data)
                offset += piece.size
        except Exception as error:
            holdings.poison(error, "an exchange between workers", (), [handle])


def _fetch(references: list[Any], piece: int) -> list[NDArray[np.uint8]]:
    """They come inside a list, so that a lost worker is an error here, and does not just cancel the call."""
    try:
        parcels = ray.get(references)
        for parcel in parcels:
            if isinstance(parcel, Failure):
                raise error_of(parcel, "another worker")
        return list(ray.get([parcel[piece] for parcel in parcels]))
    except RayError as error:
        raise RemoteError(f"a worker of the pool was lost before its data arrived ({summary(error)})") from None


def summary(error: RayError) -> str:
    """One line of one of Ray's errors."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
