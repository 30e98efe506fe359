"""Dynamic shapes: detects a length that keeps changing, and decides whether a script runs eagerly or is fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ext.cache import Memo
from ext.dispatch.tensor import DispatchTensor
from ext.graph.scripts import Script
from ext.graph.signatures import Signature, tensors_of

_TRACED_SHAPES = 2  # before a script is recorded
_MAX_SCRIPTS = 4  # that are recorded while the function's state stays the same
# Ops that write so many bytes each take about as long as fusing them does.
_HEAVY_BYTES = {"cpu": 8 << 20}
_HEAVY_ELSEWHERE = 256 << 20


def family_key(call: Any) -> tuple[Any, ...]:
    """What calls that differ only in their lengths have in common. Broadcasting sets 0 and 1 apart."""
    return tuple(_ShapelessSignature(call).key)


class _ShapelessSignature(Signature):
    __slots__ = ()

    def _add(self, values: Any) -> None:
        for x in values:
            if x.__class__ is DispatchTensor:
                self.key += (x.device, x.dtype, x.checkpointing, tuple([min(n, 2) for n in x.shape]))
            else:
                super()._add((x,))


def _extents(call: Any) -> list[int]:
    return [n for x in tensors_of(call) for n in x.shape]


class ShapeFamily:
    """The calls of one `family_key`."""

    def __init__(self) -> None:
        self._scripts: list[Script] = []
        self._traced: list[list[int]] = []
        self._attempts = 0
        self._seen: Memo[int, bool] = Memo(1024)

    def scripts(self) -> Iterator[Script]:
        """Those whose state still holds, the latest first."""
        for script in self._scripts[::-1]:
            if not script.state.stale():
                yield script
            elif any(each is script for each in self._scripts):
                self._scripts = [each for each in self._scripts if each is not script]
                self._attempts -= 1

    def static(self, call: Any) -> set[int] | None:
        """Note a call that is about to be traced. If it is to record a script, give the extents that do not vary."""
        extents = _extents(call)
        earlier = [each for each in self._traced if each != extents]
        if len(earlier) < _TRACED_SHAPES:
            self._traced = [*earlier, extents]
        if len(earlier) < _TRACED_SHAPES or self._attempts >= _MAX_SCRIPTS:
            return None
        self._attempts += 1
        return set(extents) - {n for each in earlier for n, then in zip(extents, each) if n != then}

    def add(self, script: Script) -> None:
        """Keep a script."""
        self._scripts = [*self._scripts, script]

    def recurs(self, key: Sequence[Any]) -> bool:
        """Whether a call with this key has been seen before."""
        found = self._seen.get(number := hash(key), False)
        self._seen.put(number, True)
        return found


def is_heavy(script: Script, call: Any) -> bool:
    """Whether fusing would pay for itself in one call. The work may grow as the square of a length."""
    growth = max((now / then for now, then in zip(_extents(call), script.extents) if now != then), default=1)
    least = _HEAVY_BYTES.get(tensors_of(call)[0].device.properties.kind, _HEAVY_ELSEWHERE)
    return script.nbytes * max(growth, growth**2) >= least
