"""The compiler contract."""

from __future__ import annotations

import hashlib
import os
import sys
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, Literal

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.ir import Kernel, walk
from ext.compiler.properties import Properties
from ext.errors import ResourceLimit, Unsupported, show_lines

ENTRY_POINT = "ext_kernel"  # the same for every kernel, so that compiled code does not depend on a kernel's name


class Compiler(ABC):
    """Turns IR into code for one target. It needs no device, and is cheap to construct.

    >>> from ext.compiler import Compiler, Lowering, Properties, lower, serial
    >>> class Listing(Compiler):
    ...     language, extension = "listing", "txt"
    ...     def source(self, kernel):
    ...         return serial.listing(lower(kernel, self.properties, Lowering()))
    ...     def compile(self, kernel):
    ...         return self.source(kernel).encode()
    ...     def version(self):
    ...         return "1"
    >>> Listing(Properties(subgroup_size=32)).properties.subgroup_size
    32
    """

    #: The language's tag, such as "cuda" or "wgsl".
    language: ClassVar[str]
    #: The file extension of what `source` returns.
    extension: ClassVar[str]
    #: False where compiling costs less than reading a file.
    cacheable: ClassVar[bool] = True

    def __init__(self, properties: Properties) -> None:
        self.properties = self.narrow(properties)

    def narrow(self, properties: Properties) -> Properties:
        """The device's properties, without the features that this language cannot use."""
        return properties

    @abstractmethod
    def source(self, kernel: Kernel) -> str:
        """The generated code, for people to read."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> bytes:
        """The code that the engine loads. It may be cached on disk, so it holds no addresses."""

    @abstractmethod
    def version(self) -> str:
        """Everything that affects the code besides the IR and the properties: architecture, flags, tool versions."""

    def access(self, kernel: Kernel) -> tuple[Literal["read", "write"], ...]:
        """How the compiled code uses each buffer."""
        return tuple(buffer.attr for buffer in kernel.buffers)

    def transfer(self, kernel: Kernel) -> Literal["immediate", "uniform"]:
        """Whether the parameter block is passed with the launch itself, or in a buffer."""
        return "immediate"

    def check(self, kernel: Kernel) -> None:
        """Refuse a kernel that is over the target's limits, before any driver sees it."""
        limits = self.properties
        for resource, needed, limit in (
            ("threads in a group", kernel.group_size(limits.group_size), limits.max_group_size),
            ("bytes of shared memory", kernel.array_bytes("shared"), limits.max_shared_bytes),
            ("bytes of local arrays", kernel.array_bytes("local"), limits.max_local_bytes),
            ("buffers", len(kernel.buffers), limits.max_buffers),
        ):
            if needed > limit:
                raise ResourceLimit.over(kernel.name, resource, needed, limit)
        for node in (*walk(kernel.body), *kernel.buffers, *kernel.scalars):
            if node.dtype is not dtypes.void and node.dtype not in limits.dtypes:
                raise Unsupported(f"{kernel.name}: this device has no {node.dtype}{show_lines(node.trace)}")
            families = {opcodes.FAMILIES[node.op]} if node.op in opcodes.FAMILIES else {"fragments", "ring"}
            families |= {"pair"} if node.op in ("pair", "pair_fma", "pair_bytes") else set()
            if node.op in opcodes.INTRINSICS and not families & limits.intrinsics:
                raise Unsupported(f"{kernel.name}: this device has no {node.op} instruction")
            if node.op == "atomic" and node.dtype.bits == 64 and not limits.atomics_64:
                raise Unsupported(f"{kernel.name}: this device has no 64-bit atomics{show_lines(node.trace)}")

    @cached_property
    def fingerprint(self) -> str:
        """The target's part of a cache key. It covers the compiler's own source, so no upgrade reads stale code.

        Only the content of files counts, so a new install of the same version finds the same entries.
        """
        properties = self.properties
        target = (properties, sorted(dtype.name for dtype in properties.dtypes), sorted(properties.intrinsics))
        source = sorted(map(file_digest, _source_files(type(self))))
        identity = (type(self).__module__, type(self).__qualname__, self.version(), target, source)
        return hashlib.sha256(repr(identity).encode()).hexdigest()


def _source_files(compiler: type[Compiler]) -> set[str]:
    """The packages of a compiler's classes and of the printers that they use, which may belong to another plugin."""
    classes: list[type] = [base for base in compiler.__mro__ if issubclass(base, Compiler)]
    if printer := getattr(sys.modules.get("ext.compiler.printer"), "CPrinter", None):
        scopes = [getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in classes]
        named = [each for scope in scopes for each in list(scope.values())]
        classes += [each for each in named if issubclass(type(each), type) and issubclass(each, printer)]
    files, folders = {dtypes.__file__}, set()
    for module in {sys.modules.get(each.__module__) for each in classes}:
        if path := getattr(module, "__file__", None):
            files.add(path)
            if getattr(module, "__package__", None):
                folders.add(os.path.dirname(path))
    for folder in folders:
        for root, below, names in os.walk(folder):
            below[:] = set(below) - {"__pycache__"}
            files.update(os.path.join(root, name) for name in names if name.endswith(".py"))
    return files


def file_digest(path: str) -> str:
    """The digest of a file's content; empty if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:  # such as a module inside an archive
        return ""
