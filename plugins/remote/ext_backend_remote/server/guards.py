"""Checks for the built-in ops that reach beyond kernels: into files, or into a library that trusts its shapes."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ext.errors import FileError, OutOfMemory, ShapeError
from ext_backend_remote.server.policy import Policy

_GGUF_SHARD = re.compile(r"(.*)-\d{5}(-of-\d{5}\.gguf)", re.IGNORECASE)
_WEIGHTS = (".safetensors.index.json", ".safetensors", ".gguf", "config.json")


def confined(path: Any, root: Path | None) -> str:
    """A client's path, relative to `root`. It, and every file that loading it may open, must resolve inside `root`."""
    if root is None:
        raise FileError(
            "load: a path for a remote device is read on its server, and this one serves no files; start it with "
            "--files DIR, or load onto a local device and move the tensors with ext.asarray(x, device=)"
        )
    if not isinstance(path, str) or "\0" in path:
        raise FileError("load: the path is not a string that names a file")
    # The last link is not resolved: shards are beside an index's name, and not beside its target.
    asked = root / path
    chosen = Path(os.path.realpath(asked.parent)) / asked.name
    for each in _reachable(chosen):
        if not Path(os.path.realpath(each)).is_relative_to(root):
            raise FileError(f"load: {path} leads outside the folder that the server's --files names")
        if each.exists() and not (each.is_file() or each.is_dir()):
            raise FileError(f"load: {path} leads to something that is not a plain file")
    return str(chosen)


def _reachable(path: Path) -> Iterator[Path]:
    """Each path is yielded before it is opened, so that the caller can refuse it."""
    yield path
    files = [each for each in path.iterdir() if each.name.endswith(_WEIGHTS)] if path.is_dir() else [path]
    for file in files:
        yield file
        if match := _GGUF_SHARD.fullmatch(file.name):
            yield from file.parent.glob(f"{glob.escape(match[1])}-?????{match[2]}")
        elif file.suffix.lower() == ".json":
            yield file.with_name("config.json")
            yield from (file.parent / shard for shard in _shards(file))


def _shards(index: Path) -> set[str]:
    try:
        listed = dict(json.loads(index.read_bytes())["weight_map"]).values()
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()  # loading says what is wrong with it
    return {shard for shard in listed if isinstance(shard, str) and "\0" not in shard}


def _file(args: list[Any], policy: Policy) -> None:
    args[0] = confined(args[0], policy.files)


def _matrix_product(args: list[Any], policy: Policy) -> None:
    a, b = args
    fits = a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    if not (fits and a.dtype is b.dtype and a.size and b.size):
        raise ShapeError(f"matrix_product: {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)} do not multiply")
    needed = a.size // a.shape[-1] * b.shape[-1] * a.dtype.itemsize
    if needed > policy.max_memory:  # the library allocates its result itself
        raise OutOfMemory(f"matrix_product: needs {needed} bytes, and the server's --max-memory is {policy.max_memory}")


#: By op. Each raises, or amends the arguments.
GUARDS: dict[str, Callable[[list[Any], Policy], None]] = {
    "ext.quant.file_index": _file,
    "ext.quant.file_tensor": _file,
    "ext.primitives.matrix_product": _matrix_product,
}
