"""What the tests share: required tools, child processes, and plugins that exist only for one test."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ext
from ext.backend.plugins import registry
from ext.testing.suite import AREAS

ROOT = Path(__file__).parent.parent


def require(present, what):
    """CI installs every driver and tool, so there a missing one is a failure. Elsewhere it is a skip."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


#: The conformance areas that test the built-in ops. The others test the language and the engine.
LIBRARY_AREAS = {"ops", "arrays", "gradients", "quantized", "layers", "fft", "linalg"}


def conformance_areas(*quick, without=()):
    """A parameter for each area of the conformance suite. Those that are not named as quick are slow."""
    assert {*quick, *without} <= AREAS.keys()
    return [
        pytest.param(area, marks=() if area in quick else pytest.mark.slow) for area in AREAS if area not in without
    ]


def required_device(name):
    """A device that runs with no GPU, given the right packages."""
    try:
        return ext.device(name)
    except ext.errors.BackendUnavailable as error:
        require(False, str(error))


def target(name):
    """The compiler for a target such as "cuda:sm_90"."""
    backend, architecture = name.split(":")
    return registry.backend(backend).targets()[architecture]()


def required_compiler(name):
    """The compiler for a target, with the vendor's library behind it."""
    compiler = target(name)
    try:
        compiler.version()
    except ext.errors.BackendUnavailable as error:
        require(False, str(error))
    return compiler


def run(*command, env=None, status=0, cwd=None, timeout=600):
    """Run a command with some variables added, and require its exit status."""
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    if env and env.get("PYTHONPATH") and os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    done = subprocess.run(
        list(map(str, command)), env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == status, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def cli(*args, **options):
    return run(sys.executable, "-m", "ext", *args, **options)


def install_plugin(folder, name, source, module=None):
    """Make `folder`, once it is on PYTHONPATH, hold a distribution whose entry point `name` is this source."""
    module = module or f"plugin_{name.replace('-', '_')}"
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ext.plugins]\n{name} = {module}\n")


def recent_spirv_tools():
    """Debian 12's are older than cooperative matrices, but conda's lavapipe comes with its own."""
    driver = Path(os.environ.get("VK_ICD_FILENAMES", ""))
    path = os.pathsep.join([*(str(folder / "bin") for folder in driver.parents[3:4]), os.environ["PATH"]])
    found = shutil.which("spirv-val", path=path)
    version = re.findall(r"\d{4}\.\d", run(found, "--version").stdout) if found else []
    require(version >= ["2025.2"], "it needs SPIRV-Tools 2025.2")
    return Path(str(found)).parent
