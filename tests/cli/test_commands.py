import json
import sys

import pytest
from support import ROOT, cli, install_plugin, run

from ext.cli import main

EXAMPLE = ROOT / "examples/train.py"
KERNELS = """
import ext
from ext import lang as kl

@kl.kernel
def total(x: kl.In, out: kl.Out, twice: kl.Const[bool], width: kl.Const[int]):
    out[kl.group_id()] = kl.group_sum(sum(kl.load(x, (kl.group_id(), kl.local_id()), width=width)))

@kl.kernel
def bad(out: kl.Out):
    print(out)
"""


def listed(capsys, *args):
    assert main([*args, "--json"]) == 0
    return {item["name"]: item for item in json.loads(capsys.readouterr().out)}


def test_backends_says_what_is_available_and_what_has_run_on_hardware(capsys):
    found = listed(capsys, "backends")
    assert found["cpu"]["available"] and found["cpu"]["verified_on"]
    assert all(item["available"] != bool(item["reason"]) for item in found.values())
    assert found["rocm"]["verified_on"] is found["metal"]["verified_on"] is None
    assert main(["backends"]) == 0
    assert "compiled only" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("rocm"))


def test_devices_lists_their_properties(capsys):
    found = listed(capsys, "devices")
    assert found["cpu:0"]["compiler"] == "llvm" and "float32" in found["ndarray:0"]["properties"]["dtypes"]


def test_ops_shows_which_entry_serves_each_op(capsys):
    found = listed(capsys, "ops", "--import", str(EXAMPLE))
    assert found["ext.primitives.matrix_product"]["backends"]["cuda"] == ["native", "kernel"]
    fused = found["train.Fused.matmul_add_relu"]
    assert (fused["backends"]["cuda"], fused["tracked"]["cuda"]) == (["kernel", "default"], ["backward rule"])
    assert main(["ops"]) == 0 and "ext.nn.softmax" in capsys.readouterr().out


def test_ops_hides_private_ops_unless_asked(capsys):
    shown, every = listed(capsys, "ops").keys(), listed(capsys, "ops", "--all").keys()
    assert {"ext.add", "ext.random.normal", "ext.quant.quantize", "ext.outer", "ext.fft.transform"} <= shown
    assert {"ext.random._number_at", "ext.quant.file_index"} <= every - shown
    assert not [name for name in shown if "._" in name]


def test_ops_imports_from_the_working_folder_and_names_a_broken_plugin(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "mine.py").write_text("from ext import lang as kl\n@kl.elementwise\ndef twice(x): return 2 * x")
    install_plugin(tmp_path, "broken", "import a_missing_module")
    # As for the installed script, -P keeps the working folder off the path.
    done = run(sys.executable, "-P", "-m", "ext", "ops", "--import", "mine", cwd=work, env={"PYTHONPATH": tmp_path})
    assert "mine.twice" in done.stdout and "a_missing_module" in done.stderr


def test_doctor_fails_only_for_what_is_broken(tmp_path):
    assert "ok      cpu:0" in cli("doctor").stdout
    install_plugin(tmp_path, "broken", "import a_missing_module")
    assert "BROKEN  broken" in cli("doctor", env={"PYTHONPATH": tmp_path}, status=1).stdout


def test_cache_counts_and_clears(tmp_path):
    env = {"EXT_CACHE_DIR": tmp_path}
    cli("check", "cpu", "-k", "one_name", env=env)
    assert json.loads(cli("cache", "--json", env=env).stdout)["entries"] >= 2
    assert ": 0 entries" in cli("cache", "clear", env=env).stdout


@pytest.mark.parametrize(
    ("target", "sign"),
    [
        ("cpu", "define"),
        ("cpu:haswell", "define"),
        ("ir", "thread_id"),
        ("wgsl", "@compute"),
        ("vulkan", "OpEntryPoint"),
        ("metal", "kernel void"),
        ("opencl", "get_local_id"),
    ],
)
@pytest.mark.parametrize("name", ["matmul_add_relu_kernel", "momentum_step"])
def test_compile_prints_source_with_no_device(target, sign, name, capsys):
    assert main(["compile", f"{EXAMPLE}:{name}", "--target", target]) == 0
    assert sign in capsys.readouterr().out


def test_compile_takes_arguments_and_writes_the_binary(tmp_path, capsys):
    path = tmp_path / "sample_kernels.py"
    path.write_text(KERNELS)
    command = ["compile", f"{path}:total", "--arg", "x=f16[8,256]", "--arg", "width=4"]
    assert main([*command, "--target", "ir", "--group", "32"]) == 0
    listing = capsys.readouterr().out
    assert "float16x4 = load" in listing and "group=(32,)" in listing
    assert main([*command, "--target", "spirv", "-o", str(tmp_path / "total.spv")]) == 0
    assert (tmp_path / "total.spv").read_bytes().startswith(b"\x03\x02\x23\x07")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["{}:missing", "--target", "cpu"], "it has total, bad"),
        (["{}:total", "--target", "cpu"], "--arg width=VALUE"),
        (["{}:total", "--target", "cpu", "--arg", "x=float32("], "cannot read"),
        (["{}:bad", "--target", "cpu"], "print(out)"),
        (["{}:bad", "--target", "rocm:gfx0"], "gfx90a"),
        (["{}:bad", "--target", "cdua"], "did you mean 'cuda'"),
        (["absent.py:k", "--target", "cpu"], "no file"),
        (["kernel", "--target", "cpu"], "FILE:KERNEL"),
    ],
)
def test_compile_explains_a_mistake_without_a_traceback(args, message, tmp_path, capsys):
    path = tmp_path / "sample_kernels.py"
    path.write_text(KERNELS)
    assert main(["compile", *(arg.format(path) for arg in args)]) == 1
    assert message in capsys.readouterr().err


def test_bench_gives_each_rate_beside_a_ceiling():
    rows = json.loads(cli("bench", "cpu", "--mebibytes", 1, "--json").stdout)
    assert [row["unit"] for row in rows] == ["GB/s"] * 4 + ["GFLOP/s"]
    assert all(0 < row["achieved"] < 20 * row["ceiling"] for row in rows)
    assert "runs no compiled kernels" in cli("bench", "ndarray", status=1).stderr
