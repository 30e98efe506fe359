"""A program on a remote device: what travels, what waits, and how failures come back."""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import cli, python

import ext
from ext import FloatTensor, testing
from ext import lang as kl
from ext.errors import (
    BackendUnavailable,
    DeviceMismatch,
    InvalidArgument,
    KindMismatch,
    OutOfBounds,
    OutOfMemory,
    Refusal,
    ResourceLimit,
    ShapeError,
    Unsupported,
)
from ext.testing.capabilities import NO_DLPACK, NO_RECORDINGS, lacking

sys.path.append(str(Path(__file__).parent))
from remote_ops import Data, Extremes, Labelled, Mode, Odd, Pair, Served, Spoiled, swish
from remote_support import Server, eventually

RNG = np.random.default_rng(0)
MATRIX = RNG.standard_normal((8, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def plain():
    with Server("--device", "cpu", "--device", "ndarray", "--max-memory", "64MiB") as server:
        yield server


@pytest.fixture(scope="module")
def trusting():
    with Server("--device", "cpu", "--allow-kernels") as server:
        yield server


@pytest.fixture
def remote(plain):
    yield plain.connect()
    plain.hang_up()


@pytest.fixture
def x(remote):
    return ext.asarray([-1.0, 2.0, 3.0], device=remote)


def trips(device):
    return device.engine.traffic().round_trips


SAMPLE = (
    "device.the_clock_counts_seconds",
    "transfers.every_dtype_survives_a_round_trip[bfloat16]",
    "transfers.views_read_back_at_any_offset_and_stride[float16]",
    "transfers.an_upload_is_a_copy",
    "transfers.a_large_tensor",
    "transfers.threads_share",
    "ops.a_bad_index",
    "limits.the_largest_group",
    "limits.more_than_that",
    "limits.an_impossible_allocation",
    "leaks.device_memory",
    "paged",
)


@pytest.mark.parametrize("words", SAMPLE)
def test_a_sample_of_the_conformance_suite_passes(trusting, words):
    case = next(case for case in testing.cases() if words in case.name)
    assert case.run(trusting.connect()) == ("passed", "")


def test_a_served_device_loses_only_what_needs_the_clients_own_process(trusting):
    assert lacking(trusting.connect()) == lacking(ext.device("cpu")) | {NO_DLPACK, NO_RECORDINGS}


def test_the_plugin_loads_without_grpc_and_says_how_to_reach_a_device():
    python("""
        import sys, ext
        ext.zeros(1, device="meta")
        assert "ext_backend_remote" in sys.modules and "grpc" not in sys.modules
    """)
    status = next(each for each in ext.backends() if each.name == "remote")
    assert not status.available and "remote://host:port" in status.reason


def test_ext_devices_lists_the_servers(plain):
    listed = json.loads(cli("devices", plain.address, "--json").stdout)
    assert [each["name"] for each in listed] == [f"{plain.address}/cpu:0", f"{plain.address}/ndarray:0"]


def test_a_device_that_the_server_lacks_is_named_and_never_replaced(plain):
    assert plain.connect("/ndarray").description.startswith("ndarray:0")
    with pytest.raises(BackendUnavailable, match="no 'cpu:1'; it has cpu:0, ndarray:0"):
        plain.connect("/cpu:1")


@pytest.mark.parametrize("address", ["", "host", "127.0.0.1:0", "127.0.0.1:99999", "me:hunter2@127.0.0.1:1"])
def test_a_bad_address_is_refused_without_being_shown(address):
    with pytest.raises(InvalidArgument, match="remote://host:port") as caught:
        ext.device(f"remote://{address}")
    assert "hunter2" not in str(caught.value)


def test_a_thousand_ops_and_a_read_make_one_round_trip_in_few_frames(remote):
    before = remote.engine.traffic()
    y = ext.zeros(4, device=remote)
    for step in range(1000):
        y = y + step % 3
    assert y.numpy().tolist() == [999] * 4
    after = remote.engine.traffic()
    assert after.round_trips - before.round_trips == 1 and after.frames_sent - before.frames_sent < 200


def test_a_training_step_waits_for_nothing_and_matches_the_local_one(remote):
    def gradient(device):
        def loss(w):
            return ext.nn.cross_entropy(swish(w[::2, 1:5]) @ w[:4, :4].mT, ext.arange(4, device=device))

        return ext.grad(loss)(ext.asarray(MATRIX, device=device))

    before = trips(remote)
    ours = gradient(remote)
    assert trips(remote) == before
    np.testing.assert_allclose(ours.numpy(), gradient("cpu").numpy(), rtol=1e-6)


def test_numbers_that_are_equal_and_not_the_same_get_their_own_plans(remote):
    one = ext.asarray([1], dtype=ext.int32, device=remote)
    assert [(one + n).dtype for n in (1, 1.0, True)] == [ext.int32, ext.float32, ext.int32]
    assert [bool(np.signbit((one * zero).item())) for zero in (0.0, -0.0)] == [False, True]


def test_ops_run_in_the_servers_process(plain, x):
    assert int(Odd.process(x)) == plain.process.pid


def test_structs_travel_both_ways_with_gradients(x):
    before = trips(x.device)
    pair = Served.spread(x, 0.5)
    width = Served.width(Labelled(pair, "abc"))
    assert isinstance(pair, Pair) and trips(x.device) == before
    assert pair.low.numpy().tolist() == [-1.5, 1.5, 2.5] and width.numpy().tolist() == [3, 3, 3]
    assert ext.grad(lambda v: ext.sum(Served.spread(v, 1.0).high * v))(x).numpy().tolist() == [-1, 5, 7]


def test_only_the_server_can_tell_a_data_dependent_shape_or_a_plain_result(x):
    assert Odd.positives(x).numpy().tolist() == [2, 3]
    assert Odd.positives(-x).numpy().tolist() == [1]
    assert Odd.extremes(x) == Extremes(-1, 3) and Odd.extremes(x).most == 3


class Local:
    __ext_local__ = True


def test_plain_values_come_back_as_they_went(x):
    value = {
        "numbers": [1, 1.0, True, -(1 << 100), 2j, float("inf"), np.float16(0.5), np.int8(3)],
        (1, "a"): (range(9, 0, -2), slice(None, 3), ..., b"\0", None, frozenset({1}), Path("a/b")),
        "ours": (ext.bfloat16, x.device, ext.quant.Scheme("int4", 32), Mode.FAST, Extremes(1, 2)),
    }
    assert repr(Odd.echo(x, value)) == repr(value)
    assert Odd.echo(x, np.eye(2, dtype=">f4")).tolist() == [[1, 0], [0, 1]]
    assert Odd.echo(x, [Local(), 1]) == [None, 1]


def test_a_value_that_cannot_travel_is_refused_at_the_call(x):
    deep = []
    deep.append(deep)
    with pytest.raises(KindMismatch, match=r"Odd\.echo: a function cannot travel"):
        Odd.echo(x, lambda: 0)
    with pytest.raises(ResourceLimit, match="32 deep"):
        Odd.echo(x, deep)
    with pytest.raises(ResourceLimit, match="pass large data as tensors"):
        Odd.echo(x, bytes(9 << 20))
    with pytest.raises(DeviceMismatch, match="cpu:0"):
        Odd.echo(x, [ext.zeros(1, device="cpu")])
    assert x.numpy()[1] == 2


def test_a_result_takes_the_predicted_layout_or_fails(remote):
    y = ext.asarray(MATRIX, device=remote)
    np.testing.assert_array_equal(Odd.transposed(y).numpy(), MATRIX.T)
    with pytest.raises(ShapeError, match=r"float32\[7, 64\].*float32\[8, 64\]"):
        Odd.misdeclared(y).numpy()


def test_an_async_op_holds_up_neither_the_event_loop_nor_other_clients(plain, x):
    other = ext.zeros(1, device=plain.connect())
    other.item()

    async def main():
        task, turns = asyncio.create_task(Served.slowly(x, 0.5)), 0
        while not task.done():
            await asyncio.sleep(0.01)
            Odd.process(other).item()
            turns += 1
        return task.result(), turns

    y, turns = asyncio.run(main())
    assert y.numpy().tolist() == [-2, 4, 6] and turns > 5


def test_an_op_with_no_tensor_runs_on_the_server(plain):
    code = f"""
        import ext
        from remote_ops import Data
        device = ext.device({plain.address!r})
        batch, pid = Data.load_batch(4)
        assert batch.device is device and pid == {plain.process.pid} and batch.numpy().tolist() == [[4] * 3] * 2
        device.close()
        again = ext.device({plain.address!r})
        assert Data.load_batch(1)[0].device is again
        other = ext.device({plain.address!r} + "/cpu:0")
        try:
            Data.load_batch(1)
        except ext.errors.InvalidArgument as error:
            assert other.name in str(error)
        else:
            raise SystemExit("it chose between two connections")
    """
    python(code, env={"PYTHONPATH": Path(__file__).parent})


def test_quantized_and_paged_operands_and_the_fft_need_no_flag(remote):
    def results(device):
        w, pool = ext.asarray(MATRIX, device=device), ext.zeros((2, 4, 1, 8), device=device)
        q = ext.quant.quantize(w, "int4")
        table, lengths = ext.asarray([[1, 0]], device=device), ext.asarray([2], device=device)
        ext.nn.paged_write(pool, table, ext.asarray([[0, 1]], device=device), ext.reshape(w[0, :16], (1, 2, 1, 8)))
        attended = ext.nn.paged_attention(ext.reshape(w[1, :8], (1, 1, 8)), pool, pool, table, lengths)
        return ext.nn.linear(w[:1], q[2:]), attended, ext.fft.rfft(w[0, :8], cache=ext.fft.PlanCache())

    before = trips(remote)
    ours = results(remote)
    assert trips(remote) == before
    for got, expected in zip(ours, results("cpu")):
        np.testing.assert_array_equal(got.numpy(), expected.numpy())


@kl.kernel(unchecked=True)
def _shifted(source: kl.In, out: kl.Out, by: int):
    out[kl.global_id()] = source[kl.global_id() + by]


@ext.extension
class Own:
    @staticmethod
    def shifted(x: FloatTensor, by: int) -> FloatTensor:
        raise NotImplementedError

    @staticmethod
    def whose(x: FloatTensor) -> FloatTensor:
        return x * 0 + 1


@ext.implements(Own.shifted, ext.KERNELS)
def _(x, by):
    out = ext.empty_like(x)
    _shifted.launch(x, out, by, threads=x.size)
    return out


@ext.implements(Own.whose, ext.KERNELS)
def _(x):
    return Own.shifted(x, 1)


@kl.elementwise
def cubed(x):
    return x * x * x


def test_a_clients_own_kernel_needs_the_flag_and_a_default_body_does_not(x):
    for call in (lambda: Own.shifted(x, 1), lambda: cubed(x)):
        with pytest.raises(Unsupported, match=r"--import .*test_remote.*--allow-kernels"):
            call()
    with pytest.raises(Unsupported):
        _shifted.launch(x, x, 0, threads=3)
    assert Own.whose(x).numpy().tolist() == [1, 1, 1]


def test_a_clients_own_kernel_is_always_bounds_checked(trusting):
    whole = ext.asarray([1.0, 2.0, 3.0, 4.0], device=trusting.connect())
    assert Own.whose(whole[:3]).numpy().tolist() == [2, 3, 0]
    assert Own.shifted(whole, 1 << 28).numpy().tolist() == [0] * 4
    assert ext.grad(lambda v: ext.sum(cubed(v)))(whole).numpy().tolist() == [3, 12, 27, 48]


@pytest.mark.parametrize(("how", "kind"), [("spoiled", Spoiled), ("key", KeyError), ("refusal", Refusal)])
def test_a_failure_keeps_its_type_and_reaches_only_what_depends_on_it(x, how, kind):
    failed = Odd.fail(x, how)
    later, unrelated = ext.sum(failed[1:] * 2), x + 1
    assert unrelated.numpy().tolist() == [0, 3, 4]
    for each in (later, failed, later):
        with pytest.raises(kind) as caught:
            each.numpy()
        assert type(caught.value) is kind and "Odd.fail" in caught.value.__notes__[0]
    assert how != "key" or caught.value.args == ("missing",)
    assert how != "refusal" or (caught.value.reason, caught.value.numbers) == ("ragged", {"length": 7})
    x.device.synchronize()


def test_the_first_failure_is_the_one_raised(x):
    first, second = Odd.fail(x, "first"), Odd.fail(x, "second")
    with pytest.raises(ZeroDivisionError):
        x.device.synchronize()
    x.device.synchronize()
    with pytest.raises(ZeroDivisionError):
        (second + first).numpy()
    with pytest.raises(ZeroDivisionError):
        Odd.positives(first)


def test_a_failed_write_spoils_its_target_until_all_of_it_is_written(x):
    x[ext.asarray([7], device=x.device)] = 1
    x[:2] = 0
    with pytest.raises(OutOfBounds, match="index 7"):
        x.numpy()
    x[...] = 5
    assert x.numpy().tolist() == [5, 5, 5]


def test_a_wrong_call_raises_at_once(x):
    with pytest.raises(ShapeError, match="do not broadcast"):
        x + x[:2]


def test_memory_that_a_client_has_not_written_is_zeros(plain, remote):
    other = plain.connect()
    for size in (100, 1 << 18):
        for read in (lambda n: ext.empty(n, device=remote), lambda n: Odd.unwritten(ext.empty(n, device=remote))):
            secrets = [ext.full(size, 7.0, device=other) for _ in range(4)]
            del secrets
            other.synchronize()
            assert not read(size).numpy().any()


def test_a_tensor_that_an_extension_keeps_is_not_shared_between_clients(plain, remote):
    mine = Data.kept(remote)
    mine[...] = 9
    remote.synchronize()
    assert Data.kept(plain.connect()).numpy().tolist() == [1] * 4


def test_a_clients_memory_is_limited_and_comes_back(remote):
    with pytest.raises(ResourceLimit, match=str(64 << 20)):
        ext.empty(65 << 20, dtype=ext.uint8, device=remote)
    held = ext.empty(10 << 20, device=remote)
    for over in (ext.empty(10 << 20, device=remote), held + 1):
        with pytest.raises(OutOfMemory, match="--max-memory"):
            over.numpy()
    del held
    assert ext.empty(10 << 20, device=remote)[-1].item() == 0


def test_a_dead_clients_memory_is_freed(plain, remote):
    code = f"""
        import os, signal, ext
        from remote_ops import Data
        device = ext.device({plain.address!r})
        held = ext.zeros(8 << 20, device=device)
        print(Data.bytes_in_use(device), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert int(python(code, env={"PYTHONPATH": Path(__file__).parent}, status=-9).stdout) >= 32 << 20
    eventually(lambda: Data.bytes_in_use(remote) < 32 << 20)


def test_work_starts_without_a_read(plain, remote):
    before = Data.bytes_in_use(watcher := plain.connect())
    held = ext.zeros(8 << 20, device=remote)
    eventually(lambda: Data.bytes_in_use(watcher) >= before + held.size)
