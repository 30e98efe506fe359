"""Times contenders in turns within one run, and prints their medians beside the target."""

import itertools
import statistics
import sys
import time


def medians(*contenders, repeats=15, calls=1, sync=lambda: None, pause=0.0):
    """Seconds a call for each contender. They take turns, so that drift in the machine hits all alike.

    A `pause` lets one library's threads stop spinning, and a call then wakes the next one's.
    """
    samples = [[] for _ in contenders]
    for turn in range(-2, repeats):
        for contender, times in zip(contenders, samples):
            if pause:
                time.sleep(pause)
                contender()
            sync()
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            sync()
            if turn >= 0:
                times.append((time.perf_counter() - start) / calls)
    return [statistics.median(times) for times in samples]


def rotating(function, sets):
    """Calls `function` on each set of arguments in turn, so that none stays in the cache."""
    turns = itertools.cycle(sets)
    return lambda: function(*next(turns))


def on_gpu(device, *contenders, calls=100):
    """`medians`, waiting for both an `ext` device and PyTorch's GPU."""
    import torch

    import ext

    def sync():
        ext.device(device).synchronize()
        torch.cuda.synchronize()

    return medians(*contenders, calls=calls, repeats=7, sync=sync)


def recorded(device, function, sets):
    """What repeats the launches of `function` on each set of arguments, as one recording with no Python between."""
    from unittest import mock

    from ext.dispatch import watching

    function(*sets[0])
    engine, launches, watcher = device.engine, [], watching.Watcher()
    watcher.allows_replays = True
    with mock.patch.object(engine, "launch", launches.append), watching.also(watcher):
        for arguments in sets:
            function(*arguments)
    recording = engine.record(launches, [])
    return lambda keep=launches: engine.replay(recording, [])


def graphed(function, sets):
    """The same for PyTorch, as a CUDA graph."""
    import torch

    function(*sets[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for arguments in sets:
            function(*arguments)
    return graph.replay


def duration(seconds):
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"


def report(work, ours, peer, theirs, target):
    """One row. `target` is the least that the peer's time over ours should be."""
    verdict = "" if target is None else f"{target:.2f}x {'met' if theirs / ours >= target else 'MISSED'}"
    figures = f"{duration(ours)} | {peer} {duration(theirs)} | {theirs / ours:.2f}x"
    print(f"| {work} | {figures} | {verdict} |", flush=True)


def main(rows):
    """Run the rows that the command line names, or all."""
    print("| work | ext | peer | speed-up | target |\n|---|---|---|---|---|")
    for row in rows:
        if row.__name__ in sys.argv[1:] or not sys.argv[1:]:
            row()
