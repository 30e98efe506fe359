"""An op's spec: its signature, and everything that has been registered for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ext.dispatch import hints
from ext.dispatch.placeholders import is_placeholder
from ext.dispatch.schema import Schema, Visitor
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.trees import Path
from ext.errors import SpecError, Unsupported

if TYPE_CHECKING:
    from ext.lang.elementwise_ops import Elementwise

Parameter = inspect.Parameter

# Takes the device, then one value for each of the op's parameters.
Entry: TypeAlias = Callable[..., Any]


class Options(NamedTuple):
    """What an extension says about each of its ops. `backends` is empty for all."""

    backends: tuple[str, ...] = ()
    autodiff: bool = False
    strict_tracking: bool = False
    cheap: bool = False
    views: bool = False


#: The parameters that some built-in ops had in a release. A plugin's functions may still take those.
_RELEASED = {
    "ext.diff": ("x", "axis", "n", "prepend", "append"),
    "ext.nn.cross_entropy": ("logits", "labels", "reduction"),
    "ext.quant.quantize": ("w", "scheme", "block", "codebook"),
}


class Implementation(NamedTuple):
    """A registered function. `call` takes one value for each of the op's parameters, then the engine if it wants it."""

    function: Callable[..., Any]
    call: Callable[..., Any]
    wants_engine: bool = False
    contiguous: bool = False
    native: bool = True
    #: Whether `kl.elementwise` made it, so that any registration takes its place.
    derived: bool = False


class Op:
    """One declared op. `plain` and `tracked` are its rows of the table, by backend."""

    #: The sum of every op's `revision`.
    revisions = 0

    def __init__(
        self, id: str, name: str, function: Callable[..., Any], options: Options, scope: Mapping[str, Any]
    ) -> None:
        self.id = id
        self.name = name
        self.function = function
        self.options = options
        self.signature = inspect.signature(function)
        self.parameters = tuple(self.signature.parameters)
        self.is_async = inspect.iscoroutinefunction(function)
        self.implementations: dict[tuple[str, bool], Implementation] = {}
        self.rules: dict[str, Any] = {}
        #: The function of scalars behind a `kl.elementwise` op.
        self.elementwise: Elementwise | None = None
        self.plain: dict[str, Entry] = {}
        self.tracked: dict[str, Entry] = {}
        self.revision = 0
        self._scope = scope
        if self.signature.return_annotation is inspect.Signature.empty:
            raise SpecError(f"{name}: the return type is missing; annotate it, as in `-> ext.FloatTensor`")
        if "engine" in self.parameters:
            raise SpecError(f"{name}: the parameter name 'engine' is reserved for implementations; rename it")

    def check(self) -> None:
        """Refuse a signature that cannot be routed. A name that is not defined yet puts this off to the first call."""
        try:
            self.schemas  # noqa: B018
        except SpecError as error:
            if not isinstance(error.__cause__, NameError):
                raise

    @cached_property
    def schemas(self) -> tuple[Schema, ...]:
        """One schema for each parameter."""
        schemas = []
        for parameter in self.signature.parameters.values():
            hint = self._evaluate(parameter.annotation, repr(parameter.name))
            if parameter.kind is Parameter.VAR_POSITIONAL:
                hint = tuple[hint, ...]  # type: ignore[valid-type]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                hint = dict[str, hint]  # type: ignore[valid-type]
            schemas.append(Schema.of(hint, self._scope))
            if parameter.default is None:
                schemas[-1].plain += (type(None),)
        if not any(schema.all_kinds() for schema in schemas):
            if self.options.autodiff:
                raise SpecError(f"{self.name}: an op with no tensor parameter cannot be autodiff")
            if len(self.options.backends) != 1 and "device" not in self.parameters:
                raise SpecError(
                    f"{self.name}: no tensor parameter says where it runs; "
                    "list exactly one backend in ext.extension(...), or add a `device` parameter"
                )
        if self.result.plain == (type(None),) and not self.result.all_kinds() and not _any_written(schemas):
            raise SpecError(f"{self.name}: it returns None and writes nothing; mark a parameter with ext.Mut[...]")
        return tuple(schemas)

    @cached_property
    def result(self) -> Schema:
        """The schema of what the op returns."""
        return Schema.of(self._evaluate(self.signature.return_annotation, "the result"), self._scope)

    @cached_property
    def writes(self) -> bool:
        """Whether some parameter is marked `Mut`."""
        return _any_written(self.schemas)

    @cached_property
    def flat(self) -> bool:
        """Whether no tensor argument is nested or written."""
        return not self.writes and all(schema.direct for schema in self.schemas)

    @cached_property
    def default(self) -> Implementation | None:
        """The declared body, unless it is empty or only raises `NotImplementedError`."""
        if is_placeholder(self.function):
            return None
        return Implementation(self.function, positional(self.function, self.signature))

    def visit(self, args: Sequence[Any], visitor: Visitor) -> list[Any]:
        """Check the arguments, and return them with each tensor replaced by what `visitor` makes of it."""
        return [
            schema.visit(arg, visitor, (name,), self.name)
            for name, schema, arg in zip(self.parameters, self.schemas, args)
        ]

    def tensors(self, args: Sequence[Any]) -> list[tuple[Path, DispatchTensor, Schema]]:
        """Check the arguments, and list the tensors in them."""
        found = []

        def collect(tensor: DispatchTensor, schema: Schema, path: Path) -> DispatchTensor:
            found.append((path, tensor, schema))
            return tensor

        self.visit(args, collect)
        return found

    def adopt(self, function: Callable[..., Any], role: str, contiguous: bool = False) -> Implementation:
        """Check that `function` takes this op's parameters, and perhaps `engine`."""
        if not callable(function):
            raise SpecError(f"{self.name}: its {role} must be a function, not {function!r}")
        try:
            signature = inspect.signature(function)
        except ValueError:
            signature = None
        if signature is None or isinstance(function, np.ufunc):  # built in C: the names say nothing
            return Implementation(function, function, False, contiguous)
        theirs = [p for p in signature.parameters.values() if p.name != "engine"]
        ours = self.signature.parameters.values()
        if (names := tuple(map(_spelled, theirs))) == _RELEASED.get(self.id):
            call = self._as_released(positional(function, signature), names, role)
            return Implementation(function, call, len(theirs) < len(signature.parameters), contiguous)
        if list(names) != list(map(_spelled, ours)):
            raise SpecError(
                f"{self.name}: its {role} takes ({', '.join(map(_spelled, theirs))}), "
                f"and must take ({', '.join(map(_spelled, ours))})"
            )
        if inspect.iscoroutinefunction(function) and not self.is_async:
            raise SpecError(f"{self.name}: its {role} is async, and the op is not")
        return Implementation(
            function, positional(function, signature), len(theirs) < len(signature.parameters), contiguous
        )

    def _as_released(self, call: Callable[..., Any], names: Sequence[str], role: str) -> Callable[..., Any]:
        """Adapt a function written for a released signature. It declines a call that uses a newer parameter."""
        newer = [(k, p) for k, p in enumerate(self.signature.parameters.values()) if p.name not in names]
        order = [self.parameters.index(name) for name in names]

        def adapter(*args: Any) -> Any:
            used = [p.name for k, p in newer if args[k] != p.default]
            if used and role == "forward rule":
                raise Unsupported(f"{self.name}: its forward rule does not take {used[0]}")
            if used and role != "shape rule":
                return NotImplemented
            return call(*(args[k] for k in order), *args[len(self.parameters) :])

        return adapter

    @property
    def has_written_backward(self) -> bool:
        """Whether somebody has registered a backward rule, whose derivative may differ from the code's."""
        return "backward" in self.rules and not self.rules["backward"].derived

    def refresh(self) -> None:
        """Drop the op's table entries, so that its next calls see what has been registered since."""
        self.revision += 1
        Op.revisions += 1
        self.plain.clear()
        self.tracked.clear()

    def _evaluate(self, annotation: Any, what: str) -> Any:
        try:
            return hints.evaluate(annotation, getattr(inspect.unwrap(self.function), "__globals__", {}), self._scope)
        except Exception as error:
            raise SpecError(f"{self.name}: the annotation of {what} cannot be evaluated: {error}") from error


def _any_written(schemas: Sequence[Schema]) -> bool:
    return any(inner.written for schema in schemas for inner in schema.reachable())


def _spelled(parameter: Parameter) -> str:
    stars = "*" if parameter.kind is Parameter.VAR_POSITIONAL else "**" * (parameter.kind is Parameter.VAR_KEYWORD)
    return stars + parameter.name


def positional(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    """`function`, taking one positional value for each parameter, with `engine` last."""
    parameters = list(signature.parameters.values())
    order = sorted(signature.parameters, key=lambda name: name == "engine")
    if order == list(signature.parameters) and all(p.kind <= Parameter.POSITIONAL_OR_KEYWORD for p in parameters):
        return function
    passed = (f"{p.name}={p.name}" if p.kind is Parameter.KEYWORD_ONLY else _spelled(p) for p in parameters)
    adapter: Callable[..., Any] = eval(
        f"lambda {', '.join(order)}: _ext_function({', '.join(passed)})", {"_ext_function": function}
    )
    return adapter
