"""Tokenizers and chat templates, as the example builds them from a GGUF file or a folder."""

import random
from itertools import pairwise
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import transformers
import vocabulary
from conversion import add_vocabulary
from llama_config import ModelError

import ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["It's 2048  o'clock.\r\n\n\tÜber 東京 🦙 ", "x =  [1,22]<|im_end|>\n   y"]


def test_byte_level_bpe_and_its_template_are_those_of_transformers(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    add_vocabulary(writer, Path(huggingface_hub.snapshot_download(MODEL, allow_patterns="*.json")), "smollm")
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.close):
        step()
    metadata, peer = ext.quant.load(tmp_path).metadata, transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    words = vocabulary.of_gguf(metadata)
    for text in TEXTS:
        turn = peer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        assert words.encode(text, chat=True) == turn["input_ids"]
        assert words.tokenizer.decode(words.encode(text), skip_special_tokens=False) == text
    assert peer.eos_token_id in words.ends
    with pytest.raises(ModelError, match="pre-tokenizer is 'falcon'"):
        vocabulary.of_gguf(metadata | {"tokenizer.ggml.pre": "falcon"})


def sentence_piece(pieces, **more):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    settings = {"model": "llama", "tokens": tokens, "scores": [0.0] * 259 + list(pieces.values())}
    settings["token_type"] = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    return tokens, vocabulary.of_gguf({f"tokenizer.ggml.{key}": value for key, value in settings.items()} | more)


def test_sentence_piece_joins_the_best_neighbours_first_and_falls_back_to_bytes():
    rng = random.Random(0)
    drawn = ["▁", "a", "b", "\udcff", *("".join(rng.choices("▁ab", k=rng.randint(2, 4))) for _ in range(40))]
    pieces = {piece: -rng.random() for piece in drawn}
    tokens, words = sentence_piece(pieces)
    for text in ("".join(rng.choices(" abé", [3, 3, 3, 1], k=20)) for _ in range(50)):
        parts = list("▁" + text.replace(" ", "▁"))
        while pairs := [(pieces[a + b], -at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in pieces]:
            at = -max(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        expected = [each for part in parts for each in ([part] if part in pieces else ["<0xC3>", "<0xA9>"])]
        assert [tokens[n] for n in words.encode(text)] == ["<s>", *expected]
        assert words.tokenizer.decode(words.encode(text)) == text


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_starts_with_one_start_token(start):
    template = start + "{% for m in messages %}{{ m.content }}{{ eos_token }}{% break %}{% endfor %}"
    tokens, words = sentence_piece({"▁": 0, "a": 0}, **{"tokenizer.chat_template": template})
    assert [tokens[n] for n in words.encode("a", chat=True)] == ["<s>", "▁", "a", "</s>"]
    with pytest.raises(ModelError, match="no system turn; --raw"):
        words._replace(template="{{ raise_exception('no system turn') }}").encode("a", chat=True)
