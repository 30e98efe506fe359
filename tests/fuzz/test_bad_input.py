"""Whatever the kernel front end, the device parser and the cache are given, only typed errors come out.

`EXT_FUZZ` multiplies the number of trials.
"""

import contextlib
import json
import os
import random

import pytest

import ext
from ext import lang as kl
from ext.backend.plugins import registry
from ext.cache import DiskCache
from ext.compiler import Lowering, lower, serial
from ext.errors import BackendUnavailable, CompileError
from ext.lang import aot
from ext.lang.launching import Grid
from ext.reference.ndarray import PROPERTIES

SCALE = int(os.environ.get("EXT_FUZZ", 1))
ATOMS = """x x[i] x[i] m[i,0] z[i] out i i n f flag v v 0 1 -1 2 3 64 2**31 2**70 1.5 -0.0 1e999 2j True None 'a' ... ()
(i,n) [1,2] x.shape x.dtype m.shape[-1] ext.float16 ext.int8 ext.bool ext.complex64 ext.uint64 int float kl math.pi
range(n) helper unknown held q[0,i]"""
BUILTINS = "abs min max sum len range zip enumerate int float bool complex round pow divmod any all tuple reversed"
CALLEES = [*(f"kl.{name}" for name in kl.__all__), *BUILTINS.split() * 2, "math.floor", "math.log", "helper", "x"]
OPERATORS = "+ - * / // % ** << >> & | ^ @ < <= == != and or is in"
FORMS = """({} if {} else {})|(-{})|(~{})|(not {})|{}[{}]|{}[{}, {}]|{}[{}:{}]|({}, {})|({}).real
|({}).width|({}).dtype|[{} for k in {}]|[{} for k in (1, 2) if {}]|(lambda k: {})({})
|(w := {})|{{{}: {}}}|f'{{i}}'|({} < {} < {})|(*{},)"""
STATEMENTS = """a = {}|a += {}|a, b = {}|out[i] = {}|out[i] = {}|out[{}] = {}|held[{}] += {}|v = {}|i = {}|return {}
|return|{}|assert {}, {}|del a|break|continue|pass|a: int = {}|a, *b = {}
|x.shape = {}|global g|out[i] = a"""
BLOCKS = ["if {}:", "while {}:", "for k in {}:", "for k in range({}):", "for k in kl.unroll({}):", "def inner(a={}):"]


def expression(rng, depth):
    if not depth or rng.random() < 0.25:
        return rng.choice(ATOMS.split())
    parts, pick = [expression(rng, depth - 1) for _ in range(3)], rng.random()
    if pick < 0.3:
        return f"({parts[0]} {rng.choice(OPERATORS.split())} {parts[1]})"
    if pick < 0.75:
        named = [f"{rng.choice(['width', 'dtype', 'default', 'axis', 'key'])}={parts[2]}"] * (rng.random() < 0.15)
        return f"{rng.choice(CALLEES)}({', '.join(parts[: rng.choice([0, 1, 1, 1, 2, 2, 3])] + named)})"
    return rng.choice(FORMS.replace("\n", "").split("|")).format(*parts)


def statements(rng, depth):
    parts = [expression(rng, rng.choice([1, 1, 2])) for _ in range(2)]
    if depth and rng.random() < 0.3:
        body = ["    " + line for _ in range(2) for line in statements(rng, depth - 1)]
        return [rng.choice(BLOCKS).format(*parts), *body]
    return [rng.choice(STATEMENTS.replace("\n", "").split("|")).format(*parts)]


def compiled(seed):
    import math  # noqa: F401 - the text names it

    rng = random.Random(seed)
    lines = ["i, a, held = kl.global_id(), 0, kl.local(4, ext.float32)", "v = kl.load(x, i, width=4)"]
    lines += ["def helper(k, *rest): return k", *statements(rng, 2), "out[0] = a"]
    head = "def fuzzed(x: kl.In, m: kl.In, z: kl.In, q: kl.In, out: kl.InOut, n: int, f: float, flag: bool):"
    text = "\n    ".join([head, *lines])
    x, m, z = (ext.empty(shape, dtype=dtype, device="meta") for shape, dtype in TENSORS)
    try:
        arguments = (x, m, z, QUANTIZED, ext.empty_like(x), 3, 0.5, True)
        kernel = aot.specialised(kl.kernel(text), arguments, Grid((2,), (8,)), PROPERTIES)
    except ext.ExtError as error:
        assert "invalid IR" not in str(error), text
        return None
    except Exception as error:
        raise AssertionError(text) from error
    try:
        lower(kernel, PROPERTIES, Lowering(words=True))
    except Exception as error:
        raise AssertionError(text) from error
    return kernel


TENSORS = [(8, ext.float32), ((8, 2), ext.int16), (8, ext.complex64)]
QUANTIZED = ext.quant.quantize(ext.empty((2, 32), device="meta"), "int4")


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_any_text_compiles_to_valid_ir_or_gets_a_typed_error():
    accepted = sum(compiled(seed) is not None for seed in range(1500 * SCALE))
    assert 100 * SCALE < accepted < 1400 * SCALE


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_damaged_ir_is_refused_or_is_valid():
    text, refused = serial.dumps(next(filter(None, map(compiled, range(99))))), 0
    for seed in range(500 * SCALE):
        rng, data = random.Random(seed), json.loads(text)
        row = rng.choice(data["nodes"])
        row[rng.randrange(6)] = rng.choice([*rng.choice(data["nodes"]), None, -1, 1.5, "x", [[]], {}, [0, 0], 2**70])
        try:
            serial.loads(json.dumps(data))
        except CompileError:
            refused += 1
    assert refused > 250 * SCALE


def test_any_device_name_opens_that_device_or_gets_a_typed_error(monkeypatch):
    def connect(address, options):
        raise BackendUnavailable("this test connects to nothing")

    for name in (status.name for status in ext.backends() if status.name in registry.backends):
        monkeypatch.setattr(registry.backends[name], "connect", connect)
    pieces = ["cpu", "meta", "ndarray", "cuda", "auto", "remote", ":", ":", "://", "0", "1", "00", "-1", "9" * 30, " "]
    pieces += ["\n", "\0", "/", "\u0663", "\u00b2", "CPU", ".", "..", "%s", "{}", "\ud800", "_", "-"]
    opened = 0
    for seed in range(2000 * SCALE):
        rng = random.Random(seed)
        name = "".join(rng.choices(pieces, k=rng.randint(0, 4)))
        spec = rng.choice([name] * 9 + [name.encode(errors="replace"), seed, [name], 1.5])
        options = {rng.choice(["api", "compiler", "token", "ca"]): rng.choice([name, 0, [], b"a"])}
        with contextlib.suppress(ext.ExtError):
            device = ext.device(spec, **options if rng.random() < 0.1 else {})
            opened += 1
            assert name.strip().rstrip("0").rstrip(":") in (device.backend, "auto"), repr(spec)
    assert opened > 20


def test_whatever_stands_in_a_cache_entrys_place_is_a_miss(tmp_path):
    cache, key, payload = DiskCache(tmp_path), "a" * 64, bytes(range(200))
    path = tmp_path / f"{key}.extk"
    cache.put(key, payload)
    whole = path.read_bytes()
    for seed in range(500 * SCALE):
        rng = random.Random(seed)
        start = rng.randrange(len(whole))
        damaged = whole[:start] + rng.randbytes(rng.choice([0, 1, 50])) + whole[start + rng.choice([0, 1, 50, 999]) :]
        path.write_bytes(damaged)
        assert cache.get(key) == (payload if damaged == whole else None)
    for make, remove in ((path.mkdir, path.rmdir), (lambda: path.symlink_to(path), path.unlink)):
        path.unlink(missing_ok=True)
        make()
        assert cache.get(key) is None
        cache.put(key, payload)
        assert cache.get(key) in (None, payload) and cache.usage()[0] <= 1
        remove()
