"""Compares `backend="ext"` with eager PyTorch on a seeded sample of PyTorch's op database, results and gradients.

python tests/aten/op_database.py [--count 200] [--seed 0] [--device vulkan] [--samples 1] [OP ...]
"""

import argparse
import collections
import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from ext.aten.backend import compile_graph
from ext.errors import Unsupported

DTYPES = {torch.float32: 12, torch.int64: 2, torch.bfloat16: 2, torch.bool: 1, torch.float64: 1, torch.uint8: 1}
# Their results are uninitialised, or drawn from another generator than PyTorch's.
UNCOMPARABLE = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "exponential", "geometric", "cauchy")
UNCOMPARABLE += ("multinomial", "rrelu", "resize_", "fractional_max_pool", "lowrank", "jiterator")


def outcome_of(function, sample, gradients):
    """The results, and the gradients of a weighted sum of them."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    result = function(*args, **kwargs)
    inputs = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
    results = pytree.tree_leaves(result)
    tracked = [x for x in pytree.tree_leaves(sample.output_process_fn_grad(result)) if getattr(x, "requires_grad", 0)]
    if not (gradients and inputs and tracked):
        return results, ()
    weights = [torch.linspace(0.5, 1.5, x.numel()).reshape(x.shape).to(x.dtype) for x in tracked]
    return results, torch.autograd.grad(tracked, inputs, weights, allow_unused=True, materialize_grads=True)


def compare(found, expected, dtype):
    tolerance = 5e-2 if dtype is torch.bfloat16 else 2e-4 if dtype is not torch.float64 else 1e-7
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def verdict(op, sample, dtype, gradients, options):
    """One of "passed", "fell back", "skipped" and "FAILED", and why."""

    def run(backend, **more):
        torch._dynamo.reset()
        return outcome_of(torch.compile(lambda *a, **k: op.op(*a, **k), backend=backend, **more), sample, gradients)

    def counted(*args, **kwargs):
        graphs.append(None)
        return compile_graph(*args, **kwargs)

    graphs = []
    try:
        expected = outcome_of(op.op, sample, gradients)
    except Exception:
        return "skipped", "eager PyTorch raises"
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compare(run(counted, options=options), expected, dtype)
    except Exception as error:
        if isinstance(error, Unsupported) and "ext cannot run" in str(error):
            return "fell back", str(error)
        try:
            compare(run("aot_eager"), expected, dtype)
        except Exception:
            return "skipped", "PyTorch's own aot_eager backend fails too"
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if left := [str(each.message).split()[4] for each in caught if "stays in PyTorch" in str(each.message)]:
        return "fell back", " ".join(left)
    return ("passed", "") if graphs else ("skipped", "Dynamo makes no graph")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", help="names in the database; by default, a sample")
    parser.add_argument("--count", type=int, default=200, help="of ops")
    parser.add_argument("--samples", type=int, default=1, help="of inputs, for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if not any(word in op.name for word in UNCOMPARABLE)]
    random.Random(given.seed).shuffle(ops)
    counts = collections.Counter()
    for op in [op for op in ops if op.name in given.ops] if given.ops else ops[: given.count]:
        draw = random.Random(f"{given.seed} {op.full_name}")
        dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
        for _ in range(given.samples if dtypes else 0):
            (dtype,) = draw.choices(dtypes, [DTYPES[each] for each in dtypes])
            gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            if samples := list(op.sample_inputs("cpu", dtype, requires_grad=gradients)):
                index = draw.randrange(len(samples))
                found, why = verdict(op, samples[index], dtype, gradients, {"device": given.device})
                counts[found] += 1
                print(f"{found}: {op.full_name} {dtype} #{index} {why}", flush=True)
    run = counts.total() - counts["skipped"]
    print(f"{dict(counts)}: {counts['passed'] / run:.1%} wholly in ext, {1 - counts['FAILED'] / run:.1%} right")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
