"""Reads the data for `train.py`: scikit-learn's digits, or an .npz of samples and labels."""

from __future__ import annotations

import io
import math
import os
import re
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

Array = NDArray[Any]

_NAMES = (("x", "y"), ("data", "target"), ("images", "labels"), ("features", "labels"), ("arr0", "arr1"))
_TEST_WORDS = ("test", "val", "valid", "validation")
_HELD_OUT = 0.25


class DataError(Exception):
    """The data cannot be used."""


class Split(NamedTuple):
    """Scaled float32 samples with int32 labels that count from 0."""

    x: Array
    labels: Array
    held_x: Array
    held_labels: Array
    classes: int


def load(path: str | None, seed: int) -> Split:
    """Read and split the data. A file with both training and test arrays keeps its own split."""
    parts = [_checked(*pair) for pair in (_digits() if path is None else _read(path))]
    if len({x.shape[1] for x, _ in parts}) > 1:
        raise DataError("the training and the test samples differ in size")
    x = np.concatenate([x for x, _ in parts])
    names, labels = np.unique(np.concatenate([y for _, y in parts]), return_inverse=True)
    if not 2 <= len(names) <= len(x) // 2:
        raise DataError(
            f"{len(x)} samples have {len(names)} different labels; it takes two or more classes of several samples"
        )
    order = np.arange(len(x)) if len(parts) == 2 else np.random.default_rng(seed).permutation(len(x))
    train, held = np.split(order, [len(parts[0][0]) if len(parts) == 2 else round(len(x) * (1 - _HELD_OUT))])
    # Each feature is scaled by its range, which unlike its deviation does not blow up a pixel that is rarely set.
    x = 2 * (x - x[train].mean(axis=0)) / np.where((spread := np.ptp(x[train], axis=0)) > 0, spread, np.inf)
    x, labels = x.astype(np.float32), labels.astype(np.int32)
    return Split(x[train], labels[train], x[held], labels[held], len(names))


def _digits() -> list[tuple[Array, Array]]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise DataError("the digits come with scikit-learn; install it, or pass --data FILE.npz") from None
    return [load_digits(return_X_y=True)]


def _read(path: str) -> list[tuple[Array, Array]]:
    try:
        with open(path, "rb") as file:
            if file.read(2) != b"PK":
                raise ValueError("it is not an .npz archive")
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            if any(each.compress_size > os.path.getsize(path) for each in members.values()):
                raise ValueError("it states more bytes than it has")
            pairs = _pairs(list(members))
            found = [
                (_array(x, archive.read(members[x]), "float"), _array(y, archive.read(members[y]), "str"))
                for x, y in pairs
            ]
    except DataError:
        raise
    except Exception as error:  # a damaged archive can fail in zipfile, zlib or NumPy
        raise DataError(f"cannot read {path}: {error}; write it with numpy.savez(path, x=samples, y=labels)") from error
    if not found:
        raise DataError(f"{path} holds {', '.join(members) or 'nothing'}; it needs arrays named x and y")
    return found


def _pairs(names: list[str]) -> list[tuple[str, str]]:
    """The names of the samples and labels to train on and, if there are any, to test on."""
    plain = {re.sub(r"[\W_]", "", name.lower()): name for name in names}

    def marked(*words: str) -> list[tuple[str, str]]:
        """The first pair such as X_train and y_train, or train_images and train_labels."""
        pairs = (pair for word in words for x, y in _NAMES for pair in ((x + word, y + word), (word + x, word + y)))
        return [(plain[x], plain[y]) for x, y in pairs if x in plain and y in plain][:1]

    train, test = marked("train"), marked(*_TEST_WORDS)
    return train + test if train and test else marked("") or train


def _array(name: str, data: bytes, remedy: str) -> Array:
    """The array in an .npy file. NumPy would allocate whatever size its header states."""
    file = io.BytesIO(data)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise DataError(
            f"cannot read {name}: it holds pickled Python objects, as arrays from pandas may; "
            f"save numpy.asarray({name}).astype({remedy})"
        )
    if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise ValueError(f"{name} states {dtype} of shape {shape}, and has {len(data) - file.tell()} bytes")
    return npy.read_array(io.BytesIO(data))


def _checked(x: Array, y: Array) -> tuple[Array, Array]:
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise DataError(f"the samples must be real numbers, one row each, not {x.dtype} of shape {x.shape}")
    if y.size == len(x) and len(x) in y.shape:  # a row or a column
        y = y.ravel()
    if (
        y.ndim == 2
        and y.shape[1] > 1
        and y.dtype.kind in "biuf"
        and np.isin(y, (0, 1)).all()
        and (y.sum(axis=1) == 1).all()
    ):
        y = y.argmax(axis=1)  # one-hot
    if y.shape != (len(x),):
        remedy = "; put the samples on the first axis" * (y.size in x.shape[1:] or y.shape[1:] == (len(x),))
        raise DataError(f"{len(x)} samples need {len(x)} labels, and the labels have shape {y.shape}{remedy}")
    x = x.reshape(len(x), -1).astype(np.float64)
    if not np.isfinite(x).all():
        raise DataError(f"sample {np.argwhere(~np.isfinite(x))[0, 0]} holds NaN or infinity; fill or drop it")
    if y.dtype.kind not in "biuUS" and not (y.dtype.kind == "f" and np.isfinite(y).all() and (y == y.round()).all()):
        raise DataError("the labels must be whole numbers or strings")
    return x, y
