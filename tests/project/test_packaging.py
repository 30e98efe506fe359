"""The wheels and a git URL, each installed into a new environment outside the checkout."""

import json
import os
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
from support import ROOT, require, run


@pytest.mark.slow
def test_every_wheel_builds_and_installs_and_the_example_runs(tmp_path):
    source = copy_of_the_checkout(tmp_path)
    folders = [source, *sorted((source / "plugins").iterdir())]
    dist = tmp_path / "dist"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", dist, *folders)
    wheels = sorted(dist.iterdir())
    assert len(wheels) == len(folders) and all(wheel.name.endswith("-py3-none-any.whl") for wheel in wheels)
    shipped = {name for wheel in wheels for name in zipfile.ZipFile(wheel).namelist()}
    packages = [source / "core/ext", *source.glob("plugins/*/ext_*/py.typed")]
    for package in (each if each.is_dir() else each.parent for each in packages):
        files = {path.relative_to(package.parent).as_posix() for path in package.rglob("*") if path.is_file()}
        assert files <= shipped and f"{package.name}/py.typed" in files

    environment = Environment(tmp_path)
    environment.install("--find-links", dist, "ext-core")
    assert "slow interpreter" in environment.train("ndarray")
    environment.install("--find-links", dist, "ext-backend-cpu")
    assert "slow interpreter" not in environment.train("cpu")
    environment.run("ext", "new-backend", "fresh")

    if os.environ.get("CI"):  # NVIDIA's libraries come to about a gigabyte
        environment.install("--find-links", dist, "ext-backend-cuda")
        cuda = next(
            each for each in json.loads(environment.run("ext", "backends", "--json").stdout) if each["name"] == "cuda"
        )
        assert cuda["available"] or "driver" in cuda["reason"]
        environment.run("python", "-c", "import ext_cupy_engine.blas")
        kernel = f"{source}/examples/train.py:matmul_add_relu_kernel"
        assert "__global__" in environment.run("ext", "compile", kernel, "--target", "cuda").stdout


@pytest.mark.slow
def test_the_example_runs_when_installed_from_a_git_url(tmp_path):
    require(shutil.which("git"), "there is no git")
    source = copy_of_the_checkout(tmp_path)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "A copy")):
        run("git", *command, cwd=source)
    environment = Environment(tmp_path)
    environment.install(f"git+{source.as_uri()}", f"git+{source.as_uri()}#subdirectory=plugins/cpu")
    environment.train("cpu")


def copy_of_the_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests")
    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


class Environment:
    def __init__(self, folder):
        if sys.platform == "win32":
            pytest.skip("it looks for programs in bin/")
        self.folder = folder
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")

    def run(self, program, *args):
        return run(self.folder / "venv/bin" / program, *args, cwd=self.folder, env={"EXT_DEVICE": "", "PYTHONPATH": ""})

    def install(self, *args):
        run(sys.executable, "-m", "pip", "--python", self.folder / "venv/bin/python", "install", "--no-compile", *args)

    def train(self, expected_backend):
        """Train on the default device, and return what was warned of."""
        labels = np.arange(200) % 4
        samples = np.eye(4)[labels] + 0.1 * np.random.default_rng(0).standard_normal((200, 4))
        np.savez(self.folder / "data.npz", x=samples, y=labels)
        done = self.run("python", "source/examples/train.py", "--data", "data.npz", "--epochs", 5)
        assert f"on {expected_backend}:0" in done.stdout
        assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) >= 96
        return done.stderr
