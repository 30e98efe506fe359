"""The remote backend on loopback, against a real server on `cpu`: python tests/benchmarks/remote.py [ROW ...]"""

import contextlib
import multiprocessing
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from harness import duration, main, medians, report

import ext

GIB, CHUNK = 1 << 30, 1 << 20


@contextlib.contextmanager
def server():
    command = [sys.executable, "-m", "ext", "serve", "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.kill()


def memory(pid, field):
    """A figure of a process in bytes: VmRSS now, or its peak, VmHWM."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def row(work, figure, beside, target, met):
    print(f"| {work} | {figure} | {beside} | | {target} {'met' if met else 'MISSED'} |", flush=True)


def chained_ops():
    def chain(device):
        x = ext.asarray(np.zeros(16, np.float32), device=device)

        def run():
            y = x
            for _ in range(1000):
                y = y + 1
            assert y.numpy()[0] == 1000

        return run

    with server() as (address, _):
        device = ext.device(address)
        remote = chain(device)
        ours, local = (seconds / 1000 for seconds in medians(remote, chain(ext.device("cpu")), repeats=31))
        before = device.engine.traffic()
        remote()
        trips, frames = (now - then for now, then in zip(device.engine.traffic()[:2], before))
    row("1,000 chained ops and a read, an op", duration(ours), f"local cpu {duration(local)}", "40 us", ours <= 40e-6)
    row("their round trips", f"{trips}, in {frames} frames", "", "5", trips <= 5)


def replayed_ops():
    def chain(x):
        for _ in range(200):
            x = x + 1
        return x

    with server() as (address, _):
        x, jitted = ext.zeros(16, device=ext.device(address)), ext.jit(chain)
        ours, eager = medians(lambda: jitted(x).numpy(), lambda: chain(x).numpy(), repeats=31)
    report("a replay of 200 ops and a read", ours, "eager", eager, 1.0)


def _bare_server(ports):
    """The least that moves an array into another over gRPC, in either direction."""
    held = np.empty(GIB, np.uint8)

    def put(chunks, context):
        for position, chunk in enumerate(chunks):
            held[position * CHUNK : (position + 1) * CHUNK] = np.frombuffer(chunk, np.uint8)
        return b""

    def get(request, context):
        return (held[start : start + CHUNK].tobytes() for start in range(0, GIB, CHUNK))

    methods = {"put": grpc.stream_unary_rpc_method_handler(put), "get": grpc.unary_stream_rpc_method_handler(get)}
    bare = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("bare", methods)])
    ports.put(bare.add_insecure_port("127.0.0.1:0"))
    bare.start()
    bare.wait_for_termination()


def transfers():
    data = np.random.default_rng(0).integers(0, 256, GIB, np.uint8)
    spawn = multiprocessing.get_context("spawn")
    bare = spawn.Process(target=_bare_server, args=(ports := spawn.Queue(),), daemon=True)
    bare.start()
    channel = grpc.insecure_channel(f"127.0.0.1:{ports.get()}", [("grpc.enable_http_proxy", 0)])

    def bare_put():
        channel.stream_unary("/bare/put")(data[start : start + CHUNK].tobytes() for start in range(0, GIB, CHUNK))

    def bare_get():
        out = np.empty(GIB, np.uint8)
        for position, chunk in enumerate(channel.unary_stream("/bare/get")(b"")):
            out[position * CHUNK : (position + 1) * CHUNK] = np.frombuffer(chunk, np.uint8)
        return out

    with server() as (address, _):
        device = ext.device(address)

        def put():
            x = ext.asarray(data, device=device)
            device.synchronize()
            return x

        ours, theirs = medians(put, bare_put, repeats=7)
        report("1 GiB to the server", ours, "bare gRPC", theirs, 0.8)
        x = put()
        ours, theirs = medians(x.numpy, bare_get, repeats=7)
        report("1 GiB from the server", ours, "bare gRPC", theirs, 0.8)
        assert np.array_equal(x.numpy(), data) and np.array_equal(bare_get(), data)
    bare.kill()


def _there_and_back(address, peaks):
    device = ext.device(address)
    data = np.full(GIB, 7, np.uint8)
    x = ext.asarray(data, device=device)
    del data
    assert x.numpy()[::4097].min() == 7
    peaks.put(memory("self", "VmHWM"))


def transfer_memory():
    spawn = multiprocessing.get_context("spawn")
    with server() as (address, pid):
        spawn.Process(target=_there_and_back, args=(address, peaks := spawn.Queue())).start()
        for side, peak in (("client", peaks.get()), ("server", memory(pid, "VmHWM"))):
            row(f"the {side}'s peak memory, 1 GiB each way", f"{peak / GIB:.2f} GiB", "", "1.3 GiB", peak <= 1.3 * GIB)


def many_clients():
    """Each client connects, works and leaves, over and over. A token of its own gives it a connection of its own."""

    def client(number):
        steps = 0
        while time.monotonic() < end:
            device = ext.device(address, token=f"client{number}")
            w = ext.asarray(np.full((128, 128), number, np.float32), device=device)
            for step in range(20):
                assert float(ext.max((w + step) @ ext.ones((128, 8), device=device))) == 128 * (number + step)
            steps += 20
            device.close()
        return steps

    with server() as (address, pid), ThreadPoolExecutor(32) as threads:
        end = time.monotonic() + 70
        clients, samples = threads.map(client, range(32)), []
        time.sleep(10)
        while time.monotonic() < end:
            samples.append(memory(pid, "VmRSS") / (1 << 20))
            time.sleep(1)
        steps = sum(clients)
    first, last = np.median(samples[:10]), np.median(samples[-10:])
    figure = f"{first:.0f} MiB, then {last:.0f} MiB"
    row(f"the server's memory over a minute of 32 clients ({steps} steps)", figure, "", "+5%", last <= 1.05 * first)


if __name__ == "__main__":
    main([chained_ops, replayed_ops, transfers, transfer_memory, many_clients])
