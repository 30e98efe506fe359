"""Trains a small GPT to predict the next character of a text file, and prints a sample of what it writes.

python examples/train_gpt.py book.txt                  on the best device that works
python examples/train_gpt.py book.txt --device cuda --dtype bfloat16 --width 384 --layers 6 --heads 6 --context 256

The file is UTF-8 text. Its last tenth is held out.
"""

from __future__ import annotations

import argparse
import io
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import gpt
import numpy as np
from numpy.typing import NDArray

import ext

Tokens = NDArray[np.int32]

REPORTS = 20  # lines of progress
TEMPERATURE = 0.8


class TrainingError(Exception):
    """The text or the options cannot be used."""


class Text(NamedTuple):
    """A token is a character's place in the alphabet."""

    alphabet: str
    tokens: Tokens
    held: Tokens


def load(path: Path, context: int) -> Text:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise TrainingError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TrainingError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    if not text:
        raise TrainingError(f"{path} is empty")
    if len(text) < 2 * (context + 1):  # a window to train on and one to hold out
        raise TrainingError(
            f"{path} is too short: it has {len(text)} characters, and --context {context} needs {2 * (context + 1)}"
        )
    places = {character: place for place, character in enumerate(sorted(set(text)))}
    tokens = np.fromiter(map(places.__getitem__, text), np.int32, len(text))
    held = max(len(text) // 10, context + 1)
    return Text("".join(places), tokens[:-held], tokens[-held:])


def windows(tokens: Tokens, batch: int, context: int, rng: np.random.Generator) -> Tokens:
    """Random runs of `context` tokens and one more, as [batch, context + 1]."""
    starts = rng.integers(len(tokens) - context, size=(batch, 1))
    return np.asarray(tokens[starts + np.arange(context + 1)], np.int32)


def schedule(step: int, steps: int) -> float:
    """The share of the peak rate for a step from 1 to `steps`: a linear warm-up, and a cosine decay to a tenth."""
    return min(20 * step / steps, 0.55 + 0.45 * math.cos(math.pi * (step - 1) / steps))


def train(
    text: Text, config: gpt.Config, device: ext.Device, steps: int, batch: int, rate: float, rng: np.random.Generator
) -> gpt.Weights:
    trainer, evaluate = gpt.Trainer(gpt.initial_weights(config, rng, device), config), ext.jit(gpt.loss)
    print(
        f"{sum(weight.size for weight in trainer.weights.values()):,} weights; the first step compiles kernels",
        flush=True,
    )
    held = [ext.asarray(windows(text.held, batch, config.context, rng), device=device) for _ in range(4)]
    start = time.perf_counter()
    for step in range(1, steps + 1):
        chosen = ext.asarray(windows(text.tokens, batch, config.context, rng), device=device)
        value = trainer.step(chosen, ext.asarray(rate * schedule(step, steps), device=device))
        if step in (1, steps) or step % max(steps // REPORTS, 1) == 0:
            held_loss = sum(float(evaluate(trainer.weights, each, config)) for each in held) / len(held)
            elapsed = time.perf_counter() - start
            print(f"step {step:5}  loss {float(value):.4f}  held out {held_loss:.4f}  {elapsed:6.1f} s", flush=True)
            if not math.isfinite(held_loss):
                raise TrainingError("the loss is no longer finite; try a lower --rate")
    return trainer.weights


def sample(weights: gpt.Weights, config: gpt.Config, prompt: Tokens, count: int, rng: np.random.Generator) -> list[int]:
    """The `count` tokens after a prompt that fills the context. Every call has one shape, and so one trace."""

    @ext.jit
    def next_scores(window: ext.DispatchTensor) -> ext.DispatchTensor:
        return gpt.logits(weights, window, config)[0, -1] / TEMPERATURE

    tokens = prompt.tolist()
    for _ in range(count):
        scores = next_scores(ext.asarray([tokens[-config.context :]], dtype=ext.int32, device=weights["norm"].device))
        tokens.append(int(np.argmax(scores.numpy() + rng.gumbel(size=config.vocabulary))))  # a draw from the softmax
    return list(tokens[len(prompt) :])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, metavar="FILE")
    parser.add_argument("--device", help="such as cpu or cuda:0; see `ext devices`")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="of matmuls and attention")
    counts = {
        "steps": (1000, "of the optimiser"),
        "batch": (16, "sequences in a step"),
        "context": (64, "characters in a sequence"),
        "width": (128, "of the embeddings"),
        "layers": (2, "of attention and an MLP"),
        "heads": (4, "of attention, which must divide the width"),
        "sample": (400, "characters to write at the end"),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (%(default)s)")
    parser.add_argument("--rate", type=float, default=3e-3, help="the peak learning rate (%(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in (*counts, "rate"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be positive, not {getattr(options, name)}")
    if options.seed < 0:
        parser.error(f"--seed must not be negative, and is {options.seed}")
    if options.width % options.heads:
        parser.error(f"--heads {options.heads} must divide --width {options.width}")
    return options


def main() -> int:
    options = parse()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack some of the text's characters
    try:
        text, device = load(options.text, options.context), ext.device(options.device)
        sizes = options.context, options.width, options.layers, options.heads
        config = gpt.Config(len(text.alphabet), *sizes, getattr(ext, options.dtype))
        print(
            f"{len(text.tokens):,} characters to train on and {len(text.held):,} held out, "
            f"{config.vocabulary} distinct, on {device} ({device.description})"
        )
        rng = np.random.default_rng(options.seed)
        weights = train(text, config, device, options.steps, options.batch, options.rate, rng)
        written = sample(weights, config, text.held[: config.context], options.sample, rng)
    except (TrainingError, ext.ExtError) as error:
        print(f"train_gpt.py: {error}", file=sys.stderr)
        return 1
    print("sample:\n" + "".join(text.alphabet[token] for token in written))
    return 0


if __name__ == "__main__":
    sys.exit(main())
