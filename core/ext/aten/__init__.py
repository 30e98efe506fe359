"""The `torch.compile` backend: PyTorch's ATen graphs as jitted functions of `ext` ops.

`backend` gets graphs from AOTAutograd, and `rewrites` finds our layers in them. `program` cuts a graph into stages
around the ops that stay in PyTorch. For each set of sizes, `recording` decomposes a stage's ops until all have
`lowerings`, and `stages` runs those under `ext.jit`, on tensors that `memory` shares or copies.
"""
