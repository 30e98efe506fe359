"""Runs a language model with a paged KV cache, on any device, with plain or quantized weights.

python examples/generate.py "Why is the sky blue?"
python examples/generate.py "Why is the sky blue?" --device cuda --quant nvfp4
python examples/generate.py "Name a fish." "Name a bird." --model FILE.gguf --temperature 0.8 --top-p 0.9
python examples/generate.py --model FOLDER --quant int4 --perplexity book.txt
python examples/generate.py --model FILE.gguf --device cpu --activations int8 --benchmark

It needs tokenizers and jinja2, safetensors or gguf, and for a model by its hub name huggingface_hub.
"""

from __future__ import annotations

import argparse
import math
import secrets
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from llama import Cache, Llama
from llama_config import Architecture, ModelError
from llama_files import open_model
from sampling import Sampling, sample
from tokenizers import decoders
from vocabulary import Vocabulary

import ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES: tuple[str, ...] = ("int8", "int4", "int2", "fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4", "nf4")
SCHEMES += ("uint8", "uint4", "uint2", "Q8_0", "Q4_0", "Q4_1", "IQ4_NL")
CHUNK = {"cpu": 512, "gpu": 2048}  # tokens of a prompt that go through the model at once
WARM_UP = 3  # tokens; the first steps compile kernels, unless the disk cache has them, and trace the decoder
GREEDY = Sampling()


def prefill(model: Llama, prompt: Sequence[int], cache: Cache) -> ext.DispatchTensor:
    """Fills one sequence's pages, and gives the scores of its next token."""
    chunk = CHUNK[model.device.properties.kind]
    for start in range(0, len(prompt), chunk):
        logits = model.logits(prompt[start : start + chunk], start, cache, last=1)
    return logits


def decode(
    model: Llama, prompts: Sequence[Sequence[int]], count: int, how: Sampling = GREEDY, cache_scheme: str | None = None
) -> Iterator[list[int]]:
    """The next token of every prompt, `count` times over. Each step is one batch over one pool of pages."""
    cache = model.new_cache([len(prompt) + count for prompt in prompts], cache_scheme)
    key = ext.random.key(how.seed, device=model.device)

    @ext.jit
    def step(tokens: ext.DispatchTensor, positions: ext.DispatchTensor) -> ext.DispatchTensor:
        logits = model.head(model.hidden(tokens, positions, cache))
        positions += 1
        return sample(logits, how, key)

    first = [prefill(model, prompt, cache.of_sequence(row)) for row, prompt in enumerate(prompts)]
    tokens = sample(ext.concat(first), how, key)
    positions = ext.asarray([[len(prompt)] for prompt in prompts], dtype=ext.int32, device=model.device)
    for remaining in reversed(range(count)):
        yield tokens.numpy().tolist()
        if remaining:
            tokens = step(tokens, positions)


def greedy(model: Llama, prompt: Sequence[int], count: int, cache_scheme: str | None = None) -> Iterator[int]:
    """The most likely next token, `count` times over."""
    return (token for (token,) in decode(model, [prompt], count, GREEDY, cache_scheme))


def perplexity(model: Llama, tokens: Sequence[int], context: int, cache_scheme: str | None = None) -> float:
    """Over windows of `context` tokens that do not overlap."""
    cache, total, chunk = model.new_cache(context, cache_scheme), 0.0, 256  # these logits are large
    for first in range(0, len(tokens) - 1, context):
        window = tokens[first : first + context + 1]
        for start in range(0, len(window) - 1, chunk):
            piece = window[start : start + chunk + 1]
            logits = ext.astype(model.logits(piece[:-1], start, cache), ext.float32, copy=False)
            labels = ext.asarray(np.array(piece[1:], np.int32), device=model.device)
            total += float(ext.nn.cross_entropy(logits, labels, reduction="sum"))
    return math.exp(total / (len(tokens) - 1))


def benchmark(model: Llama, how: Sampling, cache_scheme: str | None) -> None:
    """A prompt of 512 random tokens, the median of three runs; then 128 more tokens, each read by the host."""
    prompt = np.random.default_rng(0).integers(model.embedding.shape[0], size=512).tolist()
    times = [time.perf_counter() for _ in decode(model, [prompt], WARM_UP + 128, how, cache_scheme)]
    cache, seconds = model.new_cache(len(prompt), cache_scheme), []
    for _ in range(3):
        start = time.perf_counter()
        prefill(model, prompt, cache)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    print(
        f"prompt {512 / statistics.median(seconds):.1f} tok/s, generation {128 / (times[-1] - times[-129]):.1f} tok/s"
    )


def answer(model: Llama, words: Vocabulary, prompts: list[list[int]], how: Sampling, args: argparse.Namespace) -> None:
    """The first answer is printed as it comes, and the others after it."""
    streams = {row: decoders.DecodeStream(skip_special_tokens=True) for row in range(len(prompts))}
    texts, times, counts = [""] * len(prompts), [time.perf_counter()], []
    if len(prompts) > 1:
        print(f"> {args.prompt[0]}")
    for tokens in decode(model, prompts, args.tokens, how, args.cache_quant):
        times.append(time.perf_counter())
        counts.append(len(streams))
        streams = {row: stream for row, stream in streams.items() if tokens[row] not in words.ends}
        if not streams:
            break
        for row, stream in streams.items():
            texts[row] += stream.step(words.tokenizer, tokens[row]) or ""
        print(texts[0], end="", flush=True)
        texts[0] = ""
    print(*(f"\n\n> {prompt}\n{text}" for prompt, text in zip(args.prompt[1:], texts[1:])), sep="", flush=True)
    report = f"{model.device}: {sum(map(len, prompts))} tokens of prompt in {times[1] - times[0]:.2f} s"
    if counts[WARM_UP:]:
        report += f", then {sum(counts[WARM_UP:]) / (times[-1] - times[WARM_UP]):.1f} tokens a second"
    print(report + f", with --seed {how.seed}" * bool(how.temperature), file=sys.stderr)


def run(args: argparse.Namespace, how: Sampling) -> None:
    config, weights, load_vocabulary = open_model(args.model, args.device)
    limit = Architecture(config).context

    def load() -> Llama:
        return Llama(config, weights, args.quant, getattr(ext, args.dtype), args.search, args.activations)

    if args.benchmark:
        benchmark(load(), how, args.cache_quant)
        return
    words = load_vocabulary()
    if args.perplexity:
        try:
            tokens = words.encode(args.perplexity.read_text("utf-8-sig"))
        except UnicodeDecodeError as error:
            sys.exit(f"error: {args.perplexity} is not UTF-8 text: {error}")
        if len(tokens) < 2:
            raise ModelError(f"{args.perplexity} holds too little text to predict")
        found = perplexity(load(), tokens, min(1024, limit), args.cache_quant)
        print(f"perplexity: {found:.3f} on {len(tokens)} tokens")
        return
    prompts = [words.encode(each, chat=not args.raw) for each in args.prompt]
    for prompt in prompts:
        if not 0 < len(prompt) <= limit - args.tokens:
            raise ModelError(f"it takes 1 to {limit} tokens in all, not {len(prompt)} and {args.tokens} more")
    answer(load(), words, prompts, how, args)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="*", default=["Why is the sky blue?"], help="several run as one batch")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, a folder, or a GGUF file")
    parser.add_argument("--device", help="such as cpu, cuda or wgpu; by default the best that works")
    parser.add_argument("--quant", choices=SCHEMES, help="quantize the dense weights as they load")
    parser.add_argument("--search", action="store_true", help="with --quant, search for each block's best scale")
    parser.add_argument("--activations", choices=("int8",), help="quantize them on the fly, which is faster on cpu")
    parser.add_argument("--cache-quant", choices=SCHEMES, help="quantize the keys and values")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="of activations")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    parser.add_argument("--temperature", type=float, help="0, which is greedy, or 1 with --top-k or --top-p")
    parser.add_argument("--top-k", type=int, default=0, help="draw from only so many of the most likely tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="draw from the fewest whose probability reaches this")
    parser.add_argument("--seed", type=int, default=secrets.randbits(31), help="repeats a draw; by default a new one")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--perplexity", type=Path, metavar="FILE", help="score a text instead")
    instead.add_argument("--benchmark", action="store_true", help="time a prompt of 512 tokens, and 128 more")
    args = parser.parse_intermixed_args(argv)
    temperature = float(args.top_k > 0 or args.top_p < 1) if args.temperature is None else args.temperature
    for valid, rule in (
        (args.tokens >= 1, "--tokens must be at least 1"),
        (0 <= temperature < 1e30, "--temperature must be 0, or a finite number above it"),
        (args.quant or not args.search, "--search needs --quant"),
        (args.top_k >= 0, "--top-k must be at least 1, or 0 for all tokens"),
        (0 < args.top_p <= 1, "--top-p must be above 0, and at most 1"),
    ):
        if not valid:
            parser.error(rule)
    try:
        run(args, Sampling(temperature, args.top_k, args.top_p, args.seed))
    except KeyError as error:
        sys.exit(f"error: {args.model} lacks {error}")
    except ModelError as error:
        sys.exit(f"error: {args.model}: {error}")
    except (ext.ExtError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
