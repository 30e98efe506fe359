"""The support matrix that `ext ops --markdown` prints. It opens no device, so every machine prints the same."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from ext import dtypes
from ext.backend.plugins import registry
from ext.compiler import Properties
from ext.dispatch import declare, table
from ext.dispatch.spec import Op

_PAGE = """\
# Support matrix

`ext ops --markdown > docs/support.md` writes this page from the dispatch table, with every plugin installed.

## Backends

{backends}

Emulation checks results. It cannot show speed, weak memory ordering or the faults of a real driver. A target that has
run as PTX was compiled with that older GPU's instructions and limits, and the driver translated it for a newer one.
[Devices and backends](devices.md) has each one's limits, and `ext check DEVICE` tests yours.

## Ops

A cell lists what is tried first for the ops of a family. Default bodies end in elementwise ops and in the primitives,
which do the reductions, products and indexing. `ext ops` shows each op, and its gradient.

{ops}

| entry | is |
|---|---|
| native | An implementation for that backend: a library's, such as BLAS, or the [portable FFT](fft.md#what-runs). |
| catch-all | The backend's own route: NumPy on `ndarray`, and the server on `remote`. |
| kernel | One kernel in the kernel language, compiled for the device. |
| default | The op's default body, made of other ops. |
| - | Nothing. Only a backend with no compiler needs the primitive `lanewise`. |

## Dtypes and features

{dtypes}

Each row is what `ext compile --target` generates code for, and says how far that code has been tested. A real device
reports its own properties, in `ext devices --json`. A backend with no row has those of the device under it.

{targets}"""


def page() -> str:
    """The whole page, for the plugins that are loaded and the ops that are declared."""
    names = sorted(registry.backends.keys() - {"meta"})
    listed = textwrap.fill(f"The dtypes are {', '.join(dtype.name for dtype in dtypes.ALL)}.", 125)
    return _PAGE.format(backends=_backends(names), ops=_ops(names), dtypes=listed, targets=_targets(names))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _label(name: str) -> str:
    return f"`{name}`" + " (compiled only)" * (not registry.backends[name].verified_on)


def _backends(names: Sequence[str]) -> str:
    backends = (registry.backends[name] for name in names)
    rows = ([_label(each.name), each.verified_on or "-", each.emulated_on or "-"] for each in backends)
    return _table(["backend", "has run on hardware", "has run under emulation"], rows)


def _family(op: Op) -> str:
    if op.id.startswith("ext.primitives.") or op.id == "ext.fft.transform":
        return f"`{op.id}`"
    if not op.id.startswith("ext."):
        return f"`{op.id.rpartition('.')[0]}`"
    if op.id.count(".") > 1:
        return f"`ext.{op.id.split('.')[1]}`"
    return "elementwise" if op.elementwise else "views" if op.options.views else "other array ops"


def _ops(names: Sequence[str]) -> str:
    families: dict[str, list[Op]] = {}
    for id, op in declare.OPS.items():
        if not id.rpartition(".")[2].startswith("_"):
            families.setdefault(_family(op), []).append(op)
    order = sorted(families, key=lambda family: (family.startswith("`"), family.startswith("other"), family.strip("`")))

    def served(family: str, backend: str) -> str:
        firsts = {next((route.label for route in table.routes(op, backend, False)), "-") for op in families[family]}
        return ", ".join(sorted(firsts))

    # Backends that are served alike share a column, but one that has run never shares it with one that has not.
    columns: dict[tuple[bool, tuple[str, ...]], list[str]] = {}
    for name in names:
        cells = tuple(served(family, name) for family in order)
        columns.setdefault((not registry.backends[name].verified_on, cells), []).append(_label(name))
    keys = sorted(columns, key=lambda key: key[0])
    return _table(["ops", *(" ".join(columns[key]) for key in keys)], zip(order, *(cells for _, cells in keys)))


def _features(properties: Properties) -> tuple[str, ...]:
    return (
        ", ".join(dtype.name for dtype in dtypes.ALL if dtype not in properties.dtypes) or "-",
        "yes" if properties.atomics_64 else "no",
        str(properties.subgroup_size),
        str(properties.max_shared_bytes >> 10),
        ", ".join(dict.fromkeys(each.input.name for each in properties.matrix)) or "-",
    )


def _targets(names: Sequence[str]) -> str:
    rows: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        for target, compiler in registry.backends[name].targets().items():
            if target != "native":  # it differs between machines
                tested = registry.backends[name].tested_targets.get(target, "compiled only")
                rows.setdefault((_label(name), tested, *_features(compiler().properties)), []).append(target)
    head = ["backend", "targets", "tested", "lacks", "64-bit atomics", "subgroup", "shared KiB", "tensor cores"]
    return _table(head, ([label, ", ".join(targets), *rest] for (label, *rest), targets in rows.items()))
