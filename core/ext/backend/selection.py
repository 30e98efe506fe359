"""The rule that picks a backend and a device from a name, a graphics API and a compiler. It touches no driver."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from ext.backend.contract import Backend, DeviceInfo
from ext.backend.known import KNOWN, not_installed
from ext.errors import BackendMismatch, BackendUnavailable, InvalidArgument

APIS = ("vulkan", "metal", "dx12", "opengl")


def candidates(
    backends: Mapping[str, Backend],
    probe: Callable[[str], Sequence[DeviceInfo]],
    *,
    name: str,
    api: str | None,
    compiler: str | None,
    platform_api: str,
) -> Iterator[tuple[str, int]]:
    """The (backend, index) pairs that satisfy a request, best first, probing no more than is consumed.

    `name` may be "auto". Once the candidates run out this raises the error that says why there are no more.
    """
    if api is not None and api not in APIS:
        raise InvalidArgument(f"device: api={api!r} is unknown; use one of {', '.join(APIS)}")
    languages: dict[str, str | None] = {key: known.language for key, known in KNOWN.items()}
    languages |= {key: backend.language for key, backend in backends.items()}
    if compiler is not None:
        owners = [key for key, language in languages.items() if language == compiler]
        if not owners:
            choices = ", ".join(sorted(filter(None, set(languages.values()))))
            raise InvalidArgument(f"device: compiler={compiler!r} is unknown; use one of {choices}")
        expected = _only_api(owners[0])
        actual = api or _only_api(name) or (expected if _works(probe, owners[0]) else platform_api)
        if expected and actual != expected:
            raise BackendMismatch(f"compiler {compiler!r} needs the {expected} API, and this is the {actual} API")
        if name not in ("auto", *owners):
            raise BackendMismatch(f"backend {name!r} does not compile {compiler!r}; ask for {owners[0]!r} or 'auto'")
        names = owners if name == "auto" else [name]
    elif name != "auto":
        names = [name]
    elif api == "metal":
        names = ["metal"]
    else:
        ranked = {key: backend.priority for key, backend in backends.items() if backend.priority is not None}
        names = sorted(ranked, key=lambda key: (-ranked[key], key))
    if api and name != "auto" and _only_api(name) not in (None, api):
        raise BackendMismatch(f"backend {name!r} needs the {_only_api(name)} API, and this is the {api} API")

    reasons, software = [], []
    for key in names:
        if api and name == "auto" and key in KNOWN and key != "wgpu" and _only_api(key) != api:
            continue
        try:
            matching = [(index, info) for index, info in enumerate(probe(key)) if api in (None, info.api)]
        except BackendUnavailable as error:
            reasons.append(str(error))
            continue
        yield from ((key, index) for index, info in matching if not info.software)
        software += [(key, index) for index, info in matching if info.software]
        reasons.append(f"backend {key!r} has no working {api + ' ' if api else ''}device")
    yield from software
    if not reasons:
        reasons.append(f"backend 'wgpu' is unavailable: {not_installed('wgpu')}")
    if names == ["metal"] and name == "auto":
        reasons.append("pass compiler='wgsl' to reach Metal through wgpu")
    raise BackendUnavailable("; ".join(reasons))


def _only_api(name: str) -> str | None:
    return KNOWN[name].api if name in KNOWN else None


def _works(probe: Callable[[str], Sequence[DeviceInfo]], name: str) -> bool:
    try:
        return _only_api(name) is not None and bool(probe(name))
    except BackendUnavailable:
        return False
