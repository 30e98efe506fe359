import json

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.compiler import Lowering, Properties, lower, serial, walk
from ext.errors import CompileError
from ext.lang import aot
from ext.lang.launching import Grid
from ext.testing import interpret
from ext.testing.random_kernels import random_kernel

PROPERTIES = Properties(subgroup_size=32)


def ir_of(text, *args, rank=1, group=None, **options):
    return aot.specialised(kl.kernel(text, **options), args, Grid((64,) * rank, group), PROPERTIES)


def tensor(*shape, dtype=ext.float32):
    return ext.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("seed", range(5))
def test_a_kernel_survives_serialisation(seed):
    shapes = [tensor(5, 37, dtype=ext.int32), tensor(5, 37, dtype=ext.int32), tensor(5, 37, 4, dtype=ext.int32)]
    kernel = ir_of(random_kernel(seed), *shapes, 2, rank=2)
    copy = serial.loads(serial.dumps(kernel))
    assert serial.digest(copy) == serial.digest(kernel)
    parameters = kernel.parameters.pack(2, *(0, 5, 37, 37) * 2, 0, 5, 37, 4, 148, 4, 5, 37)
    results = []
    for each in (kernel, copy):
        buffers = list(np.random.default_rng(seed).integers(-50, 50, (3, 740), np.int32))
        interpret(each, PROPERTIES, buffers, parameters)
        results.append(buffers[2])
    np.testing.assert_array_equal(*results)


def test_ill_formed_ir_is_refused():
    text = serial.dumps(ir_of("def k(x: kl.In, y: kl.Out): y[0] = x[1] * 2.5", tensor(4), tensor(4)))
    data = json.loads(text)
    assert data["version"] == 1
    broken = [
        text[:-5],
        json.dumps({**data, "version": 2}),
        json.dumps({**data, "body": data["body"][::-1]}),
        text.replace('"write"', '"read"'),
        text.replace('["mul","float32"', '["mul","int32"'),
        text.replace('"mul"', '"launch_missiles"'),
    ]
    for each in broken:
        with pytest.raises(CompileError):
            serial.loads(each)


COPY = "def k(x: kl.In, y: kl.Out): y[kl.global_id() * 8 + SHIFT] = kl.load(x, kl.global_id() * 8 + SHIFT, width=8)"


@pytest.mark.parametrize(
    ("make", "shift", "expected"),
    [
        (lambda: tensor(64, dtype=ext.float16), 0, {"read_words": 1}),
        (lambda: tensor(64), 0, {"read_words": 2}),
        (lambda: tensor(63), 0, {"read_words": 2, "read": 8}),
        (lambda: tensor(65)[1:], 0, {"read": 8}),
        (lambda: tensor(64), 1, {"read": 8}),
    ],
)
def test_an_access_is_wide_exactly_where_its_alignment_is_known(make, shift, expected):
    kernel = lower(ir_of(COPY.replace("SHIFT", str(shift)), make(), make()), PROPERTIES, Lowering(words=True))
    reads = [node.op for node in walk(kernel.body) if node.op.startswith("read")]
    assert {op: reads.count(op) for op in reads} == expected


def test_unchecked_removes_the_bounds_tests():
    def branches(unchecked):
        kernel = ir_of("def k(x: kl.InOut): x[kl.global_id()] += 1", tensor(4), unchecked=unchecked)
        return sum(node.op == "if" for node in walk(lower(kernel, PROPERTIES, Lowering(grid=True)).body))

    assert (branches(False), branches(True)) == (2, 0)


def test_indices_are_64_bits_wide_only_when_a_tensor_needs_it():
    text = "def k(x: kl.InOut): x[kl.global_id(), 0] += 1"
    assert [ir_of(text, tensor(rows, 7_864_320)).index for rows in (200, 320)] == [ext.int32, ext.int64]
