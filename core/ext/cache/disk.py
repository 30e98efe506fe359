"""The on-disk cache of compiled kernels.

An entry is one file, `KEY.extk`: the bytes `EXTK`, a little-endian u32 format version, the SHA-256 of the key and
the payload, then the payload. Entries appear by rename, so racing processes never see half of one.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import threading
import time
from pathlib import Path

from ext.errors import InvalidArgument

FORMAT_VERSION = 1
DEFAULT_MAX_BYTES = 1 << 30
_HEADER = b"EXTK" + FORMAT_VERSION.to_bytes(4, "little")
_OURS = re.compile(r"[0-9a-f]{64}\.extk(\.\d+-\d+)?")
_TRIMS_PER_FILL = 64


class DiskCache:
    """A folder of checksummed entries, with LRU eviction. Any failure counts as a miss.

    >>> from pathlib import Path
    >>> cache = ext.cache.DiskCache(Path("kernels"))
    >>> cache.put("ab" * 32, b"code")
    >>> cache.get("ab" * 32)
    b'code'
    """

    _unswept = sys.maxsize  # bytes that this process has written since it last checked the bound

    def __init__(self, folder: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.folder = folder
        self.max_bytes = max_bytes

    @classmethod
    def from_environment(cls) -> DiskCache:
        """The cache that `EXT_CACHE_DIR` and `EXT_CACHE_BYTES` describe."""
        base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
        folder = os.environ.get("EXT_CACHE_DIR") or os.path.join(base, "ext")
        limit = os.environ.get("EXT_CACHE_BYTES") or str(DEFAULT_MAX_BYTES)
        if not limit.isdecimal():
            raise InvalidArgument(f"EXT_CACHE_BYTES is {limit!r}; set it to a number of bytes, or 0 for no cache")
        return cls(Path(os.path.expanduser(folder)), int(limit))

    def get(self, key: str) -> bytes | None:
        """The payload under a SHA-256 hex digest, unless it is missing or damaged."""
        if not self.max_bytes:
            return None
        path = self.folder / f"{key}.extk"
        try:
            data = path.read_bytes()
        except OSError:
            return None
        payload = data[len(_HEADER) + 32 :]
        if data != _entry(key, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return payload

    def put(self, key: str, payload: bytes) -> None:
        """Store a payload, if the folder can be written and the entry fits."""
        entry = _entry(key, payload)
        if len(entry) > self.max_bytes:
            return
        partial = self.folder / f"{key}.extk.{os.getpid()}-{threading.get_ident()}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            partial.write_bytes(entry)
            partial.replace(self.folder / f"{key}.extk")
        except OSError:
            _remove(partial)
            return
        # Listing the folder takes time proportional to its size, so it is not done on every write.
        DiskCache._unswept += len(entry)
        if DiskCache._unswept > self.max_bytes // _TRIMS_PER_FILL:
            DiskCache._unswept = 0
            self._trim()

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their size in bytes."""
        files = self._files()
        return len(files), sum(size for _, size, _ in files)

    def clear(self) -> None:
        """Delete every entry, and no other file."""
        for _, _, path in self._files():
            _remove(path)

    def _trim(self) -> None:
        files = sorted(self._files())
        excess = sum(size for _, size, _ in files) - (self.max_bytes - self.max_bytes // _TRIMS_PER_FILL)
        for modified, size, path in files:
            abandoned = path.suffix != ".extk" and modified < time.time() - 3600
            if excess > 0 or abandoned:
                _remove(path)
                excess -= size

    def _files(self) -> list[tuple[float, int, Path]]:
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for file in listing:
                if _OURS.fullmatch(file.name):
                    with contextlib.suppress(OSError):
                        status = file.stat()
                        found.append((status.st_mtime, status.st_size, Path(file.path)))
        return found


def _entry(key: str, payload: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + payload).digest() + payload


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
