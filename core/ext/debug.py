"""`EXT_DEBUG`: 1 shows dispatches, 2 adds timings, 3 generated source, 4 the IR."""

import os
import sys

TIMINGS, SOURCE, IR = 2, 3, 4


def _read_level() -> int:
    text = os.environ.get("EXT_DEBUG", "").strip()
    if text.isdecimal():
        return int(text)
    return int(text.lower() not in ("", "false", "no", "off"))


level = _read_level()


def log(message: str) -> None:
    """Write one debug message to standard error."""
    print(f"ext: {message}", file=sys.stderr)
