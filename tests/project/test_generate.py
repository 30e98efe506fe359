"""`examples/generate.py` with the real model, against `transformers`."""

import re
import sys

import pytest
from support import ROOT, required_device, run

GENERATE = ROOT / "examples/generate.py"
MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Name a planet."
TEXT = "The tide rises twice a day, because the Moon pulls on the sea as the Earth turns beneath it. " * 2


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


def test_a_folder_that_holds_no_such_model_is_explained(tmp_path):
    assert "config.json" in run(sys.executable, GENERATE, "--model", tmp_path, status=1).stderr
