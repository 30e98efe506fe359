"""Checks a launch's gradient and tangent against central differences, and its batch against a loop.

`python differences.py threads|blocks DEVICE FIRST LAST` does so for a range of seeded random kernels. All is float64.
"""

import re
import sys

import numpy as np
from blocks import drawn, simulated
from blocks.drawn import clip, last  # noqa: F401  (the drawn kernels call these)

import ext
from ext import lang as kl
from ext.errors import NoGradient, ResourceLimit
from ext.testing import random_kernels
from ext.testing.random_kernels import COLUMNS, RESULTS, ROWS

STEP = 1e-7


def as_function(kernel, written, *rest, **grid):
    """A launch as a function of its tensors, which returns copies of those that it writes."""

    def function(*tensors):
        own = [ext.asarray(x, copy=True) if k in written else x for k, x in enumerate(tensors)]
        kernel.launch(*own, *rest, **grid)
        return [own[k] for k in written]

    return function


def check(function, arrays, device, varying=None, modes=("vjp", "jvp", "vmap"), note="", oracle="ndarray"):
    """`function` takes a tensor for each array, and returns a list of tensors."""
    rng = np.random.default_rng(0)
    varying = [k for k, x in enumerate(arrays) if x.dtype.kind in "fc"] if varying is None else varying

    def like(x):
        return (rng.standard_normal(x.shape) + (x.dtype.kind == "c" and 1j * rng.standard_normal(x.shape))).astype(
            x.dtype
        )

    def moved(changes, by):
        return [np.asarray(x + by * changes[k]) if k in changes else x for k, x in enumerate(arrays)]

    def plainly(given):
        return [x.numpy() for x in function(*(ext.asarray(x, device=oracle) for x in given))]

    def slopes(changes):
        pairs = zip(plainly(moved(changes, STEP)), plainly(moved(changes, -STEP)))
        return [(a - b) / (2 * STEP) for a, b in pairs]

    def of_varying(*chosen):
        given = dict(zip(varying, chosen))
        return function(*(given.get(k, x) for k, x in enumerate(tensors)))

    def close(got, want, what):
        scale = max(np.abs(want).max(initial=0), 1)
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * scale, err_msg=f"{what} {note}")

    tensors, changes = [ext.asarray(x, device=device) for x in arrays], {k: like(arrays[k]) for k in varying}
    chosen, values, expected = [tensors[k] for k in varying], plainly(arrays), slopes(changes)
    floats = [k for k, x in enumerate(values) if x.dtype.kind in "fc"]
    if "vjp" in modes:
        weights = {k: like(values[k]) for k in floats}
        results, pullback = ext.vjp(of_varying, *chosen)
        shares = pullback([ext.asarray(weights[k], device=device) if k in floats else None for k in range(len(values))])
        for got, want in zip(results, values):
            close(got.numpy(), want, "result")
        terms = [np.vdot(share.numpy(), changes[k]).real for k, share in zip(varying, shares)]
        close(sum(terms), sum(np.vdot(weights[k], expected[k]).real for k in floats), f"gradient {terms}")
    if "jvp" in modes:
        tangents = ext.jvp(of_varying, chosen, [ext.asarray(changes[k], device=device) for k in varying])[1]
        for k in floats:
            close(tangents[k].numpy(), expected[k], "tangent")
    if "vmap" in modes:
        other = moved(changes, 0.3)
        batches = ext.vmap(of_varying)(*(ext.asarray(np.stack([arrays[k], other[k]]), device=device) for k in varying))
        for got, *want in zip(batches, values, plainly(other)):
            close(got.numpy(), np.stack(want), "batch")


class _FloatWriter(random_kernels._Writer):
    """The statements of the random thread kernels, on floats."""

    def typed(self, text):
        return f"kl.cast({text}, ext.float64)"

    def number(self, depth):
        rng = self.rng
        if depth <= 0:
            return self.typed(rng.choice([*"pqrs" * 3, *self.names, "0.7"]))
        x, y = self.number(depth - 1), self.number(rng.randint(0, depth - 1))
        forms = [f"kl.sin({x} {op} {y})" for op in "+-*"] + [f"{x} / (1 + {y} ** 2)", f"kl.tanh({x}) - {y}"]
        forms += [f"{name}({x}, {y} + 0.01)" for name in ("min", "max", "kl.hypot")]
        forms.append(f"{x} if {self.condition(depth - 1)} else {y}")
        if not self.in_helper:
            row, column = rng.choice(["i", f"int({x}) % {ROWS}"]), rng.choice(["j", "j + 1", "2 * j", "3", f"int({y})"])
            forms += [f"kl.load({rng.choice('ab')}, ({row}, {column}))"] * 4 + [f"held[int({x}) % 4]", "b[0, 1]"]
            forms += [f"{name}({x}, {y})" for name in self.helpers]
        return self.typed(rng.choice(forms))

    def statement(self, depth, in_loop):
        if not self.in_helper and self.rng.random() < 0.1:
            return [f"kl.atomic_add(sums, int({self.number(0)}) % 3, {self.number(1)})"]
        lines = super().statement(depth, in_loop)
        return [re.sub(r"^held\[(.*?) % 4\] =", r"held[int(\1) % 4] =", line) for line in lines]


def check_threads(seed, device, **options):
    writer, rng = _FloatWriter(seed, "float64", False), np.random.default_rng(seed)
    lines = ["i, j = kl.global_id(0), kl.global_id(1)", "held = kl.local(4, ext.float64)"]
    lines += ["p, q, r, s = a[i, j], b[i, j], a[0, j] * 2, out[i, j, 1]", *writer.helper()]
    lines += [line for _ in range(4) for line in writer.statement(3, False)]
    lines += [f"out[i, j, {k}] {'+' * (k == 2)}= {name} + held[{k}]" for k, name in enumerate("pqrs")]
    text = "\n    ".join(["def generated(a: kl.In, b: kl.In, out: kl.InOut, sums: kl.InOut, n: int):", *lines])
    arrays = [rng.uniform(-3, 3, shape) for shape in ((ROWS, COLUMNS), (ROWS, COLUMNS), (ROWS, COLUMNS, RESULTS), 3)]
    function = as_function(kl.kernel(text), [2, 3], seed % 4 + 1, threads=(ROWS, COLUMNS))
    check(
        function, arrays, device, [[0, 1, 2, 3], [0, 1], [1, 2]][seed % 3], note=f"of seed {seed}:\n{text}", **options
    )


def check_blocks(seed, device, **options):
    """Returns False for a kernel that has nothing to check."""
    found, rng = drawn.Drawn(seed, 70), np.random.default_rng(seed)
    text = re.sub(
        r"(kl\.zeros\(\(.*\))\)", r"\1, ext.float64)", found.text.replace(f"ext.{found.factor}", "ext.float64")
    )
    text, arrays = text.replace("kl.sort", "kl.sin"), []
    for name, (values, _, _) in found.arrays.items():
        counts = values.dtype == np.int32 and f"{name}[0]" in text
        arrays.append(values if counts else np.where(values == values, rng.uniform(-0.8, 0.8, values.shape), np.nan))
    written = [k for k, role in enumerate(found.roles.values()) if role != "In"]
    varying = [
        k for k, x in enumerate(arrays) if x.dtype.kind == "f" and rng.random() < (0.4 if k in written else 0.85)
    ]
    if not (written and varying):
        return False
    sizes = {name: size for name, size in found.schedule.items() if len(name) == 1}
    function = as_function(kl.block(text).schedule(**sizes), written, 0)
    check(function, arrays, device, varying, note=f"of seed {seed}, {sizes}, {varying}:\n{text}", **options)
    return True


if __name__ == "__main__":
    import traceback

    level, name, start, stop = sys.argv[1:5]
    failed = 0
    for seed in range(int(start), int(stop)):
        try:
            globals()[f"check_{level}"](seed, simulated.device(name))
        except (NoGradient, ResourceLimit) as refusal:
            print(f"seed {seed} is refused: {refusal}"[:400], flush=True)
        except Exception:
            failed += 1
            print(f"seed {seed} on {name}:", traceback.format_exc(limit=-4)[:3500], flush=True)
    print(f"{level} on {name}: {failed} of {int(stop) - int(start)} failed")
    sys.exit(bool(failed))
