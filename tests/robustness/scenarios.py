"""What needs a process of its own: `python scenarios.py FUNCTION ARGUMENT...`."""

import gc
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ext
from ext.errors import BackendUnavailable, OutOfMemory

DATA = np.arange(16, dtype=np.float32)
warnings.filterwarnings("ignore", "This process .* is multi-threaded")


def chain(x):
    return ext.flip(x * 2 + 1) - x


def sample(device, n, function=chain):
    """A little of everything. A stale argument, program or buffer gives another number."""
    data = DATA + n
    x = ext.asarray(data, device=device)
    assert np.array_equal(function(x).numpy(), (data * 2 + 1)[::-1] - data)
    x * float(n + 1)  # its buffer is free again, with the launch still queued
    y = ext.asarray(-data, device=device)
    assert np.array_equal((y * float(n) - x).numpy(), -data * n - data)


def spectrum(device):
    found = ext.fft.fft(ext.asarray(DATA.astype(np.complex64), device=device))
    assert np.allclose(found.numpy(), np.fft.fft(DATA), atol=1e-3)


def first_use_in_threads(device):
    start, jitted = threading.Barrier(8), []

    def work(n):
        start.wait()
        if n % 4 == 1:
            jitted.append(ext.jit(chain))
        if n % 4 == 2:
            ext.fft.fft, ext.nn.softmax  # noqa: B018
        if n % 4 == 3:
            ext.from_dlpack, ext.linalg, ext.random  # noqa: B018
        sample(device, n)
        if n % 4 == 2:
            spectrum(device)
        start.wait()
        for turn in range(4):
            sample(device, n + turn, jitted[0])

    def guarded(n):
        try:
            work(n)
        except threading.BrokenBarrierError:
            pass
        except BaseException:
            start.abort()
            raise

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(guarded, range(8)))


def in_child(function):
    """Run a function in a forked child, which exits as a script does."""
    if not (child := os.fork()):
        signal.alarm(60)
        function()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def forks(device):
    def after_use():
        sample("cpu", 2, jitted)
        sample("ndarray", 3, jitted)
        if device == "cpu":
            return
        assert {status.name for status in ext.backends() if status.available} <= {"cpu", "meta", "ndarray", "torch"}
        for use in (x.numpy, lambda: x + x, lambda: jitted(x), lambda: ext.device(device)):
            try:
                use()
            except BackendUnavailable as error:
                assert "spawn" in str(error)
            else:
                raise AssertionError(use)

    jitted = ext.jit(chain)
    in_child(lambda: ext.asarray(DATA, device=device).numpy())
    for n in range(2):
        sample(device, n, jitted)
        sample("cpu", n, jitted)
        sample("ndarray", n, jitted)
    x = ext.asarray(DATA, device=device)
    x * 2.0
    in_child(after_use)
    sample(device, 4, jitted)


def fork_within(*places):
    """Fork while another thread stands at each `file:function` in turn, with whatever locks it holds there."""
    places, arrived, resume, jitted = list(places), threading.Semaphore(0), threading.Semaphore(0), []

    def watch(frame, event, _):
        if event == "call" and places and f"{frame.f_code.co_filename}:{frame.f_code.co_name}".endswith(places[0]):
            arrived.release()
            resume.acquire()

    def work():
        jitted.append(ext.jit(chain))
        for n in range(3):
            sample("cpu", n, jitted[0])

    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
        os._exit(0)

    threading.Thread(target=lambda: (sys.setprofile(watch), work()), daemon=True).start()
    while places:
        assert arrived.acquire(timeout=60), places[0]
        in_child(in_a_new_thread)
        del places[0]
        resume.release()


def interrupt_at(*places):
    """Ctrl-C at each `file:function` in turn, on the way to a first result."""

    def watch(frame, event, _):
        if event == "call" and f"{frame.f_code.co_filename}:{frame.f_code.co_name}".endswith(place):
            sys.setprofile(None)
            raise KeyboardInterrupt

    for place in places:
        sys.setprofile(watch)
        try:
            sample("cpu", 1, ext.jit(chain))
        except KeyboardInterrupt:
            continue
        raise AssertionError(place)
    sample("cpu", 1, ext.jit(chain))
    spectrum("cpu")


def interrupt_exits():
    """Ctrl-C at each exit of a context in turn, a lock's too, while a trace's profiling hook is running."""

    def watch(frame, event, arg):
        name = arg.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else None
        if name == "__exit__" and sys.getprofile() is not watch and next(exits) == chosen:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    x, held = ext.asarray(DATA, device="cpu"), []
    sample("cpu", 0, ext.jit(chain))
    for chosen in itertools.count():  # noqa: B007
        exits = itertools.count()
        sys.setprofile(watch)
        try:
            ext.jit(chain)(x)
            break
        except KeyboardInterrupt as error:
            held.append(error)  # as a prompt keeps its last traceback
        finally:
            sys.setprofile(None)
        sample("cpu", 1)
        other = threading.Thread(target=sample, args=("cpu", 2, ext.jit(chain)), daemon=True)
        other.start()
        other.join(60)
        assert not other.is_alive()
    assert len(held) > 3 and next(exits) <= chosen


def interrupts(device, count, seed=0):
    """Ctrl-C at random moments, tracing and compiling included. The wait grows until a turn gets through."""
    armed, jitted, chance, held = False, [], random.Random(int(seed)), []

    def press(number, frame):
        if armed:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    def turn(n):
        jitted[:] = jitted if jitted and n % 16 else [ext.jit(chain)]
        sample(device, n % 64, jitted[0])

    # Other projects' modules need not survive an interrupted import; `interrupt_at` covers ours.
    ext.jit(ext.exp)(ext.asarray(DATA, device=device)).numpy()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, press)
    # Python reports an interrupt within a finaliser, and goes on.
    sys.unraisablehook = lambda found: found.exc_type is KeyboardInterrupt or sys.__unraisablehook__(found)
    warnings.filterwarnings("ignore", "jit runs chain in full")  # such an interrupt also ends the profiling hook
    longest, warm = 1e-3, False
    for n in range(int(count)):
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, longest))
            turn(n)
            armed, warm = False, True
            longest *= 0.7
        except (KeyboardInterrupt, Exception) as error:
            armed = False
            if not isinstance(error.__cause__ or error, KeyboardInterrupt):  # Python wraps one in `__set_name__`
                raise
            held = [*held[-2:], error]  # as a prompt keeps its last traceback
            longest *= 1.05
        signal.setitimer(signal.ITIMER_REAL, 0)
        if warm and n % 4 == 0:
            held = []
            sample(device, n % 61, jitted[0])
    del held
    gc.collect()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ext.device(device).engine.trim()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sample, device, 5, ext.jit(chain)).result()


def leave(device):
    """Exit with everything still going on."""
    global kept
    sample(device, 0)
    kept = [ext.asarray(DATA, device=device)]
    ext.device(device).close()
    x = ext.asarray(np.ones(16 if device == "ndarray" else 1 << 18, np.float32), device=device)
    kept += [kept, x, ext.jit(chain)]
    busy = threading.Semaphore(0)
    sys.setswitchinterval(1e-4)

    def forever(step):
        try:
            for n in itertools.count():
                step(n)
                if n == 1:
                    busy.release()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def compile_(n):
        ext.lang.elementwise(lambda a: a * n)(x)[:1].numpy()

    def queue(n):
        x * 2.0
        if n % 8 == 7:  # with no pause, the other threads would wait behind thousands of launches
            x.device.synchronize()

    for step in (lambda n: kept[3](x).numpy(), queue, compile_):
        threading.Thread(target=forever, args=(step,), daemon=True).start()
    for _ in range(3):
        busy.acquire()
    time.sleep(random.uniform(0, 0.02))
    x * 2.0


def limit_memory(spare):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.getrlimit(resource.RLIMIT_AS)[1]))


def refused(function, *args):
    try:
        function(*args)
    except OutOfMemory:
        return True
    return False


def host_shortage():
    """It needs a malloc that keeps no reserve."""

    @ext.extension("cpu")
    class Ops:
        def twice(x: ext.FloatTensor) -> ext.FloatTensor: ...

        def both(x: ext.FloatTensor) -> tuple[ext.FloatTensor, ext.FloatTensor]: ...

    ext.implements(Ops.twice, "cpu")(lambda x: x * 2)
    ext.implements(Ops.both, "cpu")(lambda x: (x * 2, x[:1] * 2))
    size = 8 << 20
    x, z = ext.ones((size // 4096, 1024), device="cpu"), ext.ones((size // 2048, 256), dtype=ext.complex64)
    jitted, opaque, host = ext.jit(chain), ext.jit(Ops.twice), np.ones((1024, size // 4096), np.float32).T
    uses = [x.numpy, lambda: Ops.twice(x), lambda: Ops.both(x), lambda: ext.fft.fft(z), lambda: opaque(x)]
    uses += [lambda: x + x, lambda: jitted(x), lambda: ext.asarray(host, device="ndarray")]
    for use in (uses[3], uses[4], uses[5], uses[6]):  # they import, trace or compile
        use()
    ext.device("cpu").engine.trim()
    limit_memory(size * 3 // 2)
    for number, use in enumerate(uses[:-1]):
        ballast = ext.empty(size, dtype=ext.uint8)
        assert refused(use), number
        del ballast  # the pool now holds the only room that there is
        assert not refused(use), number
    assert refused(uses[-1])
    sample("cpu", 1, jitted)


def shortage(device):
    """Fill the device, or the address space that its memory is part of."""
    jitted, found, held = ext.jit(chain), ext.device(device), []
    x = ext.asarray(np.ones(1 << 10 if device == "ndarray" else 1 << 21, np.float32), device=device)
    for n in range(2):
        sample(device, n, jitted)
        jitted(x).numpy()
    size = min(found.properties.max_buffer_bytes, 1 << 30)
    if device in ("cpu", "ndarray") or found._software:
        size = 80 << 20
        limit_memory(3 * size + size // 2)
    while not refused(lambda: held.append(ext.empty(size, dtype=ext.uint8, device=device))):
        assert len(held) < 1000
    if device != "ndarray":
        while not refused(lambda: held.append(jitted(x))):
            assert len(held) < 2000
    held.clear()
    ext.empty(size * 3 // 4, dtype=ext.uint8, device=device)  # no spare buffer is of this size
    assert np.all(jitted(x).numpy() == 2)
    sample(device, 2, jitted)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
