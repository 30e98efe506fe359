"""What the readers of all file formats share."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.dtypes import DType
from ext.errors import BackendUnavailable, FileError
from ext.quant.schemes import Scheme


class Packed(NamedTuple):
    """A quantized tensor on the host."""

    scheme: Scheme
    parts: Mapping[str, NDArray[Any]]
    shape: tuple[int, ...]
    dtype: DType = dtypes.float32
    #: Writes the scheme's other parts to contiguous arrays.
    fill: Callable[[Mapping[str, NDArray[Any]]], None] | None = None


class FileReader(Protocol):
    """One file, or the shards of one. It keeps none open or mapped: Windows could not replace or remove that."""

    paths: list[Path]
    names: list[str]
    metadata: dict[str, Any]

    def read(self, name: str, dequantize: bool) -> NDArray[Any] | Packed:
        """A tensor. Only with `dequantize` may it decode a type that no scheme holds."""


def library(name: str) -> Any:
    """A file format's own package."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise BackendUnavailable(f"this needs the {package} package; run `pip install {package}` ({error})") from error


def mapped(path: Path, start: int, shape: tuple[int, ...], dtype: DType = dtypes.uint8) -> NDArray[Any]:
    """A part of a file, which stays mapped for as long as the array lives."""
    try:
        if not (nbytes := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype.dtype)
        return np.asarray(np.memmap(path, np.uint8, "r", start, nbytes)).view(dtype.dtype).reshape(shape)
    except (OSError, ValueError) as error:  # an empty tensor may state any other extents
        raise FileError(f"load: cannot read a tensor of the shape {shape} from {path}: {error}") from error


def listed(folder: Path, pattern: str) -> list[Path]:
    """A folder's files that match. Hidden ones, such as the "._" files that macOS adds, are left out."""
    return sorted(each for each in folder.glob(pattern) if not each.name.startswith("."))


def ambiguous(paths: list[Path]) -> FileError:
    """The error for a folder that holds several sets of weights."""
    return FileError(f"load: {paths[0].parent} holds {', '.join(each.name for each in paths)}; name one of them")
