"""The `meta` backend: shapes and dtypes with no data. Kernels are checked by the front end, and not run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ext
from ext.backend import Backend, DeviceInfo, Engine, Launch, hookimpl
from ext.compiler import Kernel
from ext.dispatch.schema import RESULT
from ext.errors import SpecError, Unsupported
from ext.reference.ndarray import PROPERTIES, ListingCompiler

EXT_CONTRACT = 1


class MetaEngine(Engine):
    """Its buffers are empty objects."""

    def allocate(self, nbytes: int) -> Any:
        return object()

    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        pass

    def read(self, buffer: Any, offset: int, nbytes: int) -> NDArray[np.uint8]:
        raise Unsupported("a tensor on meta has no data to read; give the op that needs a value an @ext.shapes rule")

    def load(self, kernel: Kernel, code: bytes) -> Any:
        return None

    def launch(self, launch: Launch) -> None:
        pass


class MetaBackend(Backend):
    """Serves every op: by its shape rule if it has one, else by running it without data."""

    name = "meta"
    language = ListingCompiler.language
    priority = None
    verified_on = "needs no hardware"
    survives_fork = True

    def probe(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo("shapes and dtypes only", software=True)]

    def open(self, index: int) -> MetaEngine:
        return MetaEngine(ListingCompiler(PROPERTIES))

    def catch_all(self, op: Any) -> Callable[..., Any] | None:
        rule = op.rules.get("shapes")
        if rule is None:
            return None

        def by_rule(device: ext.Device, *args: Any) -> Any:
            def make(like: Any, schema: Any, path: Any) -> ext.DispatchTensor:
                if isinstance(like, ext.DispatchTensor) and like.kind == "quantized":
                    return like
                if not isinstance(like, ext.Like | ext.DispatchTensor):
                    raise SpecError(
                        f"{op.name}: its shape rule must give ext.Like(shape, dtype) for a tensor, got {like!r}"
                    )
                return ext.empty(like.shape, dtype=like.dtype, device=device)

            result = rule.call(*args, *[device.engine] * rule.wants_engine)
            return (
                result if result is NotImplemented else op.result.visit(result, make, (RESULT,), op.name, native=True)
            )

        return by_rule


@hookimpl
def ext_backends() -> list[Backend]:
    return [MetaBackend()]
