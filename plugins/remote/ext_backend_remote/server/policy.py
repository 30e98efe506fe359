"""What a server lets each client do."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

MAX_HANDLES = 1 << 20
MAX_KERNELS = 1 << 14


class Policy(NamedTuple):
    """The options of `ext serve` that a session enforces."""

    #: The bytes that one client may hold.
    max_memory: int
    allow_kernels: bool = False
    #: The only folder that weights are read from, with its links resolved.
    files: Path | None = None
