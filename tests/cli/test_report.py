"""`ext doctor --report`."""

import json
import platform
import subprocess
import sys

import pytest
from support import ROOT

from ext.cli import main, report


def test_a_report_has_versions_devices_results_and_rates_and_nothing_personal(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_TOKEN", "a-secret")
    path = tmp_path / "r.json"
    assert main(["doctor", "--report", str(path), "--device", "cpu", "-k", "one_name"]) == 0
    found = json.loads(text := path.read_text())
    cpu = found["devices"]["cpu:0"]
    assert {"ext-core", "numpy", "llvmlite"} <= found["packages"].keys() and "pytest" not in found["packages"]
    assert cpu["trial"] == "passed" and "float32" in cpu["properties"]["dtypes"]
    assert cpu["conformance"]["passed"] > 0 and not cpu["conformance"]["failures"]
    assert all(row["achieved"] > 0 for row in cpu["benchmark"])
    assert not [each for each in (ROOT, tmp_path, sys.prefix, "a-secret") if str(each) in text]


def test_a_crash_is_recorded_with_its_case(monkeypatch):
    lines = [{"name": "a"}, {"name": "a", "status": "failed", "detail": 'File "/home/ada/x.py"'}, {"name": "b"}]
    output = "\n".join(["a driver's chatter", *map(json.dumps, lines)]).encode()
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: subprocess.CompletedProcess(args, -11, output, b""))
    found = report._conformance("cpu:0", [])
    assert (found["failures"], found["error"]) == ({"a": 'File "<path>"'}, "it ended during b: exit status -11")


@pytest.mark.parametrize(
    ("message", "left"),
    [
        ('File "/home/Ada King/x.py", line 3', 'File "<path>", line 3'),
        (r"cannot load C:\Users\Ada King\a.dll; try again", "cannot load <path>; try again"),
        (r"(\\server\share\a.dll)", "(<path>)"),
        ("in ~/work/a.so, at remote://10.0.0.1:80", "in <path>, at <path>"),
        ("ada on laptop.example and LAPTOP", "<name> on <name> and <name>"),
        ("1/3 of a / b, 5 GB/s, (x)/2, the adapter", "1/3 of a / b, 5 GB/s, (x)/2, the adapter"),
    ],
)
def test_a_message_loses_its_paths_and_names(message, left, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(platform, "node", lambda: "laptop.example")
    assert report.anonymous(message) == left


def test_a_mistake_is_named_before_any_check(tmp_path, capsys):
    assert main(["doctor", "-k", "groups"]) == 1 and "go with --report" in capsys.readouterr().err
    assert main(["doctor", "--report", str(tmp_path / "absent/r.json")]) == 1
    assert "cannot write" in capsys.readouterr().err
