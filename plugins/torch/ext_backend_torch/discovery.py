"""Lists PyTorch's devices without importing it: from how it was built, and from what the owning backends see."""

from __future__ import annotations

import importlib.util
import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ext.backend.plugins import registry
from ext.errors import BackendUnavailable


class Place(NamedTuple):
    """One device: PyTorch's name for it, and the backend whose compiler makes its kernels."""

    name: str
    owner: str


def installed(package: str) -> bool:
    """Whether a package could be imported."""
    return importlib.util.find_spec(package) is not None


def places() -> list[Place]:
    """The CPU, and then the GPUs that both PyTorch and another backend can use."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BackendUnavailable("PyTorch is not installed; run `pip install torch`")
    build: dict[str, Any] = {}
    exec(Path(spec.origin).with_name("version.py").read_text(), build)  # `torch.version`, which holds only constants
    found = [Place("cpu", "cpu")]
    if owner := "rocm" if build.get("hip") else "cuda" if build.get("cuda") else None:
        # PyTorch calls AMD's GPUs "cuda" too, and numbers both kinds as their drivers do.
        found += [Place(f"cuda:{index}", owner) for index in range(registry.count(owner))]
    if (sys.platform, platform.machine()) == ("darwin", "arm64") and installed("ext_backend_metal"):
        found.append(Place("mps:0", "metal"))
    return found
