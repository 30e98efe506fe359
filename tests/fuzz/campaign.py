"""Random kernels against the interpreter; random updates in place and op chains, eager and replayed, against NumPy.

python tests/fuzz/campaign.py cuda vulkan --count 2000 --jobs 16
"""

import argparse
import functools
import multiprocessing
import random
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ext
from ext import lang as kl
from ext.testing import assert_close
from ext.testing.conformance.common import INTEGERS, sample
from ext.testing.random_kernels import COLUMNS, RESULTS, ROWS, random_kernel

sys.path.insert(0, str(Path(__file__).parent))
from chains import Chain
from updates import Update

# The shape to allocate, and the view of it that has (ROWS, COLUMNS); the last two do not, and read zeros outside.
VIEWS = [
    ((ROWS, COLUMNS), lambda x: x),
    ((COLUMNS, ROWS), lambda x: x.mT),
    ((2 * ROWS, COLUMNS + 3), lambda x: x[::-2, 3:]),
    ((ROWS, 2 * COLUMNS), lambda x: x[:, ::-2]),
    ((ROWS, 48), lambda x: x[:, :COLUMNS]),
    ((COLUMNS,), lambda x: ext.broadcast_to(x, (ROWS, COLUMNS))),
    ((ROWS - 2, COLUMNS - 5), lambda x: x),
    ((ROWS + 1, 64), lambda x: x),
]


def same(found, expected, what):
    assert found.dtype == expected.dtype, f"{what} is {found.dtype}, not {expected.dtype}"
    assert_close(found, expected, rtol=0, atol=0, what=what)


def check_kernel(seed, devices):
    rng = random.Random(seed)
    dtype = rng.choice([each for each in INTEGERS if all(each in device.properties.dtypes for device in devices)])
    kernel = kl.kernel(text := random_kernel(seed, dtype.name))
    views, aliased = rng.choices(VIEWS, k=2), rng.random() < 0.2

    def result(device, n):
        data = (sample(shape, dtype, seed + n + k) for k, (shape, _) in enumerate(views))
        a, b = (view(ext.asarray(x % 11 if n % 2 else x, device=device)) for x, (_, view) in zip(data, views))
        out = ext.asarray(np.full((ROWS, COLUMNS, RESULTS), 7, dtype.dtype), device=device)
        kernel.launch(a, a[::-1] if aliased else b, out, n, threads=(ROWS, COLUMNS))
        return out.numpy()

    for n in range(1, 5):
        expected = result(ext.device("ndarray"), n)
        for device in devices:
            same(result(device, n), expected, f"on {device} with n={n}, the result of\n{text}")


def check_update(seed, devices):
    update = Update(seed, frozenset.intersection(*(device.properties.dtypes for device in devices)))
    expected = update.in_numpy()
    for device in devices:
        for found, wanted in zip(update.on(device), expected):
            same(found, wanted, f"on {device}, an argument of\n{update.text}\n")


def check_chain(seed, devices):
    chain = Chain(seed, frozenset.intersection(*(device.properties.dtypes for device in devices)))
    eager = functools.partial(chain.run, ext)
    for device in devices:
        # Only the last result and the inputs outlive the replay, which leaves the rest to be fused.
        replayed = ext.jit(lambda arrays: eager(arrays)[-1])
        for turn in range(4):
            with np.errstate(all="ignore"):
                expected = chain.run(np, chain.arrays(turn))
            ours, again = ([ext.asarray(each, device=device) for each in chain.arrays(turn)] for _ in range(2))
            steps = "\n".join(chain.names)
            for position, (found, wanted) in enumerate(zip(eager(ours), expected)):
                same(found.numpy(), wanted, f"on {device}, array {position} of\n{steps}\n")
            with warnings.catch_warnings(action="error", category=UserWarning):  # jit warns where it does not replay
                last = replayed(again)
            for found, wanted in zip((last, *again), (expected[-1], *expected)):
                same(found.numpy(), wanted, f"on {device}, the replay of\n{steps}\n")


def attempt(names, job):
    check, seed = job
    try:
        check(seed, [ext.device(name) for name in names])
    except Exception:
        return f"{check.__name__}({seed}) failed: {traceback.format_exc(limit=-3)}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--count", type=int, default=2000, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--only", choices=("kernel", "update", "chain"))
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    checks = [each for each in (check_kernel, check_update, check_chain) if each.__name__.endswith(options.only or "")]
    jobs = [(check, seed) for seed in range(options.first, options.first + options.count) for check in checks]
    run, failures = functools.partial(attempt, options.devices), 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for done, problem in enumerate(pool.map(run, jobs) if options.jobs > 1 else map(run, jobs), 1):
            failures += bool(problem)
            if problem or done % 200 == 0 or done == len(jobs):
                print(problem or "", f"{done} done, {failures} failed", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
