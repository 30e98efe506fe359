"""Embeds sentences with all-MiniLM-L6-v2 from `transformers` on any device, and ranks them by likeness to the first.

python examples/embed_sentences.py [--device vulkan] ["A question" "A sentence" ...]
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers

SENTENCES = [
    "How do I bake bread?",
    "The train to Lyon leaves at nine.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Her laptop has a fast graphics card.",
]


def embed(model: Any, tokens: dict[str, Any]) -> Any:
    """The mean of each sentence's token vectors, at unit length."""
    total = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(total, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", default="cpu", help="ext's name for it")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModel.from_pretrained(options.model)
    tokens = dict(tokenizer(options.sentences, padding=True, truncation=True, return_tensors="pt"))
    on_device = torch.compile(embed, backend="ext", options={"device": options.device, "fallback": False})
    with torch.no_grad():
        vectors, expected = on_device(model, tokens), embed(model, tokens)
    for likeness, sentence in sorted(zip((vectors @ vectors[0]).tolist(), options.sentences), reverse=True):
        print(f"{likeness:6.3f}  {sentence}")
    print(f"largest difference from eager PyTorch: {(vectors - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
