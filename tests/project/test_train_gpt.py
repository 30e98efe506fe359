"""`examples/train_gpt.py`, against PyTorch and on files as people save them."""

import re
import sys

import numpy as np
import pytest
from support import ROOT, required_device, run

import ext
from ext.cli.common import import_user_code

TRAIN = ROOT / "examples/train_gpt.py"
LINE = "Zoë’s café, 東京 🙂\n"  # noqa: RUF001
SIZES = {"context": 20, "width": 32, "layers": 2, "heads": 2}
BATCH = 4


@pytest.fixture(scope="module")
def example():
    return import_user_code(str(TRAIN))


def pytorch_losses(arrays, batches, rates, dtype):
    import torch
    from torch.nn import functional

    w = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    groups = [{"params": [p for p in w.values() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    def normed(x, name):
        return functional.layer_norm(x, x.shape[-1:], w[name])

    for batch, rate in zip(torch.tensor(batches).long(), rates):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is ext.bfloat16):
            x = w["embedding"][batch[:, :-1]] + w["positions"]
            for n in range(SIZES["layers"]):
                qkv = normed(x, f"{n}.attention_norm") @ w[f"{n}.qkv"].T
                q, k, v = (each.unflatten(2, (SIZES["heads"], -1)).transpose(1, 2) for each in qkv.chunk(3, 2))
                attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + attended.transpose(1, 2).flatten(2) @ w[f"{n}.output"].T
                hidden = functional.gelu(normed(x, f"{n}.mlp_norm") @ w[f"{n}.up"].T, approximate="tanh")
                x = x + hidden @ w[f"{n}.down"].T
            logits = normed(x, "norm") @ w["embedding"].T
        loss = functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        yield loss.item()


@pytest.mark.filterwarnings("error:jit")
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("cpu", ext.float32, 2e-5),
        pytest.param("cpu", ext.bfloat16, 3e-2, marks=pytest.mark.slow),
        pytest.param("vulkan", ext.float32, 2e-5, marks=pytest.mark.slow),
    ],
)
def test_the_loss_follows_pytorchs_from_the_same_weights(example, backend, dtype, tolerance):
    device, gpt, rng = required_device(backend), example.gpt, np.random.default_rng(0)
    config = gpt.Config(len(set(LINE)), **SIZES, dtype=dtype)
    trainer = gpt.Trainer(gpt.initial_weights(config, rng, device), config)
    for name, weight in trainer.weights.items():
        if name.endswith("qkv"):
            weight *= 10  # or attention would start as a plain mean, whatever its scores
    arrays = {name: weight.numpy().copy() for name, weight in trainer.weights.items()}
    tokens = np.unique(list(LINE * 9), return_inverse=True)[1].astype(np.int32)
    batches = np.stack([example.windows(tokens, BATCH, config.context, rng) for _ in range(8)])
    rates = np.linspace(1e-2, 3e-3, len(batches)).tolist()
    found = [float(trainer.step(*(ext.asarray(x, device=device) for x in each))) for each in zip(batches, rates)]
    expected = list(pytorch_losses(arrays, batches, rates, dtype))
    # In bfloat16, PyTorch's own later losses are up to 2% from its float32 ones, depending on the processor.
    np.testing.assert_allclose(found[:2], expected[:2], rtol=min(tolerance, 1e-3))
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert found[-1] < 0.9 * found[0]


def test_it_learns_a_line_from_a_windows_file_and_writes_it_again(tmp_path):
    (tmp_path / "text").write_text(LINE * 40, "utf-8-sig", newline="\r\n")
    options = [f"--{name}={value}" for name, value in (SIZES | {"batch": BATCH, "steps": 200, "rate": 0.01}).items()]
    done = run(sys.executable, TRAIN, tmp_path / "text", *options, "--sample=60", env={"PYTHONUTF8": 1})
    progress, sample = done.stdout.split("sample:\n")
    losses = [float(each) for each in re.findall(r"held out (\d\S+)", progress)]
    assert losses[0] > 2 and losses[-1] < 0.1
    assert LINE in sample and len(sample) == 61
    assert not re.sub(r"ext.jit: compiled .*\n", "", done.stderr)  # a slow machine prints progress


def test_sampling_traces_once(example, monkeypatch):
    gpt, rng, calls = example.gpt, np.random.default_rng(0), []
    config, logits = gpt.Config(5, **SIZES), gpt.logits
    weights = gpt.initial_weights(config, rng, ext.device("ndarray"))
    monkeypatch.setattr(gpt, "logits", lambda *args: calls.append(1) or logits(*args))
    assert len(example.sample(weights, config, np.zeros(config.context, np.int32), 3, rng)) == 3
    assert len(calls) == 1


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_file_gives_its_characters_however_it_was_saved(example, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(LINE * 10, encoding, newline=newline)
    text = example.load(tmp_path / "text", 8)
    assert "".join(text.alphabet[token] for token in text.tokens) == LINE * 9
    assert "".join(text.alphabet[token] for token in text.held) == LINE


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "cannot read .*text: No such file"),
        (b"", [], "text is empty"),
        (b"\xef\xbb\xbf", [], "text is empty"),
        (b"a" * 17, ["--context=8"], "has 17 characters, and --context 8 needs 18"),
        ("café ".encode("cp1252") * 99, [], "not UTF-8.*byte 0xe9 in position 3"),
        (LINE.encode("utf-16") * 99, [], "not UTF-8"),
        (b"a" * 999, ["--device=abacus"], "abacus"),
        (b"a" * 999, ["--heads=3"], "--heads 3 must divide --width 128"),
        (b"a" * 999, ["--rate=nan"], "--rate must be positive, not nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_explained(example, tmp_path, monkeypatch, capsys, content, options, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", str(tmp_path / "text"), *options])
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(example.main())
    assert re.search(message, capsys.readouterr().err)
