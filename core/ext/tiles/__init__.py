"""Operands let any kernel read packed or paged data like a tensor. Tiles spread work over threads."""

from ext.tiles.levels import groups, loop, subgroups, threads
from ext.tiles.mapping import map
from ext.tiles.operand import Operand
from ext.tiles.reading import vectors
from ext.tiles.region import Region
from ext.tiles.space import Partitioning, Space, static
from ext.tiles.tile import Tile

__all__ = [
    "Operand",
    "Partitioning",
    "Region",
    "Space",
    "Tile",
    "groups",
    "loop",
    "map",
    "static",
    "subgroups",
    "threads",
    "vectors",
]
