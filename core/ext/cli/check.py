"""`ext check DEVICE`: the conformance suite."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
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
    parser.add_argument("--json", action="store_true", help="print a line as each case starts, and one as it ends")


def _check(arguments: argparse.Namespace) -> int:
    """Run the conformance suite on a device. Exits with 1 if a case fails or a primitive is missing."""
    from ext import testing

    device = ext.device(arguments.device)
    chosen = [case for case in testing.cases() if any(word in case.name for word in arguments.words or [""])]
    if not chosen:
        raise InvalidArgument(f"no case's name has {' or '.join(map(repr, arguments.words))}")
    missing = testing.missing_primitives(device)
    if arguments.json:
        return int(not _as_json(device, chosen, missing))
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
    if missing:
        print(f"missing primitives: {', '.join(missing)}")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return int(bool(counts["failed"] or missing))


def _as_json(device: ext.Device, cases: Sequence[Any], missing: Sequence[str]) -> bool:
    """Print JSON lines, and return whether all passed. If the driver crashes, the last line names the running case."""
    passed = not missing
    for case in cases:
        print(json.dumps({"name": case.name}), flush=True)
        status, detail = case.run(device)
        print(json.dumps({"name": case.name, "status": status, "detail": detail}), flush=True)
        passed &= status != "failed"
    if missing:
        print(f"missing primitives: {', '.join(missing)}", file=sys.stderr)
    return passed
