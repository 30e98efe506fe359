import json

import pytest
from support import cli, install_plugin, python

BACKEND = """
from ext.backend import Backend, DeviceInfo, hookimpl
from ext.reference.ndarray import PROPERTIES, Listing, NdarrayEngine

EXT_CONTRACT = 1

class Engine(NdarrayEngine):
    pass

class Mine(Backend):
    name = {name!r}
    language = "ir"
    priority = {priority}

    def probe(self):
        return [DeviceInfo("a stand-in")]

    def open(self, index):
        return Engine(Listing(PROPERTIES))

@hookimpl
def ext_backends():
    return [Mine()]
"""


def backend(name, priority=None):
    return BACKEND.format(name=name, priority=priority)


def test_bad_plugins_harm_only_themselves_and_show_their_cause(tmp_path):
    sources = {
        "a-broken": "raise OSError('libdriver.so is missing')",
        "exits": "raise SystemExit('goodbye')",
        "old": backend("old").replace("EXT_CONTRACT = 1", "EXT_CONTRACT = 0"),
        "unversioned": backend("unversioned").replace("EXT_CONTRACT = 1", ""),
        "misspelt": backend("misspelt").replace("def ext_backends", "def ext_backend"),
        "no-device": backend("no-device").replace(
            'return [DeviceInfo("a stand-in")]', "raise RuntimeError('bus error')"
        ),
        "cpu": backend("cpu"),
        "my-gpu": backend("my-gpu"),
    }
    for name, source in sources.items():
        install_plugin(tmp_path, name, source)
    env = {"PYTHONPATH": tmp_path}
    reasons = {each["name"]: each["reason"] for each in json.loads(cli("backends", "--json", env=env).stdout)}
    causes = {
        "a-broken": "OSError: libdriver.so is missing",
        "exits": "goodbye",
        "old": "EXT_CONTRACT = 0",
        "unversioned": "EXT_CONTRACT = None",
    }
    causes |= {"misspelt": "ext_backend", "no-device": "bus error", "cpu (duplicate)": "already taken"}
    assert {name: cause for name, cause in causes.items() if cause not in reasons[name]} == {}
    assert reasons["cpu"] is reasons["my-gpu"] is None
    code = """
        import ext
        for name in ("cpu", "my-gpu"):
            print((ext.ones(1, device=name) + 1).item(), ext.device(name).engine.compiler.language)
        ext.device("a-broken")
    """
    done = python(code, env=env, status=1)
    assert done.stdout == "2.0 llvm\n2.0 ir\n"
    assert "BackendUnavailable" in done.stderr and "raise OSError('libdriver.so is missing')" in done.stderr


def test_importing_starts_no_driver_and_a_device_loads_only_its_own_plugin():
    code = """
        import sys, ext
        heavy = {"llvmlite", "cupy", "wgpu", "vulkan", "pyopencl", "torch", "ml_dtypes", "scipy"}
        def loaded():
            return sorted(name for name in sys.modules if name in heavy or name.startswith("ext_") and "." not in name)
        print(loaded())
        ext.device("cpu")
        print([name for name in loaded() if name not in heavy])
        ext.ones(1) + 1
        print([name for name in loaded() if name in heavy])
    """
    assert python(code).stdout.splitlines() == ["[]", "['ext_backend_cpu']", "['llvmlite']"]


def test_a_plugin_can_implement_an_op_that_it_never_imports(tmp_path):
    source = """
        import ext
        from ext.backend import hookimpl

        @hookimpl
        def ext_implement(backend):
            if backend == "cpu":
                ext.implements("vendor.op", backend)(lambda x: x + 41)
    """
    install_plugin(tmp_path, "faster", source)
    install_plugin(tmp_path, "failing", source.replace('ext.implements("vendor.op", backend)', "1 / 0 or "))
    code = """
        import ext

        @ext.extension(name="vendor")
        class Ops:
            def op(x: ext.FloatTensor) -> ext.FloatTensor:
                return x

        print(Ops.op(ext.ones(1)).item())
    """
    done = python(code, env={"PYTHONPATH": tmp_path})
    assert done.stdout == "42.0\n" and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(("fault", "chosen"), [("pass", "untried"), ("def launch(self, launch): pass", "cpu")])
def test_a_backend_that_has_never_run_on_hardware_is_chosen_only_after_a_right_trial(tmp_path, fault, chosen):
    install_plugin(tmp_path, "untried", backend("untried", priority=1000).replace("    pass", f"    {fault}"))
    code = """
        import ext
        ext.backend.plugins.registry.backend("cpu").priority = 999  # above any GPU that this machine has
        print(ext.device().backend)
    """
    done = python(code, env={"PYTHONPATH": tmp_path, "EXT_DEVICE": ""})
    assert (done.stdout.strip(), "trial kernel gave a wrong answer" in done.stderr) == (chosen, chosen == "cpu")


def test_after_a_fork_cpu_works_and_a_started_driver_says_why_it_does_not(tmp_path):
    install_plugin(tmp_path, "gpu", backend("gpu"))
    code = """
        import os, ext
        ext.backends()
        x = ext.ones(1, device="gpu")
        if not os.fork():
            print(ext.sum(ext.ones(100_000)).item())
            for use in (x.numpy, lambda: ext.device("gpu")):
                try:
                    use()
                except ext.errors.BackendUnavailable as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(x.item())
    """
    assert python(code, env={"PYTHONPATH": tmp_path}, timeout=120).stdout.split() == ["100000.0", "True", "True", "1.0"]


def test_threads_that_all_make_their_first_call_at_once_finish():
    code = """
        import sys, threading, ext
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        start = threading.Barrier(4)

        @ext.extension("ndarray")
        class Ops:
            def answer() -> int:
                return 1

        def first_call(job):
            start.wait()
            return job()

        jobs = [Ops.answer, lambda: ext.ones(1).item(), lambda: ext.arange(2)[1].item()]
        jobs.append(lambda: ext.nn.softmax(ext.ones(1)).item())
        print(sum(ThreadPoolExecutor(4).map(first_call, jobs)))
    """
    assert [python(code, timeout=120).stdout for _ in range(3)] == ["4.0\n"] * 3
