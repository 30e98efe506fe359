"""GGUF files and their shards."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.errors import FileError, Unsupported
from ext.quant.gguf_blocks import TAKE_APART, repacked
from ext.quant.gguf_header import Stored, read_header
from ext.quant.reading import Packed, library

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PLAIN = {
    **{f"I{bits}": dtypes.integer(bits, signed=True) for bits in (8, 16, 32, 64)},
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}


class GgufReader:
    """One file, or all the shards that its name speaks of."""

    def __init__(self, path: Path) -> None:
        paths = [path]
        if match := _SHARD.fullmatch(path.name):
            paths = [path.with_name(f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}") for n in range(int(match[3]))]
        self.paths = paths or [path]
        self._path = path
        headers = [read_header(each) for each in self.paths]
        self.metadata = headers[0][0]
        if (count := self.metadata.get("split.count", 0)) not in (0, len(headers)):
            raise FileError(
                f"load: {path} is one of {count} shards; give them their names back, NAME-00001-of-NNNNN.gguf and so on"
            )
        self._tensors: dict[str, Stored] = {}
        for _, tensors in headers:
            if twice := tensors.keys() & self._tensors.keys():
                raise FileError(f"load: two shards of {path} hold {min(twice)!r}")
            self._tensors |= tensors
        self.names = list(self._tensors)

    def read(self, name: str, dequantize: bool) -> NDArray[Any] | Packed:
        gguf, tensor = library("gguf"), self._tensors[name]
        kind = tensor.kind.name
        if kind in _PLAIN:
            return tensor.data.view(_PLAIN[kind].dtype).reshape(tensor.shape)
        if kind in TAKE_APART:
            return repacked(tensor)
        if not dequantize:
            raise Unsupported(
                f"load: {name!r} in {self._path} is {kind}, which cannot stay packed; pass dequantize=True"
            )
        if not tensor.data.size:  # the package fails on these
            return np.empty(tensor.shape, np.float32)
        try:
            dense: NDArray[Any] = gguf.quants.dequantize(tensor.data, tensor.kind)
        except NotImplementedError as error:
            raise Unsupported(
                f"load: {name!r} in {self._path} is {kind}, which the gguf package cannot decode"
            ) from error
        return dense
