"""Every call into LLVM: from text to object code, and from object code to addresses."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ext.backend import uninterrupted
from ext.cache import DiskCache
from ext.errors import CompileError
from ext_backend_cpu.targets import Target

VERSION = ".".join(map(str, llvm.llvm_version_info))

# Ctrl-C within llvmlite can leave its lock held or an object with two owners, so every call is uninterrupted.
# A child that is forked in the middle of a call would inherit LLVM's locks, held by a thread that it lacks.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
@uninterrupted
def host() -> Target:
    """The processor that this process runs on."""
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some systems tell only the processor's name
            features = ""
        architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
        return Target(architecture, llvm.get_host_cpu_name(), features)


@uninterrupted
def triple(target: Target) -> str:
    """The host's own triple where the architecture allows, so that the code can be loaded."""
    if target.architecture != host().architecture:
        return f"{target.architecture}-unknown-linux-gnu"
    with _lock:
        return str(llvm.get_process_triple())


def _machine(target: Target, level: int) -> Any:
    if target.architecture != host().architecture:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    found = llvm.Target.from_triple(triple(target))
    return found.create_target_machine(target.cpu, target.features, opt=level, jit=True)


@contextmanager
def _optimised(text: str, target: Target, quick: bool) -> Iterator[tuple[Any, Any]]:
    with _lock, ExitStack() as stack:
        own = stack.enter_context
        machine = own(_machine(target, 1 if quick else 2))
        # Types and constants live as long as their context, so each module has its own.
        context = own(llvm.create_context())
        try:
            module = own(llvm.parse_assembly(text, context))
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"the cpu backend generated invalid code; please report it: {error}") from None
        module.triple, module.data_layout = machine.triple, str(own(machine.target_data))
        options = own(llvm.create_pipeline_tuning_options(2))
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        builder = own(llvm.create_pass_builder(machine, options))
        passes = llvm.create_new_module_pass_manager() if quick else builder.getModulePassManager()
        stack.callback(_dispose, passes)
        if quick:
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_dead_code_elimination_pass()
        passes.run(module, builder)
        yield machine, module


def _dispose(passes: Any) -> None:
    # The order of its base classes makes a pass manager's `close` free nothing.
    llvm.NewPassManager._dispose(passes)
    passes.detach()


@uninterrupted
def object_code(text: str, target: Target, quick: bool = False) -> bytes:
    """Relocatable code for a module. `quick` leaves out the passes whose time grows fastest with its size."""
    with _optimised(text, target, quick) as (machine, module):
        return bytes(machine.emit_object(module))


@uninterrupted
def assembly(text: str, target: Target, quick: bool = False) -> str:
    """What `object_code` holds, for people to read."""
    with _optimised(text, target, quick) as (machine, module):
        return str(machine.emit_assembly(module))


class Image:
    """Object code in executable memory, which is freed with this object."""

    @uninterrupted
    def __init__(self, code: bytes) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host(), 0))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        self._code = code  # LLVM does not copy it

    @uninterrupted
    def address(self, symbol: str) -> int:
        """Where a function or a constant lies."""
        with _lock:
            return int(self._engine.get_global_value_address(symbol))

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by then a daemon thread may have stopped for good with the lock
            self._free()

    @uninterrupted
    def _free(self) -> None:
        with _lock:
            self.__dict__.pop("_engine", None)


@cache
def resident(text: str) -> Image:
    """A fixed module, through the disk cache. It is never freed, not even at exit: threads may be inside it."""
    key = hashlib.sha256(repr((text, host(), triple(host()), VERSION)).encode()).hexdigest()
    disk = DiskCache.from_environment()
    code = disk.get(key)
    if code is None:
        code = object_code(text, host())
        disk.put(key, code)
    image = Image(code)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(image))
    return image
