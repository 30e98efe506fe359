"""Compiles a short command list to straight-line Python, for a thread with no watcher and no allocator hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ext.backend.engine import Launch
from ext.dispatch.generate import define
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.lang.commands import Callback, CommandList, LaunchCommand


def unrolled(commands: CommandList) -> Callable[..., Any] | None:
    """`commands.replay` as a function of the device and the arguments' storages. It takes launches and callbacks.

    None unless each result has new memory of its own. A caller may start again after a `MemoryError`, so nothing may
    be allocated once an argument has been written.
    """
    arguments, made = commands.arguments, [result.cell for result in commands.results]
    if min(made, default=arguments) < arguments or len(set(made)) < len(made):
        return None
    constants: list[Any] = []

    def constant(value: Any) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    used = sorted({cell for stage in commands.stages if stage.command for cell in stage.command.cells})
    lines = ["engine = device.engine", *(f"b{cell} = s{cell}.buffer" for cell in used if cell < arguments)]
    lines += (f"b{cell} = {constant(storage)}.buffer" for cell in used if (storage := commands.persistent[cell]))
    has_written = False
    for allocations, command, frees in commands.stages:
        if allocations and has_written:
            return None
        lines += (f"b{cell} = engine.allocate({constant(each.layout.nbytes)})" for cell, each in allocations)
        if isinstance(command, LaunchCommand):
            plan, buffers = command.plan, ", ".join(f"b{cell}" for cell in command.buffers)
            written = [cell for cell in map(command.cells.__getitem__, plan.written) if cell < arguments]
            has_written |= bool(written)
            rest = ", ".join(map(constant, (command.parameters, plan.grid, plan.group, plan.extents)))
            lines += (f"s{cell}.version += 1" for cell in written)
            lines.append(f"engine.launch(record(Launch, ({constant(plan.program)}, [{buffers}], {rest})))")
        elif command:
            assert isinstance(command, Callback)
            lines.append(f"{constant(command.args[0])}()")
        lines += (f"del b{cell}" for cell in frees)
    for k, (_, cell, layout) in enumerate(commands.results):
        lines += [
            f"storage = new(Storage); storage.buffer = b{cell}; storage.version = storage.rewritten = 0",
            f"t{k} = new(T); t{k}.device = device; t{k}._storage = storage",
            f"t{k}._layout = {constant(layout)}",
            f"t{k}._node = t{k}._native = t{k}._family = storage.kept = None",
        ]
    listed = "".join(f"t{k}, " for k in range(len(made)))
    lines.append(
        f"return {constant(commands.assemble)}(({listed}))" if commands.assemble else "return " + "t0" * len(made)
    )
    found: Callable[..., Any] = _factory(len(constants), arguments, tuple(lines))(*constants)
    return found


@functools.lru_cache(maxsize=512)
def _factory(constants: int, arguments: int, lines: tuple[str, ...]) -> Callable[..., Any]:
    """Calls that differ only in their constants share one piece of code."""
    head = f"def replay(device, {', '.join(f's{cell}' for cell in range(arguments))}):"
    names = {"new": object.__new__, "record": tuple.__new__, "Launch": Launch, "Storage": Storage, "T": DispatchTensor}
    body = [head, *(f"    {line}" for line in lines), "return replay"]
    return define(f"def factory({', '.join(f'c{k}' for k in range(constants))})", body, "replay", names)
