"""`examples/generate.py` with the real model, against `transformers` and llama.cpp."""

import re
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
from conversion import convert
from support import ROOT, required_device, run

GENERATE = ROOT / "examples/generate.py"
MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Name a planet."
TEXT = "The tide rises twice a day, because the Moon pulls on the sea as the Earth turns beneath it. " * 2


@pytest.mark.slow
def test_the_model_writes_and_scores_as_transformers_does(tmp_path):
    required_device("wgpu")
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    done = run(sys.executable, GENERATE, PROMPT, "--tokens", 16, "--device", "cpu")
    assert done.stdout == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
    assert re.search(r"[\d.]+ tokens a second", done.stderr)

    short = tokenizer("Paris is the", return_tensors="pt")
    tokens = model.generate(**short, max_new_tokens=3, do_sample=False)[0, short["input_ids"].shape[1] :]
    done = run(sys.executable, GENERATE, "Paris is the", "--raw", "--tokens", 3, "--device", "wgpu")
    assert done.stdout == tokenizer.decode(tokens) + "\n"

    (tmp_path / "text").write_text(TEXT)
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    expected = model(ids, labels=ids).loss.exp().item()
    for options, tolerance in (((), 1e-3), (("--quant", "int8", "--cache-quant", "int8"), 0.05)):
        found = run(sys.executable, GENERATE, "--perplexity", tmp_path / "text", *options).stdout
        assert float(found.split()[1]) == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="it needs llama.cpp")
def test_a_gguf_file_writes_what_llama_cpp_writes(tmp_path):
    """In float32, since with quantized weights llama.cpp also rounds the activations."""
    folder = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    path, prompts = convert(folder, tmp_path / "m.gguf", pre="smollm"), ["Paris is the", "1, 2, 3,"]
    options = ["-n", 16, "--temp", 0, "-t", 1, "-no-cnv", "--no-display-prompt", "--no-warmup"]
    options += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    theirs = [run("llama-completion", "-m", path, "-p", each, *options).stdout.rstrip() for each in prompts]
    ours = run(sys.executable, GENERATE, *prompts, "--model", path, "--raw", "--tokens", 16).stdout
    assert [each.rstrip() for each in re.split(r"(?m)^> .*\n", ours)[1:]] == theirs


def test_a_folder_that_holds_no_such_model_is_explained(tmp_path):
    assert "config.json" in run(sys.executable, GENERATE, "--model", tmp_path, status=1).stderr
