"""`EXT_DEBUG`: 1 shows dispatches, 2 adds timings, 3 generated source, 4 the block IR and the thread IR."""

import os
import sys
from contextvars import ContextVar

TIMINGS, SOURCE, IR = 2, 3, 4


def _read_level() -> int:
    text = os.environ.get("EXT_DEBUG", "").strip()
    if text.isdecimal():
        return int(text)
    return int(text.lower() not in ("", "false", "no", "off"))


level = _read_level()

#: Makes the interpreter raise on a subscript that is out of bounds, as it does at any level above 0.
strict = ContextVar("strict", default=False)


def log(message: str) -> None:
    """Write one debug message to standard error."""
    print(f"ext: {message}", file=sys.stderr)
