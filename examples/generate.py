"""Runs a small language model with a paged cache, on any device, with plain or quantized weights.

python examples/generate.py "Why is the sky blue?"
python examples/generate.py "Why is the sky blue?" --device cuda --quant nvfp4
python examples/generate.py --model FOLDER --quant int4 --perplexity book.txt

It needs safetensors, tokenizers and jinja2, and for a model by its hub name huggingface_hub.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2.sandbox
import numpy as np
from llama import Llama, ModelError
from tokenizers import Tokenizer, decoders

import ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("int8", "int4", "int2", "fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4", "nf4")
CHUNK = 256  # tokens of a prompt that go through the model at once


def folder_of(model: str) -> Path:
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))
    except Exception as error:  # the hub's client has many error trees
        raise ModelError(f"it is no folder, and the hub does not offer it: {error}") from error


def settings(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return dict(json.loads(path.read_bytes())) if path.exists() or name == "config" else {}


def prompt_tokens(folder: Path, tokenizer: Tokenizer, prompt: str, raw: bool) -> list[int]:
    """The prompt as a user's turn in the model's chat template, if it has one."""
    config, file = settings(folder, "tokenizer_config"), folder / "chat_template.jinja"
    template = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
    if raw or not isinstance(template, str):
        return list(tokenizer.encode(prompt).ids)
    names = {key: value for key, value in config.items() if key.endswith("_token")}
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    messages = [{"role": "user", "content": prompt}]
    text = environment.from_string(template).render(messages=messages, add_generation_prompt=True, **names)
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def greedy(model: Llama, prompt: Sequence[int], count: int, cache_scheme: str | None = None) -> Iterator[int]:
    """The most likely next token, `count` times over."""
    cache = model.new_cache(len(prompt) + count, cache_scheme)
    for start in range(0, len(prompt), CHUNK):
        logits = model.logits(prompt[start : start + CHUNK], start, cache, last=1)

    @ext.jit
    def step(token: ext.DispatchTensor, position: ext.DispatchTensor) -> ext.DispatchTensor:
        scores = ext.nn.linear(model.hidden(token, position, cache), model.head)
        position += 1
        return ext.argmax(scores, axis=1)

    token, position = ext.argmax(logits, axis=1), ext.full((1, 1), len(prompt), dtype=ext.int32, device=model.device)
    for remaining in reversed(range(count)):
        yield int(token)
        if remaining:
            token = step(token, position)


def perplexity(model: Llama, tokens: Sequence[int], context: int, cache_scheme: str | None = None) -> float:
    """Over windows of `context` tokens that do not overlap."""
    cache, total = model.new_cache(context, cache_scheme), 0.0
    for first in range(0, len(tokens) - 1, context):
        window = tokens[first : first + context + 1]
        for start in range(0, len(window) - 1, CHUNK):
            piece = window[start : start + CHUNK + 1]
            logits = ext.astype(model.logits(piece[:-1], start, cache), ext.float32, copy=False)
            labels = ext.asarray(np.array(piece[1:], np.int32), device=model.device)
            total += float(ext.nn.cross_entropy(logits, labels, reduction="sum"))
    return math.exp(total / (len(tokens) - 1))


def stream(model: Llama, folder: Path, tokenizer: Tokenizer, prompt: list[int], args: argparse.Namespace) -> None:
    ends = np.ravel((settings(folder, "config") | settings(folder, "generation_config")).get("eos_token_id", []))
    decoder, times = decoders.DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in greedy(model, prompt, args.tokens, args.cache_quant):
        times.append(time.perf_counter())
        if token in ends:
            break
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    # The first steps compile kernels, unless the disk cache has them, and trace and record the decoder.
    steps = np.diff(times[3:])
    rate = f", then {len(steps) / steps.sum():.1f} tokens a second" if len(steps) else ""
    print(flush=True)
    print(f"{model.device}: {len(prompt)} tokens of prompt in {times[1] - times[0]:.2f} s{rate}", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    folder = folder_of(args.model)
    config = settings(folder, "config")
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    model = Llama(config, ext.quant.load(folder, device=args.device), args.quant, getattr(ext, args.dtype))
    limit = config.get("max_position_embeddings", 1 << 30)
    if args.perplexity:
        try:
            tokens = tokenizer.encode(args.perplexity.read_text("utf-8-sig")).ids
        except UnicodeDecodeError as error:
            sys.exit(f"error: {args.perplexity} is not UTF-8 text: {error}")
        if len(tokens) < 2:
            raise ModelError(f"{args.perplexity} holds too little text to predict")
        found = perplexity(model, tokens, min(1024, limit), args.cache_quant)
        print(f"perplexity: {found:.3f} on {len(tokens)} tokens")
        return
    prompt = prompt_tokens(folder, tokenizer, args.prompt, args.raw)
    if not 0 < len(prompt) <= limit - args.tokens:
        raise ModelError(f"it takes 1 to {limit} tokens in all, not {len(prompt)} and {args.tokens} more")
    stream(model, folder, tokenizer, prompt, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--device", help="such as cpu, cuda or wgpu; by default the best that works")
    parser.add_argument("--quant", choices=SCHEMES, help="quantize the weights as they load")
    parser.add_argument("--cache-quant", choices=SCHEMES, help="quantize the keys and values")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="of activations")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="score a text instead")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        run(args)
    except KeyError as error:
        sys.exit(f"error: {args.model} lacks {error}")
    except (ModelError, json.JSONDecodeError) as error:
        sys.exit(f"error: {args.model}: {error}")
    except (ext.ExtError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
