"""The file that `ext doctor --report` writes, for a user of other hardware to send. It holds no personal data."""

from __future__ import annotations

import contextlib
import getpass
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ext
from ext.backend.plugins import registry
from ext.cli.listings import described
from ext.errors import FileError

_PACKAGES = re.compile(
    r"ext-(core|cupy-engine|backend-.*)|numpy|scipy|ml-dtypes|llvmlite|cupy.*|nvidia-(cuda-nvrtc|cublas|cufft).*"
    r"|wgpu|vulkan|pyopencl|pyobjc-framework-metal|torch"
)
_SETTINGS = ("EXT_NUM_THREADS", "EXT_CPU_TARGET")
# A quoted path may have spaces. An unquoted one has no certain end, so the rest of its clause is removed too.
_PATH = re.compile(r"""(?:(?<![\w)\]/])(?:~|\.\.?)?/[\w.]|\b[A-Za-z]:[\\/]|\\\\\w|\b\w+://)[^"'`\n,;)]*""")
_PATIENCE_SECONDS = 3600


def write(path: Path, trials: Mapping[str, str | None], chosen: Sequence[str], words: Sequence[str]) -> bool:
    """Write the report, and return whether all passed. `trials` has each device's problem, and `words` picks cases."""
    devices: dict[str, dict[str, Any]] = {}
    for name, problem in trials.items():
        devices[name] = {"trial": anonymous(problem or "passed")}
        with contextlib.suppress(ext.ExtError):  # its trial says why it does not open
            devices[name] |= described(ext.device(name))
    backends = {each.name: anonymous(each.reason or "available") for each in ext.backends()}
    report = {"format": 1, **_versions(), "backends": backends, "devices": devices}
    passed = True
    _save(path, report)
    for name in chosen or [name for name in trials if _is_hardware(name) and "properties" in devices[name]]:
        print(f"checking {name}, which may take some minutes", flush=True)
        found = devices[name]["conformance"] = _conformance(name, words)
        passed &= not (found["failures"] or found["error"])
        _save(path, report)
        devices[name]["benchmark"] = _benchmark(name)
        _save(path, report)
    print(f"wrote {path}; nothing was sent")
    return passed


def anonymous(text: str) -> str:
    """A message without paths, addresses, or the names of this user and this machine."""
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    text = _PATH.sub("<path>", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text, flags=re.IGNORECASE)
    return text


def _is_hardware(device: str) -> bool:
    """Whether automatic choice could pick it, and it is not a software driver."""
    backend, _, index = device.partition(":")
    return registry.backends[backend].priority is not None and not registry.probe(backend)[int(index)].software


def _versions() -> dict[str, Any]:
    installed = {str(each.name).lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    return {
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "system": anonymous(platform.platform()),
        "cores": os.cpu_count(),
        "packages": {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)},
        "settings": {name: anonymous(os.environ[name]) for name in _SETTINGS if name in os.environ},
    }


def _conformance(device: str, words: Sequence[str]) -> dict[str, Any]:
    lines, error = _in_child("check", device, "--json", *(f"-k={word}" for word in words))
    cases = [line for line in lines if "status" in line]
    if lines and "status" not in lines[-1]:
        error = f"it ended during {lines[-1]['name']}: {error}"
    elif any(case["status"] == "failed" for case in cases):
        error = None
    return {
        "only": list(words),
        "passed": sum(case["status"] == "passed" for case in cases),
        "skipped": Counter(anonymous(case["detail"]) for case in cases if case["status"] == "skipped"),
        "failures": {case["name"]: anonymous(case["detail"])[-2000:] for case in cases if case["status"] == "failed"},
        "error": error,
    }


def _benchmark(device: str) -> Any:
    on_gpu = ext.device(device).properties.kind == "gpu" and _is_hardware(device)
    lines, error = _in_child("bench", device, "--json", f"--mebibytes={128 if on_gpu else 16}")
    return error or lines[-1]


def _in_child(command: str, device: str, *options: str) -> tuple[list[Any], str | None]:
    """A command's lines of JSON, and how it failed. It runs in a child process, in case a driver crashes or hangs."""
    arguments = [sys.executable, "-P", "-m", "ext", command, device, *options]
    environment = {**os.environ, "EXT_DEVICE": device}
    try:
        done = subprocess.run(arguments, env=environment, capture_output=True, timeout=_PATIENCE_SECONDS, check=False)
        output, message = done.stdout, anonymous(done.stderr.decode(errors="replace"))[-2000:]
        error = f"exit status {done.returncode}\n{message}".strip() if done.returncode else None
    except subprocess.TimeoutExpired as late:
        output, error = late.stdout or b"", f"no end after {_PATIENCE_SECONDS} s"
    return [json.loads(line) for line in output.splitlines() if re.fullmatch(rb'\[?\{".*\}\]?', line)], error


def _save(path: Path, report: Mapping[str, Any]) -> None:
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise FileError(f"doctor: cannot write {path}: {error.strerror}") from error
