"""The cpu backend's generated code: which instructions it holds, and that gangs behave as separate threads do."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import Mock

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.errors import BackendUnavailable
from ext.testing.random_kernels import RESULTS, random_kernel

backend = pytest.importorskip("ext_backend_cpu")


@pytest.fixture(scope="module", params=["native", "haswell"])
def cpu(request: pytest.FixtureRequest) -> Iterator[ext.Device]:
    """A device of its own, so that the one which other tests share stays open."""
    plugin = backend.CpuBackend()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXT_CPU_TARGET", request.param)
        try:
            engine = plugin.open(0)
        except BackendUnavailable as error:
            pytest.skip(str(error))
    yield ext.Device("cpu", 0, plugin.probe()[0], engine)
    engine.close()


def agree(cpu: ext.Device, kernel: Any, arrays: list[Any], *numbers: Any, **grid: Any) -> None:
    """The last array ends up as it does in the interpreter."""
    results = []
    for device in (cpu, ext.device("ndarray")):
        tensors = [ext.asarray(array.copy(), device=device) for array in arrays]
        kernel.launch(*tensors, *numbers, **grid)
        results.append(tensors[-1].numpy())
    np.testing.assert_array_equal(results[0], results[1])


def integers(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).integers(-20, 20, shape, np.int32)


def assembly(target: str, monkeypatch: pytest.MonkeyPatch, run: Callable[[ext.Device], object]) -> str:
    """The machine code, for a target, of the one kernel that `run` launches."""
    device = ext.device("cpu")
    load = Mock(wraps=device.engine.load)
    monkeypatch.setattr(device.engine, "load", load)
    device.engine.cache.clear()
    run(device)
    return str(backend.CpuBackend().targets()[target]().assembly(load.call_args.args[0]))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("haswell", r"vfn?madd\d+ps.*ymm"),
        ("skylake-avx512", r"vfn?madd\d+ps.*zmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_scalar_maths_becomes_vector_instructions_and_calls_nothing(
    target: str, instruction: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    @kl.elementwise
    def mixed(x: Any) -> Any:
        return kl.tanh(x) * kl.exp(x)

    text = assembly(target, monkeypatch, lambda device: mixed(ext.ones(99, dtype=ext.float16, device=device)))
    assert re.search(instruction, text)
    assert not re.search(r"tanhf|expf|fmaf|__\w*(hf|h2f|f2h)", text)


def test_a_loop_of_ragged_length_still_reads_consecutive_memory(monkeypatch: pytest.MonkeyPatch) -> None:
    @kl.kernel
    def strided(x: kl.In, out: kl.Out) -> None:
        total = 0.0
        for k in range(kl.global_id(), x.shape[0], 64):
            total += x[k]
        out[kl.global_id()] = total

    def run(device: ext.Device) -> None:
        strided.launch(ext.ones(999, device=device), ext.ones(64, device=device), threads=64)

    assert "gather" not in assembly("skylake-avx512", monkeypatch, run)


@pytest.mark.parametrize("seed", range(100, 104))
def test_divergent_control_flow_matches_the_interpreter(cpu: ext.Device, seed: int) -> None:
    shape = (3, 150)
    arrays = [integers(*shape, seed=seed), integers(*shape), integers(*shape, RESULTS)]
    agree(cpu, kl.kernel(random_kernel(seed)), arrays, 1 + seed % 4, threads=shape)


def cooperative_kernel(seed: int) -> str:
    """Source in which values, local arrays and ragged loops lie between barriers in nested uniform control flow."""
    rng = random.Random(seed)

    def term() -> str:
        return rng.choice(["p", "q", "t", "u", "n", "x[g, t]", "x[g, (t + u) % size]", "held[u % 3]", "held[q % 3]"])

    def suite(depth: int, in_loop: bool) -> list[str]:
        return ["    " + line for _ in range(rng.randint(1, 3)) for line in statement(depth, in_loop)]

    def statement(depth: int, in_loop: bool) -> list[str]:
        name, k = rng.choice("pq"), f"k{depth}"
        exchange = [f"box[t] = {term()}", "kl.barrier()", f"{name} += box[({term()}) % size]", "kl.barrier()"]
        flat = [
            exchange,
            exchange,
            [f"{name} = kl.group_{rng.choice(['sum', 'max', 'scan'])}({term()}) % 50 + {term()}"],
            [f"u = (u * 3 + x[g, {rng.randint(0, 2)}]) % 7"],
            [f"if {term()} % 3 == 0:", f"    held[{term()} % 3] = {term()}"],
            [f"for r in range(t, {term()} % 99, 9):", f"    {name} ^= x[g, r]", f"    if {name} > 9: break"],
            ["if u == 2:", f"    {rng.choice(['break', 'continue']) if in_loop else 'u = 5'}"],
        ]
        if not depth or rng.random() < 0.5:
            return rng.choice(flat)
        if rng.random() < 0.5:
            return [f"for {k} in range(n + g % 2):", f"    u += {k}", *suite(depth - 1, True)]
        return ["if (u + g) % 2 == 0:", *suite(depth - 1, in_loop), "else:", *suite(depth - 1, in_loop)]

    lines = [
        "g, t, size = kl.group_id(), kl.local_index(), kl.group_size(None)",
        "box, held = kl.shared(size, ext.int32), kl.local(3, ext.int32)",
        "p, q, u = x[g, t], t, n",
        "for k in kl.unroll(3): held[k] = t + k",
        *(line for _ in range(5) for line in statement(2, False)),
        "if t % 5 == 4: return",
        "out[g, t] = p * 31 + q + u + held[1]",
    ]
    return "def cooperative(x: kl.In, out: kl.InOut, n: int):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(("seed", "group"), list(enumerate([1, 5, 37, 64, 100, 256])))
def test_barriers_match_the_interpreter(cpu: ext.Device, seed: int, group: int) -> None:
    arrays = [integers(7, group, seed=seed), integers(7, group)]
    agree(cpu, kl.kernel(cooperative_kernel(seed)), arrays, 2, groups=7, group=group)


def test_threads_with_wide_vectors_take_turns_at_barriers(cpu: ext.Device) -> None:
    @kl.kernel
    def rotate(x: kl.In, out: kl.Out) -> None:
        t, box = kl.local_id(), kl.shared(48, ext.int32)
        own = kl.load(x, (kl.group_id(), t * 16), width=16)
        kl.store(box, t * 16, own)
        kl.barrier()
        kl.store(out, (kl.group_id(), t * 16), own - kl.load(box, (t + 1) % 3 * 16, width=16))

    agree(cpu, rotate, [integers(4, 41), integers(4, 41)], groups=4, group=3)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_any_constant_stride_keeps_to_its_own_elements(cpu: ext.Device, dtype: str) -> None:
    @kl.kernel
    def spread(x: kl.In, out: kl.InOut) -> None:
        i = kl.global_id()
        for row, stride in enumerate((-1, 1, 2, 3, 4)):
            start = 90 if stride < 0 else -3
            kl.store(out, (row, start + i * stride), kl.load(x, start + i * stride + 1, 0))

    agree(cpu, spread, [integers(101).astype(dtype), integers(5, 101).astype(dtype)], threads=100)


@pytest.mark.parametrize("threads", [(50, 9, 1), (1, 70, 3), (3, 2, 129)])
def test_each_thread_of_any_grid_runs_once(cpu: ext.Device, threads: tuple[int, ...]) -> None:
    @kl.kernel
    def count(out: kl.InOut) -> None:
        for _ in range(out.shape[0] // 51):
            out[kl.global_id(0), kl.global_id(1), kl.global_id(2)] += 1

    agree(cpu, count, [integers(51, 71, 130)], threads=threads)


@pytest.mark.parametrize("rows", [1, 4, 7])
def test_rows_that_share_their_loads_still_write_once_each(cpu: ext.Device, rows: int) -> None:
    @kl.kernel
    def product(a: kl.In, b: kl.In, c: kl.InOut) -> None:
        i, j = kl.global_id(0), kl.global_id(1)
        total = c[i, j]
        for k in range(a.shape[1]):
            total += a[i, k] * b[k, j]
        if j % 3:
            c[i, j] = total

    agree(cpu, product, [integers(9, 11), integers(11, 150), integers(9, 150)], threads=(rows, 149))


@pytest.mark.parametrize("shape", [(37, 1), (37, 3), (2, 19, 7), (1, 70), (50, 45)])
def test_short_and_transposed_rows_are_each_covered_once(cpu: ext.Device, shape: tuple[int, ...]) -> None:
    a, b = integers(*shape), integers(*shape[:-2], *shape[:-3:-1], seed=1)
    x, y = ext.asarray(a, device=cpu), ext.asarray(b, device=cpu)
    x += y.mT
    x += x[..., :1] * 1
    np.testing.assert_array_equal(x.numpy(), (a + b.mT) + (a + b.mT)[..., :1])
