"""`ext bench --against`."""

import inspect
import json

import pytest

import ext
from ext.cli import main
from ext.cli.benchmark import libraries, running, workloads
from ext.cli.benchmark.workloads import common, table

MODULES = {"": ext, **{f"{name}.": getattr(ext, name) for name in ("nn", "linalg", "fft", "random", "quant")}}


def test_every_public_op_is_in_a_family():
    public = {prefix + name: getattr(module, name) for prefix, module in MODULES.items() for name in module.__all__}
    placed = {each.name.split()[0] for each in workloads.WORKLOADS} | workloads.MOVE_NO_DATA
    covered = {public[name] for name in placed if not name.startswith("x[")}
    missing = [name for name, value in public.items() if inspect.isfunction(value) and value not in covered]
    assert not missing, "give each a line in core/ext/cli/benchmark/workloads"


def test_a_seed_decides_the_rows():
    both = [libraries.Library(ext.device("cpu")), libraries.NumPy(ext.device("cpu"))]
    first, again, other = ([each.label for each in running.cases(both, seed, 1 << 30, 0, 24, "")] for seed in (0, 0, 1))
    assert first == again
    assert len(set(first) & set(other)) < len(first) // 20


def test_it_reports_each_family_and_each_row(capsys):
    command = "bench cpu --against numpy --mebibytes 2 --least 1 --rows 2 -k scans --json"
    assert main(command.split()) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert [each["family"] for each in found["families"]] == ["scans", "all"]
    speed_ups = [row["peer_seconds"] / row["seconds"] for row in found["rows"]]
    assert found["families"][0]["worst"] == min(speed_ups)
    assert found["families"][0]["speed_up"] == pytest.approx((speed_ups[0] * speed_ups[1]) ** 0.5)
    assert "[2/2]" in printed.err


def test_a_wrong_result_fails_the_run(capsys, monkeypatch):
    monkeypatch.setattr(table, "WORKLOADS", own := [])
    monkeypatch.setattr(running, "WORKLOADS", own)
    table.work("made up", "sin", common.one([ext.float32]), numpy="cos")
    assert main(["bench", "cpu", "--against", "numpy", "--mebibytes", "1", "--rows", "1"]) == 1
    assert "WRONG sin(float32" in capsys.readouterr().out
