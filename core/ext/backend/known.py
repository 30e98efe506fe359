"""The backend names that ship with the project, their aliases, and how to install each."""

from __future__ import annotations

from typing import NamedTuple


class Known(NamedTuple):
    """A first-party backend. `api` is the only graphics API that its language runs on."""

    distribution: str
    aliases: tuple[str, ...] = ()
    language: str | None = None
    api: str | None = None


KNOWN = {
    "ndarray": Known("ext-core"),
    "meta": Known("ext-core"),
    "cpu": Known("ext-backend-cpu", ("flex",), "llvm"),
    "cuda": Known("ext-backend-cuda", (), "cuda"),
    "rocm": Known("ext-backend-rocm", (), "hip"),
    "wgpu": Known("ext-backend-wgpu", ("webgpu",), "wgsl"),
    "vulkan": Known("ext-backend-vulkan", (), "spirv", "vulkan"),
    "metal": Known("ext-backend-metal", (), "msl", "metal"),
    "opencl": Known("ext-backend-opencl", (), "opencl"),
    "torch": Known("ext-backend-torch", ("libtorch",)),
    "remote": Known("ext-backend-remote"),
}
ALIASES = {alias: name for name, known in KNOWN.items() for alias in known.aliases}


def canonical(name: str) -> str:
    """A backend's own name, given that or an alias."""
    return ALIASES.get(name, name)


def near_miss(name: str, others: tuple[str, ...] = ()) -> str | None:
    """The known name that an unknown `name` is probably a misspelling of."""
    import difflib

    names = [*KNOWN, *ALIASES, *others]
    if name in names:
        return None
    swapped = [known for known in names if sorted(known) == sorted(name.lower())]
    return next(iter(swapped + difflib.get_close_matches(name.lower(), names, 1, 0.74)), None)


def install_hint(name: str) -> str:
    """How to install a first-party backend. The packages are on no index, so the command names folders."""
    distribution = KNOWN[name].distribution
    plugins = [] if distribution == "ext-core" else ["cupy-engine", name] if name in ("cuda", "rocm") else [name]
    folders = " ".join([".", *(f"./plugins/{each}" for each in plugins)])
    return f"install {distribution} with `pip install {folders}` in a clone of ext"


def not_installed(name: str, others: tuple[str, ...] = ()) -> str:
    """Why `name` cannot be used, and the remedy."""
    if name in KNOWN:
        return f"it is not installed; {install_hint(name)}"
    guess = near_miss(name, others)
    return f"no installed plugin provides it; {f'did you mean {guess!r}?' if guess else 'see `ext backends`'}"
