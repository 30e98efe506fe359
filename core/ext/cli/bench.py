"""`ext bench`."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ext
from ext import lang as kl
from ext.cli.common import add_command, print_table
from ext.errors import InvalidArgument, Unsupported
from ext.ops.products import product_into

_CHAINS, _ITERATIONS = 16, 1024


class _Row(NamedTuple):
    work: str
    unit: str
    achieved: float
    ceiling: float
    ceiling_from: str


def add_commands(commands: Any) -> None:
    """Add this module's command."""
    parser = add_command(commands, "bench", _bench)
    parser.add_argument("device", nargs="?", help="by default the best that works")
    parser.add_argument(
        "--mebibytes",
        type=int,
        metavar="N",
        help="of each tensor, or with --against of the largest; on a GPU 256, or 1024 with --against, and otherwise 64",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    wide = parser.add_argument_group("every op that moves data, beside another library")
    wide.add_argument(
        "--against", metavar="PEER[,PEER]", help="torch, numpy or a device; of several, the fastest counts"
    )
    wide.add_argument("--seed", type=int, default=0, help="from which shapes, dtypes, axes and strides are drawn")
    wide.add_argument("--rows", type=int, default=24, metavar="N", help="for each family, at least; 24 by default")
    wide.add_argument("--least", type=int, default=0, metavar="N", help="mebibytes of the smallest tensor")
    wide.add_argument(
        "-k", default="", metavar="TEXT[|TEXT]", help="only the rows whose family or label has such a text"
    )


def _bench(arguments: argparse.Namespace) -> int:
    """Time our kernels on a device, against another library or against the device's peak bandwidth and arithmetic."""
    device = ext.device(arguments.device)
    if device.engine.compiler is None or device.backend in ("meta", "ndarray"):
        raise Unsupported(f"bench: {device} runs no compiled kernels")
    size = arguments.mebibytes
    if size is None:
        size = (1024 if arguments.against else 256) if device.properties.kind == "gpu" and not device._software else 64
    if size < 1:
        raise InvalidArgument("bench: --mebibytes must be at least 1")
    if arguments.against:
        return _against(device, size << 20, arguments)
    _ceilings(device, size << 20, arguments.json)
    return 0


def _against(device: ext.Device, largest: int, arguments: argparse.Namespace) -> int:
    from ext.cli.benchmark import libraries, report, running

    ours, peers = libraries.Library(device), [libraries.peer(name, device) for name in arguments.against.split(",")]
    cases = running.cases([ours, *peers], arguments.seed, largest, arguments.least << 20, arguments.rows, arguments.k)
    if not cases:
        raise InvalidArgument(f"bench: no row has {arguments.k!r} in its family or its label")
    copy_rate, rows = running.copy_rate(ours, min(largest, device.properties.max_buffer_bytes)), []
    for number, case in enumerate(cases, 1):
        rows.append(row := running.measure(case, ours, peers))
        outcome = f"{report.speed_up(row):5.2f}x {row.seconds * 1e6:9,.1f} us" if row.seconds else "not timed"
        print(
            f"[{number}/{len(cases)}] {outcome}  {row.work}  {row.problem or ''}".rstrip(), file=sys.stderr, flush=True
        )
    summaries, wrong = report.summaries(rows, copy_rate), [row for row in rows if row.problem]
    names = [peer.name for peer in peers]
    if arguments.json:
        tables = {"families": [each._asdict() for each in summaries], "rows": [row._asdict() for row in rows]}
        print(json.dumps({"device": device.description, "against": names, "copy_rate": copy_rate, **tables}))
    else:
        print(
            f"{device}: {device.description}; against {' and '.join(names)}; a copy moves {copy_rate / 1e9:,.0f} GB/s"
        )
        report.print_summaries(summaries)
        for row in wrong:
            print(f"WRONG {row.work}: {row.problem}")
    return int(bool(wrong))


def _ceilings(device: ext.Device, nbytes: int, as_json: bool) -> None:
    rows = [*_bandwidths(device, nbytes), *_arithmetic(device, nbytes)]
    if as_json:
        print(json.dumps([row._asdict() for row in rows]))
        return
    print(f"{device}: {device.description}")
    lines = [
        (work, f"{achieved:,.1f} {unit}", f"{achieved / ceiling:.0%}", f"{ceiling:,.1f} {unit} ({source})")
        for work, unit, achieved, ceiling, source in rows
    ]
    print_table([("work", "achieved", "of", "ceiling"), *lines])


def _rate(device: ext.Device, amount: float, run: Callable[[], Any]) -> float:
    """The rate in billions a second, as the median of some batches of 20 ms."""

    def seconds(count: int) -> float:
        first = device.engine.mark()
        for _ in range(count):
            run()
        return device.engine.seconds(first, device.engine.mark()) / count

    run()
    count = min(math.ceil(0.02 / seconds(1)), 200)
    return amount / sorted(seconds(count) for _ in range(5))[2] / 1e9


def _random(device: ext.Device, *shape: int, dtype: ext.DType = ext.float32) -> ext.DispatchTensor:
    return ext.random.uniform(ext.random.key(0, device=device), shape, dtype=dtype) - 0.5


def _bandwidths(device: ext.Device, nbytes: int) -> Iterator[_Row]:
    x, y = (_random(device, nbytes >> 14, 4096) for _ in range(2))
    q = ext.quant.quantize(ext.broadcast_to(x[:1], (nbytes >> 11, 4096)), "int4", block=128)
    row = ext.astype(x[:1], ext.float32 if device.properties.kind == "cpu" else ext.float16)
    copying = _rate(device, 2 * nbytes, partial(ext.asarray, x, copy=True)), "a copy"
    reading = _rate(device, nbytes, partial(ext.sum, x, axis=1)), "a sum of rows"
    for work, moved, run, ceiling in (
        ("add", 3 * nbytes, partial(ext.add, x, y), copying),
        ("softmax", 2 * nbytes, partial(ext.nn.softmax, x), copying),
        ("rms_norm", 2 * nbytes, partial(ext.nn.rms_norm, x), copying),
        ("int4 linear, 1 row", nbytes * 17 // 16, partial(ext.nn.linear, row, q), max(reading, copying)),
    ):
        yield _Row(work, "GB/s", _rate(device, moved, run), *ceiling)


@kl.kernel
def _multiply_adds(out: kl.InOut, factor: float, iterations: int, width: kl.Const[int]) -> None:
    sums: Any = tuple([kl.load(out, kl.global_id(), width=width) + k for k in range(_CHAINS)])
    for _ in range(iterations // 8):
        for _ in kl.unroll(8):
            sums = tuple([kl.fma(each, factor, factor) for each in sums])
    out[kl.global_id()] = sum(sum(sums[1:], sums[0]))


def _arithmetic(device: ext.Device, nbytes: int) -> Iterator[_Row]:
    on_gpu = device.properties.kind == "gpu" and not device._software
    properties, n = device.properties, math.isqrt(nbytes >> (4 if on_gpu else 6))
    width, group = (properties.vector_bytes // 4, 1) if properties.kind == "cpu" else (1, properties.group_size)
    out = ext.zeros(nbytes >> (8 if on_gpu else 10) >> width.bit_length() - 1, device=device)
    busy = partial(_multiply_adds.launch, out, 0.5, _ITERATIONS, width, groups=out.size // group, group=group)
    peak = _rate(device, 2 * _CHAINS * _ITERATIONS * width * out.size, busy), "multiply-adds alone"
    for dtype in (ext.float32, ext.float16)[: 1 + any(each.input is ext.float16 for each in device.properties.matrix)]:
        a, b, c = (_random(device, n, n, dtype=dtype) for _ in range(3))
        ours = _rate(device, 2 * n**3, partial(product_into, c, a, b))
        if dtype is ext.float16:  # no portable kernel can measure the tensor cores' peak alone
            peak = max(ours, _rate(device, 2 * n**3, partial(ext.matmul, a, b))), "the fastest product"
        yield _Row(f"matmul {n}^3, {dtype}", "GFLOP/s", ours, *peak)
