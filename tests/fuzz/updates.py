"""Random kernels that load and store one array, as scalars, vectors and atomics, at indices that meet at run time."""

import random
from types import SimpleNamespace

import numpy as np

import ext
from ext import lang as kl

THREADS, OWNED = 160, 4
# The index of a thread's own element, the buffer's shape, and whether those elements are adjacent.
LAYOUTS = [
    ("(i, {})", (THREADS, OWNED), True),
    ("({}, i)", (OWNED, THREADS), False),
    ("i + n * {}", (THREADS * OWNED,), False),
    ("i * 4 + {}", (THREADS * OWNED,), True),
]
INDICES = [
    "p[i, {k}]",
    "{k}",
    "({a} + p[i, {k}]) % m",
    "min({a} + 1, m - 1)",
    "{a} + 1 if {a} + 1 < m else {a}",
    "{a} if p[i, {k}] < 2 else {k}",
]
GUARDS = ["", "", "", "if p[i, {k}] < 2: ", "for _ in range(p[i, {k}]): "]
MEMORIES = ["buffer", "buffer", "shared", "local"]
DTYPES = [ext.int8, ext.int16, ext.int32, ext.int64, ext.float16, ext.float32, ext.float64]


def vector_at(x, index, width=4):
    start = np.ravel_multi_index(np.index_exp[index], x.shape)
    return x.reshape(-1)[start : start + width]


IN_NUMPY = dict.fromkeys(("In", "Out", "InOut")) | {
    "shared": np.empty,
    "local": np.empty,
    "load": vector_at,
    "store": lambda x, index, value: np.copyto(vector_at(x, index), value),
    "atomic_add": np.add.at,
}


class Update:
    """The read-only `y` has the dtype of the updated `data`, and either may be the first to be read."""

    def __init__(self, seed, dtypes):
        rng = random.Random(seed)
        self.seed, self.unchecked = seed, rng.random() < 0.5
        dtype, memory = rng.choice([each for each in DTYPES if each in dtypes]), rng.choice(MEMORIES)
        self.dtype = dtype.dtype
        index, self.shape, adjacent = rng.choice(LAYOUTS)
        lines = ["i = kl.global_id()", "a0 = i % 2"]
        for k in range(1, 4):
            lines.append(f"a{k} = " + rng.choice(INDICES).format(a=f"a{rng.randrange(k)}", k=rng.randrange(OWNED)))

        outside = [f"data[{index.format(k)}]" for k in range(OWNED)]
        if memory == "local":
            index, adjacent = "{}", True
        inside = [f"x[{index.format(k)}]" for k in range(OWNED)]
        copies = [] if memory == "buffer" else list(zip(inside, outside))
        shape = OWNED if memory == "local" else self.shape
        lines.append(f"x = kl.{memory}({shape}, data.dtype)" if copies else "x = data")
        lines += [f"{own} = {stored}" for own, stored in copies]

        def at():
            return index.format(f"a{rng.randrange(4)}")

        def load():
            lane = f"kl.load(x, {index.format(0)}, width=4)[{rng.randrange(4)}]"
            return rng.choice([f"x[{at()}]"] * 3 + [f"y[i, a{rng.randrange(4)}]"] * 2 + [lane] * adjacent)

        def store(value):
            whole = f"kl.store(x, {index.format(0)}, kl.load(y, (i, 0), width=4) - {value})"
            atomic = [f"kl.atomic_add(x, {at()}, {value})"] * (dtype.itemsize == 4 and memory != "local")
            return rng.choice([f"x[{at()}] = {value} - {load()}"] * 5 + [whole] * adjacent + atomic)

        values = []
        for _ in range(rng.randint(5, 14)):
            if not values or rng.random() < 0.45:
                values.append(f"v{len(values)}")
                lines.append(f"{values[-1]} = {load()}")
            else:
                lines.append(rng.choice(GUARDS).format(k=rng.randrange(OWNED)) + store(rng.choice(values)))
        lines += [f"{stored} = {own}" for own, stored in copies]
        lines += [f"out[i, {k}] = {rng.choice(values)}" for k in range(OWNED)]
        head = "def update(data: kl.InOut, y: kl.In, p: kl.In, out: kl.Out, n: int, m: int):"
        self.text = "\n    ".join([head, *lines])

    def arrays(self):
        rng, table = np.random.default_rng(self.seed), (THREADS, OWNED)
        x, y = (rng.integers(-9, 10, shape).astype(self.dtype) for shape in (self.shape, table))
        return x, y, rng.integers(OWNED, size=table, dtype=np.int32), np.zeros_like(y)

    def in_numpy(self):
        """The arguments after each thread has run as plain Python."""
        arrays, threads = self.arrays(), iter(range(THREADS))
        names = {"kl": SimpleNamespace(**IN_NUMPY, global_id=lambda: next(threads))}
        exec(self.text, names)
        with np.errstate(over="ignore"):
            for _ in range(THREADS):
                names["update"](*arrays, THREADS, OWNED)
        return arrays

    def on(self, device):
        tensors = [ext.asarray(each, device=device) for each in self.arrays()]
        grid = {"groups": THREADS // 32, "group": 32} if "shared" in self.text else {"threads": THREADS}
        kl.kernel(self.text, unchecked=self.unchecked).launch(*tensors, THREADS, OWNED, **grid)
        return [each.numpy() for each in tensors]
