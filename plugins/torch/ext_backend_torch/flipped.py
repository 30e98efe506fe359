"""Lets an implementation take views with negative strides, which PyTorch's tensors cannot have.

`to_native` refuses such a view: the core keeps what it returns, so a copy made there would miss later writes.
The call then arrives here, where copies last for one call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ext
from ext import DispatchTensor


def is_flipped(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether an axis runs backwards through memory."""
    return min(strides, default=0) < 0 and all(shape) and any(n > 1 and step < 0 for n, step in zip(shape, strides))


def through_copies(op: Any, backend: str) -> Callable[..., Any] | None:
    """A function that calls `op` on copies of its flipped arguments; None if no implementation would need that."""
    own = op.implementations.get((backend, False))
    if own is None or not own.native or op.options.views:  # a view of a copy would alias nothing
        return None

    def call(device: ext.Device, *args: Any) -> Any:
        entry = op.plain.get(backend)
        copies: list[tuple[DispatchTensor, DispatchTensor, bool]] = []

        def forwards(x: Any, written: bool) -> Any:
            if x.kind == "quantized":
                return x.rows(lambda part: forwards(part, written))
            if not is_flipped(x.shape, x.strides):
                return x
            copy = ext.empty(x.shape, dtype=x.dtype, device=device)
            copy[...] = x.detach()
            copies.append((x, copy, written))
            return copy

        def finish(result: Any) -> Any:
            for original, copy, written in copies:
                if written:
                    original[...] = copy
            return result

        async def finish_later(pending: Any) -> Any:
            return finish(await pending)

        given = op.visit(args, lambda x, schema, path: forwards(x, schema.written))
        if entry is None or not copies:
            return NotImplemented
        return (finish_later if op.is_async else finish)(entry(device, *given))

    return call
