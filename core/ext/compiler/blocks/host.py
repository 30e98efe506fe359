"""The scalars that the host can compute before a launch, and the guards that compiled code has on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ext.compiler import opcodes
from ext.compiler.evaluate import evaluate
from ext.compiler.ir import Node

T = TypeVar("T")


class Host:
    """Evaluates scalars that follow from a launch's integer parameters alone."""

    def __init__(self, parameters: Mapping[Node, int]) -> None:
        self._parameters = parameters
        self._known: dict[Node, Any] = {}
        #: The parameters that it has read.
        self.used: set[Node] = set()

    def __call__(self, node: Node) -> Any:
        """A node's value, or None if only the device knows it."""
        if node.op == "const":
            return node.attr
        if node in self._parameters:
            self.used.add(node)
            return self._parameters[node]
        if node not in self._known:
            self._known[node] = self._computed(node) if node.op in opcodes.LANEWISE else None
        return self._known[node]

    def given(self, parameter: Node, value: int) -> Host:
        """A copy with another value for one parameter."""
        return Host({**self._parameters, parameter: value})

    def _computed(self, node: Node) -> Any:
        given = [self(arg) for arg in node.args]
        if None in given:
            return None
        with np.errstate(all="ignore"):
            return evaluate(node, [np.asarray(value, arg.dtype.dtype) for value, arg in zip(given, node.args)]).item()


class Facts:
    """Guards: the questions that a compilation asked about its launch.

    Its code serves any launch that answers alike.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self._asked: list[tuple[Callable[..., Any], tuple[Node, ...], Any]] = []

    def ask(self, question: Callable[..., T], *nodes: Node) -> T | None:
        """A function of some scalars; None if only the device knows one of them."""
        given = [self.host(node) for node in nodes]
        if None in given:
            return None
        self._asked.append((question, nodes, answer := question(*given)))
        return answer

    def same(self, a: Node, b: Node) -> bool:
        """Whether two scalars are known to be equal."""
        return a is b or bool(self.ask(operator.eq, a, b))

    def hold(self, host: Host) -> bool:
        """Whether another launch gives the same answers."""
        return all(question(*map(host, nodes)) == answer for question, nodes, answer in self._asked)
