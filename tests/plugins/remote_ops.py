"""Ops that the servers of the remote tests import, and so do the tests."""

import asyncio
import enum
import os
import time
from typing import Any, NamedTuple

import numpy as np

import ext
from ext import FloatTensor, IntTensor
from ext import lang as kl
from ext.errors import Refusal


@ext.struct
class Pair:
    low: FloatTensor
    high: FloatTensor


@ext.struct
class Labelled:
    pair: Pair
    label: str


class Extremes(NamedTuple):
    least: float
    most: float


class Mode(enum.Enum):
    FAST = 1


class Spoiled(ValueError):
    pass


ERRORS = {
    "spoiled": lambda: Spoiled("the batch is spoiled"),
    "key": lambda: KeyError("missing"),
    "refusal": lambda: Refusal("the run is ragged", "ragged", length=7),
    "first": lambda: ZeroDivisionError("the first"),
    "second": lambda: OverflowError("the second"),
}
_kept = []


@ext.extension(autodiff=True)
class Served:
    @staticmethod
    def spread(x: FloatTensor, by: float) -> Pair:
        return Pair(x - by, x + by)

    @staticmethod
    def width(given: Labelled) -> FloatTensor:
        return (given.pair.high - given.pair.low) * len(given.label)

    @staticmethod
    async def slowly(x: FloatTensor, seconds: float) -> FloatTensor:
        await asyncio.sleep(seconds)
        return x * 2


@ext.extension
class Odd:
    @staticmethod
    def process(x: FloatTensor) -> IntTensor:
        return ext.asarray(os.getpid(), device=x.device)

    @staticmethod
    def positives(x: FloatTensor) -> FloatTensor:
        return ext.asarray(x.numpy()[x.numpy() > 0], device=x.device)

    @staticmethod
    def extremes(x: FloatTensor) -> Extremes:
        return Extremes(float(ext.min(x)), float(ext.max(x)))

    @staticmethod
    def echo(x: FloatTensor, value: Any) -> Any:
        return value

    @staticmethod
    def transposed(x: FloatTensor) -> FloatTensor:
        return (x + 0).mT

    @staticmethod
    def unwritten(x: FloatTensor) -> FloatTensor:
        return ext.empty_like(x)

    @staticmethod
    def fail(x: FloatTensor, how: str) -> FloatTensor:
        raise ERRORS[how]()

    @staticmethod
    def stall(x: FloatTensor, seconds: float) -> FloatTensor:
        time.sleep(seconds)
        return x + 1

    @staticmethod
    def misdeclared(x: FloatTensor) -> FloatTensor:
        return x[1:] + 0


ext.shapes(Odd.fail)(lambda x, how: x)
ext.shapes(Odd.stall)(lambda x, seconds: x)
ext.shapes(Odd.misdeclared)(lambda x: x)


@ext.extension("remote")
class Data:
    @staticmethod
    def load_batch(i: int) -> tuple[FloatTensor, int]:
        return ext.full((2, 3), float(i)), os.getpid()

    @staticmethod
    def kept(device: ext.Device) -> FloatTensor:
        if not _kept:
            _kept.append(ext.asarray(np.ones(4, np.float32), device=device))
        return _kept[0]

    @staticmethod
    def bytes_in_use(device: ext.Device) -> int:
        return device.engine.bytes_in_use()


@kl.elementwise
def swish(x):
    return x / (1 + kl.exp(-x))
