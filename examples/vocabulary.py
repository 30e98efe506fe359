"""A model's tokenizer and chat template, from a folder or from the metadata of a GGUF file."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2.sandbox
import numpy as np
from llama_config import ModelError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

# Byte-level BPE first cuts the text into words. A GGUF file only names the patterns that do so.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
PATTERNS = {
    "gpt-2": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "tekken": [TEKKEN],
    **{name: [QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")] for name in LLAMA3_NAMES},
}
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # GGUF's types of token
ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    template: str | None
    #: The template's variables, such as bos_token.
    variables: dict[str, Any]
    #: The tokens that end an answer.
    ends: set[int]
    #: What every text starts with, if the tokenizer does not add it itself.
    start: int | None = None

    def encode(self, text: str, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's turn in the chat template, if there is one."""
        if chat := chat and self.template is not None:
            text = self.as_turn(text)
        ids = list(self.tokenizer.encode(text, add_special_tokens=not chat).ids)
        return ids if self.start is None or ids[:1] == [self.start] else [self.start, *ids]

    def as_turn(self, text: str) -> str:
        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=raise_exception, strftime_now=time.strftime)
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        turn = {"messages": [{"role": "user", "content": text}], "add_generation_prompt": True, "tools": None}
        try:
            return str(environment.from_string(str(self.template)).render(self.variables | turn))
        except jinja2.TemplateError as error:
            raise ModelError(f"its chat template fails: {error}; --raw does without it") from error


def of_folder(folder: Path, settings: Mapping[str, Any], generation: Mapping[str, Any]) -> Vocabulary:
    try:
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    except Exception as error:  # the package raises nothing narrower
        raise ModelError(f"cannot read its tokenizer.json: {error}") from error
    tokenizer.no_truncation()  # calibration often leaves these switched on
    tokenizer.no_padding()
    template, file = settings.get("chat_template"), folder / "chat_template.jinja"
    try:
        template = file.read_text("utf-8-sig") if file.exists() else template
    except UnicodeDecodeError as error:
        raise ModelError(f"its {file.name} is not UTF-8 text: {error}") from error
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    variables = {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}
    return Vocabulary(tokenizer, template, variables, set(np.ravel(generation.get("eos_token_id", [])).tolist()))


def byte_level(ids: dict[str, int], merges: list[str], pre: str) -> Tokenizer:
    if pre not in PATTERNS:
        raise ModelError(f"its pre-tokenizer is {pre!r}; this example knows {', '.join(PATTERNS)}")
    pairs = [(a, b) for a, _, b in (each.partition(" ") for each in merges) if {a, b, a + b} <= ids.keys()]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre in (*LLAMA3_NAMES, "tekken")))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in PATTERNS[pre]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return tokenizer


def sentence_piece(ids: dict[str, int], scores: list[float], prefix: bool) -> Tokenizer:
    """It joins whichever neighbours make the token with the best score. As merges, that is each split of each token."""
    best_first = sorted(ids, key=lambda token: -scores[ids[token]])
    splits = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    tokenizer = Tokenizer(models.BPE(ids, [(a, b) for a, b in splits if a in ids and b in ids], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefix), 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def of_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    def setting(key: str, *default: Any) -> Any:
        key = f"tokenizer.ggml.{key}"
        return metadata.get(key, *default) if default else metadata[key]

    tokens = [each.encode("utf-8", "backslashreplace").decode() for each in setting("tokens")]
    ids, model, pre = {token: n for n, token in enumerate(tokens)}, setting("model"), setting("pre", "default")
    if model == "gpt2":
        tokenizer = byte_level(ids, setting("merges"), pre)
    elif model == "llama":
        tokenizer = sentence_piece(ids, setting("scores"), setting("add_space_prefix", True))
    else:
        raise ModelError(f"its tokenizer is {model!r}; this example knows gpt2 and llama")
    types = dict(zip(tokens, setting("token_type", [])))
    whole = [token for token, kind in types.items() if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(each, special=types[each] != USER_DEFINED, normalized=False) for each in whole])
    usual = {"bos": 1, "eos": 2} if model == "llama" else {}
    special = {role: setting(f"{role}_token_id", usual.get(role)) for role in ("bos", "eos", "eot", "eom")}
    special = {role: n for role, n in special.items() if n in range(len(tokens))}
    ends = {n for role, n in special.items() if role != "bos"} | {ids[each] for each in ENDINGS if each in whole}
    starts = setting("add_bos_token", model == "llama" or pre in (*LLAMA3_NAMES, "tekken"))
    variables = {f"{role}_token": tokens[n] for role, n in special.items()}
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(tokenizer, template, variables, ends, special.get("bos") if starts else None)
