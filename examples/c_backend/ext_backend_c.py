"""A whole backend in one file: kernels are printed as C, built by the system's compiler, and run on one core.

Install it with `pip install . ./examples/c_backend`, and try it with `ext check c`.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import ext
from ext.backend import Backend, DeviceInfo, HostEngine, Launch, hookimpl
from ext.compiler import ENTRY_POINT, Compiler, CPrinter, Kernel, Lowering, Properties, c_maths, lower, walk
from ext.errors import BackendUnavailable, CompileError, OutOfMemory

EXT_CONTRACT = 1

CC = os.environ.get("CC", "cc")
FLAGS = ("-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-w")

# Subgroups of one lane, the default, make lowering remove every subgroup operation.
PROPERTIES = Properties(group_size=64, max_local_bytes=16384)

# C's maths library is accurate, so keep its functions. Lowering expands the rest into basic instructions.
LOWERING = Lowering(native=frozenset(c_maths("f")))

# Runs each group in turn. With barriers, each thread is a coroutine, and a barrier passes on to the next one.
RUNNER = """
int ENTRY(void** buffers, const struct Params* p, unsigned x, unsigned y, unsigned z, unsigned size) {
  struct Group g = {buffers, p};
  ucontext_t* threads = BARRIERS ? malloc(size * (sizeof(ucontext_t) + STACK)) : 0;
  if (BARRIERS && !threads) return 1;
  running = &g;
  for (g.id[2] = 0; g.id[2] < z; g.id[2]++)
    for (g.id[1] = 0; g.id[1] < y; g.id[1]++)
      for (g.id[0] = 0; g.id[0] < x; g.id[0]++) {
        g.finished = 0;
        for (g.thread = 0; g.thread < size; g.thread++) {
          if (!BARRIERS) { thread(); continue; }
          ucontext_t* own = threads + g.thread;
          getcontext(own);
          own->uc_stack.ss_sp = (char*)(threads + size) + g.thread * STACK;
          own->uc_stack.ss_size = STACK;
          own->uc_link = &g.scheduler;
          makecontext(own, thread, 0);
        }
        while (g.finished < size)
          for (g.thread = 0; g.thread < size; g.thread++) swapcontext(&g.scheduler, g.own = threads + g.thread);
      }
  free(threads);
  return 0;
}
"""

PRELUDE = """#define _XOPEN_SOURCE 700
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <ucontext.h>
#define STACK (1 << 17)
struct Group {
  void** buffers;
  const struct Params* p;
  unsigned id[3], thread, finished;
  ucontext_t scheduler, *own;
};
static _Thread_local struct Group* running;
"""


def _update(new: str) -> str:
    # One thread runs at a time, so an atomic is a plain read and write.
    return f"({{{{ {{type}}* at = ({{type}}*)&{{0}}[{{1}}]; {{type}} old = *at; *at = {new}; old; }}}})"


class Printer(CPrinter):
    """The base class prints the statements. A dialect adds what C has no words for, and the function around them."""

    templates: ClassVar[Mapping[str, str]] = {
        **CPrinter.templates,
        "hardware_group": "g->id[{attr}]",
        "local_index": "own",
        "barrier": "swapcontext(g->own, &g->scheduler)",
        "atomic_add": _update("(unsigned long long)old + {2}"),
        "atomic_min": _update("old < {2} ? old : {2}"),
        "atomic_max": _update("old > {2} ? old : {2}"),
        "atomic_and": _update("old & {2}"),
        "atomic_or": _update("old | {2}"),
        "atomic_xor": _update("old ^ {2}"),
        "atomic_exchange": _update("{2}"),
        "atomic_compare_exchange": _update("old == {3} ? {2} : old"),
    }

    def program(self) -> str:
        """The whole translation unit."""
        barriers = any(node.op == "barrier" for node in walk(self.kernel.body))
        lines = [
            PRELUDE,
            f"#define BARRIERS {int(barriers)}",
            f"#define ENTRY {ENTRY_POINT}",
            self.parameter_struct(),
        ]
        lines += [f"static _Thread_local {self.declare_array(array)}" for array in self.shared_arrays()]
        lines += [
            "static void thread(void) {",
            "  struct Group* g = running;",
            "  const struct Params p = *g->p;",
        ]
        lines += ["  const int own = g->thread;"]
        lines += [f"  {self.type(buffer)}* b{i} = g->buffers[{i}];" for i, buffer in enumerate(self.kernel.buffers)]
        return "\n".join([*lines, self.body(), "  g->finished++;", "}", RUNNER])


class CCompiler(Compiler):
    """Makes a shared library of each kernel. The core caches its bytes."""

    language = "c"
    extension = "c"

    def source(self, kernel: Kernel) -> str:
        return Printer(lower(kernel, self.properties, LOWERING)).program()

    def compile(self, kernel: Kernel) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            command = [CC, *FLAGS, "-x", "c", "-", "-o", str(library), "-lm"]
            done = subprocess.run(command, input=self.source(kernel), capture_output=True, text=True, check=False)
            if done.returncode:
                raise CompileError(f"{CC} could not compile {kernel.name}:\n{done.stderr}")
            return library.read_bytes()

    def version(self) -> str:
        return subprocess.run([CC, "--version"], capture_output=True, text=True, check=False).stdout + " ".join(FLAGS)


class CEngine(HostEngine):
    """`HostEngine` allocates, reads and writes host memory. A device's engine would derive from `Engine` instead."""

    def load(self, kernel: Kernel, code: bytes) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            library.write_bytes(code)
            return ctypes.CDLL(str(library))[ENTRY_POINT]

    def launch(self, launch: Launch) -> None:
        pointers = (ctypes.c_void_p * len(launch.buffers))(*(buffer.ctypes.data for buffer in launch.buffers))
        if launch.program(pointers, launch.parameters, *launch.grid, launch.group):
            raise OutOfMemory(f"there is no memory for the stacks of {launch.group} threads")


class CBackend(Backend):
    """One device: this machine."""

    name = "c"
    language = CCompiler.language
    priority = None  # an example should never be the default device
    verified_on = "x86-64"
    survives_fork = True

    def probe(self) -> Sequence[DeviceInfo]:
        if not shutil.which(CC):
            raise BackendUnavailable(f"there is no C compiler called {CC!r}; install one, or set CC")
        return [DeviceInfo(f"one core, through {CC}")]

    def open(self, index: int) -> CEngine:
        return CEngine(CCompiler(PROPERTIES))

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        return {"host": lambda: CCompiler(PROPERTIES)}


@hookimpl
def ext_backends() -> list[Backend]:
    """The hook through which `ext` finds the backend."""
    return [CBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "c":
        ext.fft.register(backend, ext.fft.Portable())
