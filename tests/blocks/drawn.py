"""Seeded random block kernels, schedules and ragged sizes. `python drawn.py DEVICE FIRST LAST` runs a range of seeds.

Every value is a small whole number, so all results are exact, in any order of summing. Inputs hold NaN beyond what the
kernel should read, and outputs a mark beyond what it should write.
"""

import random
import sys

import numpy as np

import ext
from ext import lang as kl
from ext.errors import ResourceLimit

MARK = 77
WHOLES = [2, 3, 8, 16, 24, 32, 40, 64, 64, 80, 128]


class Drawn:
    """One kernel's text, arguments and schedule."""

    def __init__(self, seed, most=150):
        self.draw, self.rng = random.Random(seed), np.random.default_rng(seed)
        draw = self.draw
        self.factor = draw.choice(["float16", "float16", "bfloat16", "bfloat16", "float32", "int8"])
        self.aligned = draw.random() < 0.7
        self.lengths = {name: draw.choice([draw.randint(1, most), draw.randint(1, most), 64, 128]) for name in "mnkj"}
        self.lengths |= {name: draw.choice(WHOLES) for name in "de"}
        if draw.random() < 0.15:
            self.lengths["e"] = draw.choice([600, 1024, 3001])
        #: With sizes that the oracle shares, a kernel's meaning may depend on them.
        self.fixed = draw.random() < 0.5
        sizes = [1, 5, 4, 16, 16, 32, 32, 48, 64, 64, 64, 96, 128, 128]
        self.schedule = {name: draw.choice(sizes[2 * (name in "mn") :]) for name in "mnkj" if self.fixed}
        self.schedule |= {
            name: draw.choice(own)
            for name, own in (("subgroups", [1, 2, 4, 4, 8]), ("stages", [1, 2, 3]))
            if draw.random() < 0.4
        }
        self.arrays, self.roles, self.lines, self.known, self.depth, self.count = {}, {}, [], [], 1, 0
        self.dims, self.inputs = ["d", "e"], {}
        grid = draw.choice(["m", "m", "mn"])
        self.say(
            f"for {', '.join(grid)} in kl.grid({', '.join(f'kl.tiles({self.lengths[name]} + zero)' for name in grid)}):"
        )
        self.depth, self.dims, self.grid = 2, [*self.dims, *grid], grid
        for _ in range(draw.randint(0, 2)):
            self.define(self.shape())
        for name in draw.sample("kj", draw.choice([0, 1, 1, 1, 2])):
            if name not in self.dims:
                self.loop(name)
        for _ in range(draw.randint(1, 2)):
            self.write()
        used = {line.split()[1].rstrip(",") for line in self.lines if line.lstrip().startswith("for ")} | set(grid)
        self.schedule = {name: size for name, size in self.schedule.items() if len(name) > 1 or name in used}
        parameters = ", ".join(f"{name}: kl.{role}" for name, role in self.roles.items())
        self.text = "\n".join([f"def drawn({parameters}, zero: int):", *self.lines])

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def shape(self):
        return tuple(self.draw.sample(self.dims, self.draw.choice([1, 2, 2, 2])))

    def subscript(self, shape):
        return ", ".join(":" if dim in "de" else dim for dim in shape)

    def spelled(self, shape):
        return f"({''.join(f'{self.lengths[dim]}, ' if dim in 'de' else f'{dim}, ' for dim in shape)})"

    def tensor(self, shape, role, dtype):
        """It may be longer than the pieces that cut it, transposed, and in a wider buffer."""
        draw, name = self.draw, self.name()
        lengths = [self.lengths[dim] for dim in shape]
        extents = [n + (dim not in "de") * draw.choice([0, 0, 9]) for n, dim in zip(lengths, shape)]
        outside = MARK if role != "In" or dtype.startswith("int") else np.nan
        values = np.full(extents, outside, getattr(ext, dtype).dtype)
        if role != "Out":
            values[tuple(map(slice, lengths))] = self.rng.integers(-2, 3, lengths)
        self.arrays[name], self.roles[name] = (values, draw.random() < 0.3, self.aligned or draw.random() < 0.5), role
        return name

    def load(self, shape, dtype=None):
        draw = self.draw
        key = shape, dtype or draw.choice([self.factor, self.factor, "float32", "int32"])
        if key not in self.inputs or draw.random() < 0.4:  # otherwise one load has several uses
            self.inputs[key] = self.tensor(shape, "In", key[1])
        name = self.inputs[key]
        if draw.random() < 0.12:
            first = f"({self.positions(shape[0])} * 7 + 3) % {self.lengths[shape[0]]}"
            return f"{name}[{', '.join([first, *([self.subscript(shape[1:])] if shape[1:] else [])])}]"
        return f"{name}[{self.subscript(shape)}]"

    def positions(self, dim):
        return f"kl.arange({self.lengths[dim]})" if dim in "de" else f"{dim}.index"

    def part(self, shape, depth):
        """Something that broadcasts to a shape."""
        if len(shape) == 2 and self.draw.random() < 0.5:
            return self.draw.choice(
                [lambda: f"{self.value(shape[:1], depth)}[:, None]", lambda: self.value(shape[1:], depth)]
            )()
        return self.value(shape, depth)

    def operand(self, shape, depth):
        if self.draw.random() < 0.6:
            return (
                self.load(shape, self.factor)
                if self.draw.random() < 0.5
                else f"{self.load(shape[::-1], self.factor)}.T"
            )
        return f"{self.value(shape, depth)}.astype(ext.{self.factor})"

    def is_short(self, *dims):
        return all(self.lengths[dim] <= 512 for dim in dims)

    def across(self, shape, dim, depth):
        """A sum over one more dim."""
        if len(shape) == 2 and self.is_short(*shape, dim):
            return f"{self.operand((shape[0], dim), depth)} @ {self.operand((dim, shape[1]), depth)}"
        if len(shape) == 2:
            return f"{self.across(shape[:1], dim, depth)}[:, None] * {self.load(shape)}"
        axis = self.draw.randint(0, 1)
        return f"{self.value((*shape, dim)[:: 1 if axis else -1], depth)}.sum(axis={axis})"

    def value(self, shape, depth):
        """A tile of whole numbers from -2 to 2."""
        draw = self.draw
        choices = [name for name, own in self.known if own == shape] + [
            f"{name}.T" for name, own in self.known if own == shape[::-1]
        ]
        if choices and draw.random() < 0.5:
            return draw.choice(choices)
        if depth <= 0:
            return self.load(shape)
        kind, free = draw.random(), [dim for dim in self.dims if (dim in "de" or self.fixed) and dim not in shape]
        if kind < 0.3:
            text = f"{self.value(shape, depth - 1)} {draw.choice('+-*')} {self.part(shape, depth - 1)}"
        elif kind < 0.45:
            sides = [
                self.positions(shape[0]) + "[:, None]" * (len(shape) - 1),
                f"{self.positions(shape[-1])} + {draw.randint(-70, 70)}",
            ]
            arms = draw.sample([self.value(shape, depth - 1), str(draw.randint(-2, 2))], 2)
            condition = f" {draw.choice(COMPARISONS)} ".join(sides if len(shape) > 1 else [sides[0], "20"])
            return f"kl.where({condition}, {arms[0]}, {arms[1]})"
        elif kind < 0.75 and free:
            text = self.across(shape, draw.choice(free), depth - 1)
        elif kind < 0.85 and free and len(shape) == 1:
            tile = self.value((*shape, draw.choice(free)), depth - 1)
            text = draw.choice(
                [
                    f"{tile}.max(1)",
                    f"{tile}.T.min(0)",
                    f"{tile}.argmax(1) % 5 - 2",
                    f"{tile}.argmin(1) % 5 - 2",
                    f"kl.reduce(last, ({tile},), 1)[0]",
                ]
            )
        elif (shape[-1] in "de" or self.fixed) and kind < 0.95:
            tile = self.value(shape, depth - 1)
            options = [
                f"{tile}.cumsum(-1)",
                f"kl.scan(last, ({tile},), -1)[0]",
                *[f"kl.sort({tile})"] * self.is_short(shape[-1]),
            ]
            text = draw.choice(options)
        else:
            return self.load(shape)
        return f"clip({text})"

    def define(self, shape):
        name = self.name()
        self.say(f"{name} = {self.value(shape, 2)}")
        self.known.append((name, shape))

    def write(self):
        draw, pieces = self.draw, [dim for dim in self.dims if dim not in "de"]
        shape = tuple(draw.sample(pieces, len(pieces)))
        if len(shape) == 1 and draw.random() < 0.8:
            shape = (*shape, draw.choice("de"))[:: draw.choice([1, 1, -1])]
        if len(shape) > 2 or draw.random() < 0.1:
            if self.fixed or len(shape) <= 2:
                shape = self.shape() if self.fixed else shape
                name, index = (
                    self.tensor(shape, "InOut", draw.choice(["float32", "int32"])),
                    list(map(self.positions, shape)),
                )
                self.say(f"kl.atomic_add({name}, ({'[:, None], '.join(index)},), {self.value(shape, 2)})")
            return
        role = draw.choice(["Out", "Out", "InOut"])
        name = self.tensor(shape, role, draw.choice(["float32", self.factor]))
        self.say(f"{name}[{self.subscript(shape)}] {'+' * (role == 'InOut')}= {self.value(shape, 2)}")

    def loop(self, dim):
        draw, sums = self.draw, []
        for _ in range(draw.randint(1, 2)):
            sums.append(
                (
                    self.name(),
                    shape := ("m", *draw.sample([d for d in self.dims if d != "m"], draw.choice([0, 1, 1, 1]))),
                )
            )
            self.say(f"{sums[-1][0]} = kl.zeros({self.spelled(shape)})")
        start, stop = draw.choice([0, 0, 0, 16, 3]), str(self.lengths[dim])
        if draw.random() < 0.3:
            name = self.name()
            self.arrays[name], self.roles[name] = (np.array([self.lengths[dim]], "i"), False, True), "In"
            stop = f"{name}[0]"
        elif self.fixed and draw.random() < 0.3:
            stop = f"min(m.stop, {stop})"
        self.say(f"for {dim} in kl.tiles({start}, {stop} + zero):")
        known, self.depth, self.dims = list(self.known), self.depth + 1, [*self.dims, dim]
        self.known += ((f"clip({name})", shape) for name, shape in sums if self.fixed)
        for _ in range(draw.randint(0, 2)):
            self.define(tuple(draw.sample([dim, draw.choice(self.dims[:-1])], 2)))
        if "j" not in self.dims and draw.random() < 0.2:
            self.loop("j")
        if self.fixed and draw.random() < 0.15:
            self.say(f"if {dim}.start % 3 == 1: {draw.choice(['continue', 'break'])}")
        for name, shape in sums:
            if self.fixed and draw.random() < 0.4:
                self.say(f"{name} = clip({name}) * {self.part(shape, 1)} + {self.across(shape, dim, 1)}")
            else:
                self.say(f"{name} += {self.across(shape, dim, 1)}")
        if draw.random() < 0.25:
            self.write()
        self.known, self.depth, self.dims = known, self.depth - 1, self.dims[:-1]
        for name, shape in sums:
            self.known.append((f"clip({name})", shape))
            if set(shape) >= {d for d in self.dims if d not in "de"} and len(set(shape)) == len(shape):
                self.say(f"{self.tensor(shape, 'Out', 'float32')}[{self.subscript(shape)}] = {name}")

    def run(self, device, schedule):
        """Launch it, and return what it has written."""
        tensors = {}
        for name, (values, transposed, aligned) in self.arrays.items():
            stored = values.T if transposed else values
            wide = np.zeros(
                (*stored.shape[:-1], stored.shape[-1] + (-stored.shape[-1] % 16 if aligned else 0)), stored.dtype
            )
            wide[..., : stored.shape[-1]] = stored
            tensor = ext.asarray(wide, device=device)[..., : stored.shape[-1]]
            tensors[name] = tensor.mT if transposed and values.ndim == 2 else tensor
        self.kernel = kl.block(self.text).schedule(**schedule)
        self.kernel.launch(*tensors.values(), 0)
        return {name: tensors[name].numpy().astype("f8") for name, role in self.roles.items() if role != "In"}


COMPARISONS = ["<", "<=", ">", ">="]


@kl.func
def clip(x):
    return kl.minimum(kl.maximum(x, -2), 2)


@kl.func
def last(left, right):
    """The last value that is not zero: associative, but not commutative."""
    return (right[0] if right[0] != 0 else left[0],)


def check(seed, device, most=150):
    """Returns False if the drawn schedule is over the device's limits, which only a user's can be."""
    drawn = Drawn(seed, most)
    try:
        found = drawn.run(device, drawn.schedule)
    except ResourceLimit:
        if not drawn.schedule:
            raise
        return False
    sizes = drawn.schedule if drawn.fixed else {}
    for name, expected in drawn.run("ndarray", sizes).items():
        assert not np.isnan(expected).any()
        np.testing.assert_array_equal(found[name], expected, f"{name} of seed {seed}, {drawn.schedule}:\n{drawn.text}")
    return True


if __name__ == "__main__":
    import traceback

    from blocks import simulated

    ran = failed = 0
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            ran += check(seed, simulated.device(sys.argv[1]))
        except Exception:
            failed += 1
            print(f"seed {seed} on {sys.argv[1]}:", traceback.format_exc(limit=-3)[-2500:], flush=True)
    print(f"{sys.argv[1]}: {ran} passed, {failed} failed")
    sys.exit(bool(failed))
