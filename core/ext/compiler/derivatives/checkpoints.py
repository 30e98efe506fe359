"""Runs a loop's iterations from the last to the first, with a fixed number of checkpoints of its state.

The copies are spaced as in binomial checkpointing (Griewank, 1992). With s of them, a loop of up to s iterations runs
once more, one of up to s^2 / 2 about twice, one of up to s^3 / 6 about three times, and no length is too long.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ext.compiler.build import apply, assign, break_if, cast, const, counting, emit, get, if_, loop, var, where
from ext.compiler.ir import Node


class Slots(NamedTuple):
    """Checkpoints of one part of a loop's state. Each function takes a checkpoint's number."""

    save: Callable[[Node], object]
    restore: Callable[[Node], None]


def in_variables(variable: Node, count: int) -> Slots:
    """Checkpoints of a scalar or a vector. They are as uniform across threads as the variable is."""
    copies = [emit("var", dtype=variable.dtype, width=variable.width) for _ in range(count)]

    def move(slot: Node, pairs: Sequence[tuple[Node, Node]]) -> None:
        for number, (target, source) in enumerate(pairs):
            assign(target, where(slot.eq(number), get(source), get(target)))

    return Slots(
        lambda slot: move(slot, [(copy, variable) for copy in copies]),
        lambda slot: move(slot, [(variable, copy) for copy in copies]),
    )


def descending(count: Node, body: Callable[[Node], None]) -> None:
    """Emit a loop from `count - 1` down to 0."""
    remaining = var(count)
    with loop():
        break_if(get(remaining).eq(0))
        assign(remaining, position := get(remaining) - 1)
        body(position)


def _stride(gap: Node, free: Node) -> Node:
    """How far to run before the next checkpoint, with `gap` iterations to go and `free` slots left."""

    def bits(value: Node) -> Node:
        return value.dtype.bits - apply("clz", value)

    passes = 1 + bits(gap) // apply("max", bits(free), 1)
    return apply("min", (gap // (free + passes) + 1) * passes, gap - 1)


def revolve(
    count: Node,
    slots: int,
    state: Sequence[Slots],
    slots_for: Callable[[Node, int], Slots],
    advance: Callable[[Node], None],
    reverse: Callable[[Node], None],
) -> None:
    """The Revolve schedule. `advance` emits an iteration and `reverse` its backward pass, from that iteration's state.

    The checkpoints form a stack, and each round starts from the top one. If there is room for all the remaining
    iterations, the round saves them all and reverses them. Otherwise it runs some of them, and pushes one checkpoint.
    """
    zero = const(0, count.dtype)
    top, at, remaining = var(zero), var(zero), var(count)
    place = slots_for(at, slots)
    for part in (place, *state):
        part.save(zero)
    with loop():
        break_if((end := get(remaining)).eq(0))
        slot = get(top)
        for part in (place, *state):
            part.restore(slot)
        first, free = get(at), slots - 1 - slot
        steps = var(last := end - first - 1)
        fits = last <= free
        with if_(pushes := ~fits & (free > 0)):
            assign(steps, _stride(last + 1, free))
        with counting(run := get(steps)) as done:
            advance(first + done)
            with if_(fits | pushes & done.eq(run - 1)):
                for part in state:
                    part.save(slot + where(fits, done + 1, 1))
        with if_(pushes):
            assign(at, first + run)
            place.save(slot + 1)
        with counting(reversed_ := where(fits, last + 1, cast(~pushes, count.dtype))) as done:
            with if_(fits):
                for part in state:
                    part.restore(slot + last - done)
            reverse(end - 1 - done)
        assign(remaining, end - reversed_)
        assign(top, slot + cast(pushes, count.dtype) - cast(fits, count.dtype))
