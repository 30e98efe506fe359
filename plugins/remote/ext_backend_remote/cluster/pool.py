"""A pool of devices: Ray places the workers, and the client only tells them what to exchange."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

import ext
from ext import DispatchTensor, serving
from ext.backend import Layout
from ext.errors import (
    BackendUnavailable,
    DeviceMismatch,
    DTypeError,
    ExtError,
    InvalidArgument,
    KindMismatch,
    NoGradient,
    RemoteError,
    ShapeError,
)
from ext_backend_remote.client import dialling
from ext_backend_remote.client.connection import Connection
from ext_backend_remote.client.handles import Handle, new_number
from ext_backend_remote.cluster.link import ActorLink
from ext_backend_remote.cluster.worker import Setup, Worker, summary

_pool_numbers = itertools.count()


class Pool:
    """`size` devices, each in a Ray actor that reserves `gpus`, `cpus` and any other `resources`.

    Ray shows an actor only its own GPUs, so `device` is the same name for all. `imports`, `allow_kernels`, `files`
    and `max_memory` are as for `ext serve`. It waits `timeout` seconds for Ray to place the workers.

    >>> from ext_backend_remote.cluster import Pool
    >>> def total():  # call it after `ray.init()`
    ...     with Pool(2, device="cpu") as pool:
    ...         parts = [ext.ones(4, device=device) for device in pool.devices]
    ...         return pool.all_reduce(parts, "sum")[0].tolist()
    """

    def __init__(
        self,
        size: int,
        *,
        device: str = "auto",
        gpus: float = 1,
        cpus: float = 1,
        resources: Mapping[str, float] | None = None,
        imports: Sequence[str] = (),
        allow_kernels: bool = False,
        files: str | os.PathLike[str] | None = None,
        max_memory: int = 1 << 48,
        timeout: float = 120,
    ) -> None:
        if not isinstance(size, int) or size < 1:
            raise InvalidArgument(f"Pool: size={size!r} must be a positive integer")
        if isinstance(imports, str):
            raise InvalidArgument(f"Pool: imports is a list of modules; write [{imports!r}]")
        if not ray.is_initialized():
            raise BackendUnavailable("Pool: this process has joined no Ray cluster; call ray.init(...) first")
        setup = Setup(device, tuple(imports), allow_kernels, None if files is None else os.fspath(files), max_memory)
        wanted: dict[str, Any] = {"num_gpus": gpus, "num_cpus": cpus, "resources": dict(resources or {})}
        actors: list[Any] = [ray.remote(Worker).options(**wanted).remote() for _ in range(size)]
        # Exchanges reach all workers in the same order, so they cannot deadlock.
        self._lock = threading.Lock()
        self._actors: dict[ext.Device, Any] = {}
        try:
            #: The id of each device's Ray node.
            self.nodes = _start(actors, setup, wanted, timeout)
            number = next(_pool_numbers)
            for rank, actor in enumerate(actors):
                dialling.offered[address := f"pool{number}/{rank}"] = ActorLink(actor)
                self._actors[ext.device(f"remote://{address}")] = actor
        except BaseException:
            self.close()
            for actor in actors:
                ray.kill(actor)
            raise
        #: One remote device for each worker.
        self.devices = tuple(self._actors)

    def copy(self, x: DispatchTensor, device: ext.Device) -> DispatchTensor:
        """A copy of one worker's tensor on another. No data passes through this process, which does not wait."""
        self._check("copy", x)
        if device not in self._actors:
            raise DeviceMismatch(f"Pool.copy: {device!r} is not one of this pool's devices")
        if isinstance(x, serving.PackedTensor):
            parts = {name: self.copy(part, device) for name, part in x.parts.items()}
            return serving.PackedTensor(x.scheme, parts, x.shape, x.dtype)
        x = _contiguous(x)
        with self._exchanging([x.device, device]):
            return self._accept(device, [self._offer(x, [0, x.size])], x)

    def all_reduce(self, tensors: Sequence[DispatchTensor], op: Literal["sum", "mean"] = "sum") -> list[DispatchTensor]:
        """The sum or the mean of tensors on different workers, as a new tensor on each, with the same bits on all.

        Each worker reduces one slice and shares it. No data passes through this process, which does not wait.
        """
        tensors = self._reducible(tensors, op)
        first, devices = tensors[0], [x.device for x in tensors]
        bounds = [first.size * rank // len(tensors) for rank in range(len(tensors) + 1)]
        with self._exchanging(devices):
            offers = [self._offer(x, bounds) for x in tensors]
            slices = [
                self._actors[device].combine.remote(offers, rank, first.dtype.name, op == "mean")
                for rank, device in enumerate(devices)
            ]
            return [self._accept(device, slices, first) for device in devices]

    def close(self) -> None:
        """Let the workers finish, and end them. One that is already lost is no error here."""
        with contextlib.ExitStack() as stack:
            for device in self._actors:
                stack.callback(_close, device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(self, subject: str, x: Any) -> None:
        if not isinstance(x, DispatchTensor):
            raise KindMismatch(f"Pool.{subject}: expected a tensor, got {type(x).__name__}")
        if x.device not in self._actors:
            raise DeviceMismatch(f"Pool.{subject}: a tensor is on {x.device}, which is not in this pool")
        if x.tracked:
            raise NoGradient(f"Pool.{subject} has no gradient, and a tensor is tracked; detach it")

    def _reducible(self, tensors: Sequence[DispatchTensor], op: str) -> list[DispatchTensor]:
        if not isinstance(tensors, list | tuple) or not tensors or op not in ("sum", "mean"):
            raise InvalidArgument("Pool.all_reduce takes a list of tensors, and the op 'sum' or 'mean'")
        for x in tensors:
            self._check("all_reduce", x)
            if x.kind != "float" and (x.kind, op) != ("int", "sum"):
                raise DTypeError(f"Pool.all_reduce: {op!r} is not defined on a tensor of kind {x.kind}")
        if len({x.device for x in tensors}) < len(tensors):
            raise DeviceMismatch("Pool.all_reduce: two of the tensors are on one device; pass one for each worker")
        if len({(x.shape, x.dtype) for x in tensors}) > 1:
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
            raise ShapeError(f"Pool.all_reduce: the tensors must have one shape and dtype, got {given}")
        return list(map(_contiguous, tensors))

    @contextlib.contextmanager
    def _exchanging(self, devices: Sequence[ext.Device]) -> Iterator[None]:
        """Calls made in this context run after everything that these devices have been asked so far."""
        if not ray.is_initialized():
            raise RemoteError("Ray has been shut down, and the pool's tensors with it")
        with self._lock:
            for device in devices:
                _connection(device).flush()
            yield

    def _offer(self, x: DispatchTensor, bounds: Sequence[int]) -> Any:
        places = [(serving.layout_of(x).offset + bound) * x.dtype.itemsize for bound in bounds]
        return self._actors[x.device].offer.remote(
            serving.storage_of(x).buffer.number, list(itertools.pairwise(places))
        )

    def _accept(self, device: ext.Device, parcels: list[Any], like: DispatchTensor) -> DispatchTensor:
        handle = Handle(_connection(device), new_number())
        self._actors[device].accept.remote(handle.number, parcels)
        return DispatchTensor(device, serving.Storage(handle), Layout.of(like.shape, like.dtype))


def _start(actors: list[Any], setup: Setup, wanted: Mapping[str, Any], timeout: float) -> tuple[str, ...]:
    try:
        return tuple(ray.get([actor.start.remote(setup) for actor in actors], timeout=timeout))
    except GetTimeoutError:
        raise BackendUnavailable(
            f"Pool: in {timeout} s Ray did not place {len(actors)} workers, each with {wanted}; "
            f"the cluster has {ray.cluster_resources()}"
        ) from None
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, ExtError):
            raise error.cause from None
        raise RemoteError(f"Pool: a worker failed to start ({summary(error)})") from error


def _connection(device: ext.Device) -> Connection:
    return device.engine.connection  # type: ignore[attr-defined, no-any-return]


def _contiguous(x: DispatchTensor) -> DispatchTensor:
    return x if serving.layout_of(x).contiguous else ext.asarray(x, copy=True)


def _close(device: ext.Device) -> None:
    with contextlib.suppress(RemoteError):
        device.close()
