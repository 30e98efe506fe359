"""Swaps one layer of a PyTorch model for an `ext` op, and trains the model on scikit-learn's digits.

python examples/torch_layer.py [--device cuda] [--compile]
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from train import Fused
from training_data import load

import ext

matmul_add_relu = ext.interop.to_torch(Fused.matmul_add_relu)


class DenseReLU(torch.nn.Linear):  # type: ignore[misc]
    """Takes the place of `Linear` and `ReLU`, with the same parameters."""

    def forward(self, x: Any) -> Any:
        return matmul_add_relu(x, self.weight.T, self.bias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="PyTorch's name for it")
    parser.add_argument("--compile", action="store_true", help="run the model under torch.compile")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)
    data = load(None, seed=0)
    x, labels, held_x, held_labels = (torch.tensor(array, device=options.device) for array in data[:4])
    model = torch.nn.Sequential(DenseReLU(x.shape[1], 256), torch.nn.Linear(256, data.classes)).to(options.device)
    forward = torch.compile(model, fullgraph=True) if options.compile else model
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(options.epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(forward(x[batch]), labels[batch].long()).backward()
            optimiser.step()
    print(f"held-out accuracy: {(model(held_x).argmax(1) == held_labels).float().mean():.2%}")


if __name__ == "__main__":
    main()
