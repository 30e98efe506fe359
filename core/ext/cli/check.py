"""`ext check DEVICE`: the conformance suite."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from typing import Any

import ext
from ext.cli.common import add_command
from ext.errors import InvalidArgument


def add_commands(commands: Any) -> None:
    """Add this module's command."""
    parser = add_command(commands, "check", _check)
    parser.add_argument("device", help="such as cpu or cuda:0")
    parser.add_argument("-k", dest="words", action="append", metavar="TEXT", help="only cases whose name has this text")
    parser.add_argument("-v", "--verbose", action="store_true", help="name each case before it runs")


def _check(arguments: argparse.Namespace) -> int:
    """Run the conformance suite on a device. Exits with 1 if a case fails or a primitive is missing."""
    from ext import testing

    device = ext.device(arguments.device)
    chosen = [case for case in testing.cases() if any(word in case.name for word in arguments.words or [""])]
    if not chosen:
        raise InvalidArgument(f"no case's name has {' or '.join(map(repr, arguments.words))}")
    print(f"{device}: {device.description}", flush=True)
    counts: Counter[str] = Counter()
    skips: Counter[str] = Counter()
    for case in chosen:
        if arguments.verbose:
            print(case.name, end=" ", flush=True)
        start = time.perf_counter()
        status, detail = case.run(device)
        counts[status] += 1
        if arguments.verbose:
            print(f"{status} in {time.perf_counter() - start:.2f} s")
        if status == "skipped":
            skips[detail] += 1
        elif status == "failed":
            print(f"FAILED {case.name}\n{detail}", flush=True)
    for reason, count in skips.most_common():
        print(f"skipped {count}: {reason}")
    missing = testing.missing_primitives(device)
    if missing:
        print(f"missing primitives: {', '.join(missing)}")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return int(bool(counts["failed"] or missing))
