import dataclasses
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, python, run

import ext
from ext import lang as kl
from ext.cache import DiskCache, Store
from ext.errors import BackendUnavailable, InvalidArgument

SCRIPT = """
import sys, ext
from ext import lang as kl

VALUE = int(sys.argv[1])

@kl.func
def helper():
    return VALUE

@kl.kernel
def store(out: kl.Out):
    out[kl.global_id()] = helper()

out = ext.empty(1, dtype=ext.int32, device=sys.argv[2] if sys.argv[2:] else "cpu")
store.launch(out, threads=int(sys.argv[3]) if sys.argv[3:] else 1)
print(out.item())
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(SCRIPT)

    def launch(*args, status=0, **env):
        env = {"EXT_CACHE_DIR": tmp_path / "cache", "EXT_DEBUG": 1, **env}
        return run(sys.executable, path, *args, env=env, status=status)

    launch.path, launch.cache = path, tmp_path / "cache"
    return launch


def test_a_second_process_compiles_only_what_computes_something_new(script):
    outcomes = [script(value) for value in (123, 123, 1234)]
    script.path.write_text(SCRIPT.replace("store", "renamed").replace("import sys", "\n\nimport sys"))
    outcomes.append(script(1234))
    assert [each.stdout.strip() for each in outcomes] == ["123", "123", "1234", "1234"]
    assert ["from the disk cache" in each.stderr for each in outcomes] == [False, True, False, True]


def test_a_compiler_is_keyed_by_the_content_of_its_files_and_not_by_their_times_or_paths(tmp_path):
    for package in ("core/ext", "plugins/rocm/ext_backend_rocm", "plugins/cupy-engine/ext_cupy_engine"):
        shutil.copytree(ROOT / package, tmp_path / os.path.basename(package), copy_function=shutil.copyfile)
    code = """
        import os, pathlib
        from ext_backend_rocm.compiler import HipCompiler

        HipCompiler.version = lambda self: ""
        print(HipCompiler("gfx942", 64).fingerprint)
        for name in os.environ.get("EDIT", "").split():
            path = pathlib.Path(name)
            before = path.stat()
            path.write_text(path.read_text().swapcase())
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            print(HipCompiler("gfx942", 64).fingerprint)
    """
    edited = "ext/compiler/passes/grid.py ext/dtypes.py ext_backend_rocm/matrices.py ext_cupy_engine/printer.py"
    copied, *after_edits = python(code, env={"EDIT": edited}, cwd=tmp_path).stdout.split()
    assert copied == python(code).stdout.strip()
    assert len({copied, *after_edits}) == 5


def test_racing_processes_and_truncated_entries_do_no_harm(script):
    env = {**os.environ, "EXT_CACHE_DIR": str(script.cache)}
    racers = [subprocess.Popen([sys.executable, script.path, "5"], env=env, stdout=subprocess.PIPE) for _ in range(4)]
    assert [racer.communicate()[0].strip() for racer in racers] == [b"5"] * 4
    for entry in script.cache.iterdir():
        assert entry.suffix == ".extk"
        entry.write_bytes(entry.read_bytes()[:-20])
    again = script(5)
    assert again.stdout == "5\n" and "store compiled" in again.stderr


def test_a_cache_that_cannot_be_written_is_only_slower(script):
    # Permissions do not bind root, but a folder below a file can be made by no one.
    assert script(5, EXT_CACHE_DIR=script.path / "cache").stdout == "5\n"
    script(5)
    script.cache.chmod(0o500)
    assert [script(5).stdout, script(6).stdout] == ["5\n", "6\n"]
    script.cache.chmod(0o700)


@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
def test_each_debug_level_shows_more(level):
    log = python("import ext; ext.ones(2) + 1", env={"EXT_DEBUG": level}).stderr
    signs = ["add(float32[2]) on cpu:0: kernel", "add took", "llvm source of add", "thread IR of add"]
    assert [sign in log for sign in signs] == [level > k for k in range(4)]


def test_under_debug_the_interpreter_reports_an_index_that_is_outside(script):
    assert script(5, "ndarray", 3, EXT_DEBUG=0).stdout == "5\n"
    log = script(5, "ndarray", 3, status=1).stderr
    assert "OutOfBounds: store: index (1,) is outside shape (1,)" in log and "out[kl.global_id()] = helper()" in log


def test_the_disk_cache_keeps_its_bound_and_evicts_the_least_recently_used(tmp_path):
    cache, keys = DiskCache(tmp_path, max_bytes=5000), [f"{n:064x}" for n in range(30)]
    (tmp_path / "notes.txt").write_text("the user's own")
    for age, key in enumerate(keys):
        cache.put(key, key.encode() * 10)
        os.utime(tmp_path / f"{key}.extk", (age, age))
        assert cache.get(keys[0]) == keys[0].encode() * 10
        assert cache.usage()[1] <= 5000
    assert cache.get(keys[1]) is None and cache.get(keys[-1])
    cache.clear()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_any_damage_to_an_entry_is_a_miss(tmp_path):
    cache, key, other = DiskCache(tmp_path), "a" * 64, "b" * 64
    cache.put(key, b"code")
    path = tmp_path / f"{key}.extk"
    whole = path.read_bytes()
    assert whole.startswith(b"EXTK\x01\x00\x00\x00") and cache.get(key) == b"code"
    (tmp_path / f"{other}.extk").write_bytes(whole)
    assert cache.get(other) is None
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.get(key) is None


def test_the_store_is_an_lru_bounded_by_entries_and_bytes():
    store = Store(max_entries=3, max_bytes=100)
    for key in "abc":
        store.put("plans", key, key, 30)
    assert store.get("plans", "a", str) == "a" and store.get("plans", "a", int) is None
    store.put("other", "d", "d", 60)
    store.put("plans", "huge", "huge", 101)
    assert [store.get("plans", key, str) for key in ("a", "b", "c", "huge")] == ["a", None, None, None]
    assert store.stats() == (2, 90, 2, 4, 2)
    store.clear("plans")
    assert store.stats()[:2] == (1, 60)
    with pytest.raises(InvalidArgument):
        Store(max_entries=-1)


GLOBAL = 123
SETTINGS = SimpleNamespace(scale=1, table=np.array([0, 0]), named={"k": 0})


def test_every_kind_of_captured_value_is_watched(device, monkeypatch):
    @kl.elementwise
    def op(x):
        return (x + GLOBAL) * SETTINGS.scale + SETTINGS.table[1] + SETTINGS.named["k"] + abs(x)

    monkeypatch.setitem(globals(), "SETTINGS", SimpleNamespace(scale=1, table=np.array([0, 0]), named={"k": 0}))
    x = ext.asarray(0, device=device)
    changes = [
        (lambda: None, 123),
        (lambda: monkeypatch.setitem(globals(), "GLOBAL", 1234), 1234),
        (lambda: SETTINGS.table.fill(1), 1235),
        (lambda: SETTINGS.named.update(k=1), 1236),
        (lambda: setattr(SETTINGS, "scale", 1.0), 1236.0),
        (lambda: monkeypatch.setitem(globals(), "abs", kl.exp), 1237.0),
    ]
    for change, expected in changes:
        change()
        assert repr(op(x).item()) == repr(expected)


def test_constants_that_compare_equal_are_still_told_apart():
    kernel = kl.kernel(
        "def k(out: kl.Out, c: kl.Const[object]): out[0] = 1 / c[0] + (kl.cast(16777217, ext.int32) + c[0] - 16777216)"
    )
    out, found = ext.empty(1), []
    for constant in (0.0, -0.0, 1, 1.0):
        kernel.launch(out, (constant,), threads=1)
        found.append(out.item())
    assert found == [np.inf, -np.inf, 3, 1]


def test_sizes_and_numbers_never_recompile(monkeypatch):
    device, compiled = ext.device("cpu"), []
    monkeypatch.setenv("EXT_CACHE_BYTES", "0")
    original = device.engine.compiler.compile
    monkeypatch.setattr(device.engine.compiler, "compile", lambda kernel: compiled.append(kernel) or original(kernel))
    kernel = kl.kernel("def k(x: kl.InOut, a: float, n: int): x[kl.global_id(0), kl.global_id(1)] += a * n + 0.125")
    for n in range(2, 40):
        x = ext.asarray(np.zeros((n + 1, n), np.float32))[1:]
        kernel.launch(x, n / 2, n, threads=x.shape)
        assert x.numpy().min() == n * n / 2 + 0.125
    assert len(compiled) == 1


def test_closing_a_device_ends_its_tensors_and_the_next_one_starts_afresh():
    old = ext.device("ndarray")
    x = ext.ones(2, device=old)
    cache = old.engine.cache
    kl.elementwise("def f(x): return x + 1")(x)
    assert cache.stats().entries
    old.close()
    old.close()
    assert not cache.stats().entries
    for use in (x.numpy, lambda: x + 1):
        with pytest.raises(BackendUnavailable, match="closed"):
            use()
    assert ext.device("ndarray") is not old and (ext.ones(1, device="ndarray") + 1).item() == 2


def test_source_text_sees_its_callers_globals_change(monkeypatch):
    op = kl.elementwise("OWN = 1\ndef f(x): return x * GLOBAL * OWN")
    assert op(ext.ones(1)).item() == 123
    monkeypatch.setitem(globals(), "GLOBAL", 1234)
    assert op(ext.ones(1)).item() == 1234


def test_a_record_is_keyed_by_its_fields_and_not_by_its_own_equality():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        scale: object = dataclasses.field(compare=False)

    op = kl.elementwise("def f(x, settings: kl.Const[object]): return x * settings.scale")
    found = [op(ext.asarray(1), Settings(scale)).item() for scale in (2, 2.0, 3.0)]
    assert repr(found) == "[2, 2.0, 3.0]"
