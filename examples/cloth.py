"""Finds how to throw a cloth so that it takes a given shape, by gradient descent through its simulation.

python examples/cloth.py
python examples/cloth.py -o cloth.png --device cuda --side 32 --iterations 300

Only the forward kernels are written here. It needs pillow.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import ext
from ext import lang as kl

GRAVITY = (0.0, 0.0, -9.8)
PANEL = 400  # pixels


@ext.struct
class Cloth:
    """Particles of unit mass, joined by damped springs."""

    ends: kl.In  # [springs, 2]
    rest: kl.In  # [springs]
    stiffness: float
    damping: float
    dt: float


@kl.kernel
def pull(cloth: Cloth, x: kl.In, v: kl.In, force: kl.InOut) -> None:
    """Each thread adds one spring's force to its two ends."""
    s = kl.global_id()
    i, j = cloth.ends[s, 0], cloth.ends[s, 1]
    along = x[j, :3] - x[i, :3]
    length = kl.norm(along)
    direction = along / length
    tension = cloth.stiffness * (length - cloth.rest[s]) + cloth.damping * kl.dot(v[j, :3] - v[i, :3], direction)
    kl.atomic_add(force, i, tension * direction)
    kl.atomic_add(force, j, -tension * direction)


@kl.kernel
def move(cloth: Cloth, x: kl.In, v: kl.In, force: kl.In, new_x: kl.Out, new_v: kl.Out) -> None:
    """Each thread moves one particle by a step of semi-implicit Euler. The floor is a stiff spring."""
    i = kl.global_id()
    position, acceleration = x[i, :3], force[i, :3] + GRAVITY
    if position.z < 0:
        acceleration += kl.vec3(0, 0, -cloth.stiffness * position.z)
    velocity = v[i, :3] + cloth.dt * acceleration
    new_x[i], new_v[i] = position + cloth.dt * velocity, velocity


def simulate(cloth: Cloth, x: Any, v: Any, steps: int) -> Any:
    """The positions after some steps."""
    for _ in range(steps):
        force, new_x, new_v = ext.zeros_like(x), ext.empty_like(x), ext.empty_like(x)
        pull.launch(cloth, x, v, force, threads=len(cloth.rest))
        move.launch(cloth, x, v, force, new_x, new_v, threads=len(x))
        x, v = new_x, new_v
    return x


def sheet(side: int, device: Any = None) -> tuple[Cloth, Any]:
    """A flat square of side 1, with springs along its rows, columns and diagonals, and its positions."""
    a, b = np.meshgrid(*[np.linspace(0, 1, side)] * 2, indexing="ij")
    x, n = np.stack([a, b, np.full_like(a, 0.2)], -1).reshape(-1, 3), np.arange(side * side).reshape(side, side)
    pairs = (n[:-1], n[1:]), (n[:, :-1], n[:, 1:]), (n[:-1, :-1], n[1:, 1:]), (n[:-1, 1:], n[1:, :-1])
    ends = np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])
    rest = np.linalg.norm(x[ends[:, 0]] - x[ends[:, 1]], axis=1)
    tensors = [ext.asarray(each, device=device) for each in (ends.astype("i4"), rest.astype("f4"), x.astype("f4"))]
    return Cloth(tensors[0], tensors[1], stiffness=2000.0, damping=2.0, dt=0.005), tensors[2]


def wave(flat: Any) -> Any:
    """The sheet bent into a wave without stretching, further along and higher up."""
    u = np.linspace(0, 1, 256)
    slope = 1.1 * np.cos(3 * np.pi * u)
    x, z = (np.interp(flat[:, 0], u, np.cumsum(turn(slope)) / len(u)) for turn in (np.cos, np.sin))
    return np.stack([x + 0.9, flat[:, 1], z + 0.6], -1).astype(np.float32)


def fit(cloth: Cloth, x: Any, target: Any, steps: int, iterations: int) -> Any:
    """The starting velocities that bring the cloth to the target, by Adam."""

    @ext.jit
    def loss_and_gradient(v: Any) -> Any:
        return ext.value_and_grad(lambda own: ext.mean((simulate(cloth, x, own, steps) - target) ** 2) * 3)(v)

    v = mean = square = ext.zeros_like(x)
    for n in range(1, iterations + 1):
        loss, gradient = loss_and_gradient(v)
        mean, square = 0.8 * mean + 0.2 * gradient, 0.99 * square + 0.01 * gradient * gradient
        rate = 0.3 * (1 - n / (iterations + 1)) * (1 - 0.99**n) ** 0.5 / (1 - 0.8**n)
        v = v - rate * mean / (ext.sqrt(square) + 1e-9)
        if n == 1 or n % 25 == 0 or n == iterations:
            print(f"iteration {n}: the particles are {loss.item() ** 0.5:.4f} from the target")
    return v


def draw(panels: dict[str, list[tuple[Any, str]]], side: int) -> Image.Image:
    """A panel for each title, with each of its meshes in a colour."""
    size = 2 * PANEL
    picture = Image.new("RGB", (size * len(panels), size * 3 // 4), "white")
    pen = ImageDraw.Draw(picture)
    for number, (title, meshes) in enumerate(panels.items()):
        pen.text(((number + 0.5) * size, 20), title, "black", anchor="ma", font_size=30)
        for points, colour in meshes:
            x, y, z = points.reshape(side, side, 3).T
            flat = np.stack([number + 0.06 + 0.42 * x + 0.15 * y, 0.68 - 0.42 * z - 0.2 * y], -1) * size
            for line in (*flat, *flat.transpose(1, 0, 2)):
                pen.line(line.ravel().tolist(), colour, 2)
    return picture.reduce(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", "-o", type=Path, default=Path("cloth.png"))
    parser.add_argument("--device", help="such as cpu, cuda or wgpu; by default the best that works")
    parser.add_argument("--side", type=int, default=20, help="particles along a side")
    parser.add_argument("--steps", type=int, default=60, help="time steps of 5 ms")
    parser.add_argument("--iterations", type=int, default=200, help="steps of gradient descent")
    args = parser.parse_args()
    if args.side < 2 or min(args.steps, args.iterations) < 1:
        parser.error("--side must be at least 2, and --steps and --iterations at least 1")
    try:
        cloth, x = sheet(args.side, args.device)
        target = wave(x.numpy())
        v = fit(cloth, x, ext.asarray(target, device=x.device), args.steps, args.iterations)
        start, aim = (x.numpy(), "#bbbbbb"), (target, "#f0a040")
        dropped, thrown = ((simulate(cloth, x, own, args.steps).numpy(), "#2060c0") for own in (v * 0, v))
        panels = {"dropped: the target is orange": [start, aim, dropped], "thrown as fitted": [start, aim, thrown]}
        draw(panels, args.side).save(args.output, "PNG")
    except (ext.ExtError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{args.output}: computed on {x.device}")


if __name__ == "__main__":
    main()
