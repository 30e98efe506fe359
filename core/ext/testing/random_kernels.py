"""Writes random kernels, `generated(a, b, out, n)`, whose results are exact and so must be equal everywhere."""

from __future__ import annotations

import random

ROWS, COLUMNS, RESULTS = 5, 37, 4
_VARIABLES = ("p", "q", "r", "s")


class _Writer:
    def __init__(self, seed: int, dtype: str, plain_python: bool) -> None:
        self.rng = random.Random(seed)
        self.dtype = dtype
        self.plain_python = plain_python
        self.names = [*_VARIABLES, "i", "j", "n"]
        self.helpers: list[str] = []
        self.in_helper = False

    def typed(self, text: str) -> str:
        return f"(({text}) % 199 - 99)" if self.plain_python else f"kl.cast({text}, ext.{self.dtype})"

    def number(self, depth: int) -> str:
        rng = self.rng
        if depth <= 0:
            return self.typed(rng.choice([*self.names, *self.names, str(rng.randint(0, 9))]))
        x, y = self.number(depth - 1), self.number(rng.randint(0, depth - 1))
        if self.plain_python:
            divisor, count = f"({y} % 7 - 3 or 5)", f"({y} % 8)"
            row, column = f"{x} % {ROWS}", f"{y} % {COLUMNS}"
        else:
            divisor, count = y, rng.choice([y, f"({y} % 70)"])
            row, column = (
                rng.choice(["i", f"{x} % {ROWS + 1}"]),
                rng.choice(["j", "j + 1", "j - 3", "2 * j", y]),
            )
        forms = [
            *(f"{x} {op} {y}" for op in "+-*&|^"),
            *(f"{x} {op} {divisor}" for op in ("//", "%")),
            *(f"{x} {op} {count}" for op in ("<<", ">>")),
            f"{x} {rng.choice(['//', '%'])} {rng.choice([1, 2, 3, 8, 10])}",
            *(f"{name}({x}, {y})" for name in ("min", "max")),
            f"{rng.choice(['-', '~', 'abs'])}({x})",
            f"{x} if {self.condition(depth - 1)} else {y}",
            f"{x} {rng.choice(['and', 'or'])} {y}",
            f"int(({x} % 64) * 0.25 - ({y} % 16) * 1.5)",
        ]
        if not self.in_helper:
            forms += [f"{rng.choice('ab')}[{row}, {column}]"] * 4 + [f"held[{x} % 4]"]
            forms += [f"{name}({x}, {y})" for name in self.helpers]
        return self.typed(rng.choice(forms))

    def condition(self, depth: int) -> str:
        rng = self.rng
        compared = f"{self.number(depth)} {rng.choice(['<', '<=', '==', '!=', '>', '>='])} {self.number(0)}"
        simple = rng.choice([compared, compared, f"{self.number(depth)} % 3 == 0", "n > 2"])
        if depth > 0 and rng.random() < 0.3:
            return f"({rng.choice(['', 'not '])}{simple} {rng.choice(['and', 'or'])} {self.condition(depth - 1)})"
        return simple

    def suite(self, depth: int, in_loop: bool) -> list[str]:
        return ["    " + line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth, in_loop)]

    def statement(self, depth: int, in_loop: bool) -> list[str]:
        rng = self.rng
        kind = rng.choice(
            ["set", "set", "swap", "hold", "jump", *(["if", "if", "for", "while", "unroll"] if depth else [])]
        )
        first, second = rng.sample(_VARIABLES, 2)
        if kind == "swap":
            return [f"{first}, {second} = {second}, {self.number(1)}"]
        if kind == "hold" and not self.in_helper:
            return [f"held[{self.number(0)} % 4] = {self.number(1)}"]
        if kind == "jump" and (in_loop or rng.random() < 0.4):
            leave = [f"return {self.number(1)}"] if self.in_helper else [f"out[i, j, 0] = {first}", "return"]
            jump = rng.choice([["break"], ["continue"], ["break"], leave]) if in_loop else leave
            return [f"if {self.condition(1)}:", *("    " + line for line in jump)]
        if kind == "if":
            lines = [f"if {self.condition(1)}:", *self.suite(depth - 1, in_loop)]
            for head in rng.choice([[], ["else:"], [f"elif {self.condition(1)}:", "else:"]]):
                lines += [head, *self.suite(depth - 1, in_loop)]
            return lines
        if kind in ("for", "while", "unroll"):
            return self.loop(kind, depth, in_loop)
        return [f"{first} = {self.number(2)}"]

    def loop(self, kind: str, depth: int, in_loop: bool) -> list[str]:
        rng, name = self.rng, f"k{depth}"
        bound = f"int({self.number(0)} % 5)" if self.plain_python else f"kl.cast({self.number(0)} % 5, ext.int32)"
        if kind == "while":
            head = [f"{name} = 0", f"while {name} < 4 and {self.condition(0)}:", f"    {name} += 1"]
        else:
            counted = rng.choice(["n", bound, f"{bound}, -2, -2", f"1, {bound} + 2, n", "3"])
            head = [f"for {name} in {'kl.unroll(2)' if kind == 'unroll' else f'range({counted})'}:"]
        self.names.append(name)
        lines = head + self.suite(depth - 1, True)
        self.names.pop()
        return lines + (["else:", *self.suite(0, in_loop)] if rng.random() < 0.2 else [])

    def helper(self) -> list[str]:
        name, self.in_helper = f"helper{len(self.helpers)}", True
        lines = [
            f"def {name}(p, q):",
            f"    r, s = {self.typed('1')}, p",
            *self.suite(2, False),
            f"    return {self.number(1)}",
        ]
        self.helpers.append(name)
        self.in_helper = False
        return lines


def random_kernel(seed: int, dtype: str = "int32", plain_python: bool = False) -> str:
    """Source for threads=(ROWS, COLUMNS): `a` and `b` have that shape, `out` has RESULTS more, and n is 1 to 4.

    With `plain_python` it stays within the behaviour that kernels and Python share, so Python can be the oracle.
    """
    writer = _Writer(seed, dtype, plain_python)
    lines = ["i, j = kl.global_id(0), kl.global_id(1)", f"held = kl.local(4, ext.{dtype})"]
    lines += [f"p, q, r, s = a[i, j], b[i, j], {writer.typed('j')}, {writer.typed('n')}", *writer.helper()]
    lines += [line for _ in range(5) for line in writer.statement(3, False)]
    lines += [f"out[i, j, {k}] = {name} ^ held[{k}]" for k, name in enumerate(_VARIABLES)]
    return "def generated(a: kl.In, b: kl.In, out: kl.InOut, n: int):\n" + "".join(f"    {line}\n" for line in lines)
