"""A kernel's parameters: what each annotation accepts, and how arguments flatten into tokens, storages and numbers."""

from __future__ import annotations

import inspect
import numbers
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np

from ext import dtypes
from ext.backend.device import Device
from ext.dispatch import hints, structs
from ext.dispatch.tensor import WRITTEN, DispatchTensor, Storage
from ext.dtypes import DType
from ext.errors import DeviceMismatch, InvalidArgument, KindMismatch, NoGradient, SpecError
from ext.lang.frontend.functions import Func
from ext.lang.frontend.guards import snapshot
from ext.lang.frontend.records import record_type
from ext.lang.frontend.values import Handle
from ext.lang.frontend.views import Access
from ext.suggestions import not_a_tensor

_T = TypeVar("_T")


class _Mark(NamedTuple):
    name: str


In: TypeAlias = Annotated[Any, _Mark("in")]
Out: TypeAlias = Annotated[Any, _Mark("out")]
InOut: TypeAlias = Annotated[Any, _Mark("inout")]
Const: TypeAlias = Annotated[_T, _Mark("const")]

# The largest size for 32-bit indices. It leaves room for a last, partly idle group or vector.
NARROW_LIMIT = (1 << 31) - (1 << 24)

_NUMBERS = {bool: (bool, np.bool_), int: numbers.Integral, float: numbers.Real, complex: numbers.Complex}


@attrs.define(slots=False)
class Role:
    """What one parameter takes. `numbers` holds Python number types and dtypes, narrowest first."""

    name: str
    access: Access | None = None
    numbers: tuple[type | DType, ...] = ()
    const: tuple[type, ...] = ()
    optional: bool = False
    items: Role | None = None
    structs: tuple[Fields, ...] = ()
    #: Python numbers that become compile-time values, because they give much faster code.
    literals: tuple[float, ...] = ()

    def of_parts(self, group: Group) -> list[Role]:
        """The roles of the tokens that follow a `Group`."""
        if group.key is None:
            return [self.items or self] * group.count
        if isinstance(group.key, Fields):
            return list(group.key.roles)
        first, other = self._parts
        return [first, *[other] * (group.count - 1)][: group.count]

    @cached_property
    def _parts(self) -> tuple[Role, Role]:
        return Role(self.name, self.access), Role(self.name, "in")


@attrs.frozen(eq=False)
class Fields:
    """The key of a struct argument: its class, and the role of each field."""

    struct: Any
    roles: tuple[Role, ...]

    @classmethod
    def of(cls, struct: Any, name: str, outer: tuple[Any, ...]) -> Fields:
        """Fields that hold neither tensors nor numbers are compile-time values. `outer` lists the enclosing structs."""
        if struct in outer:
            raise SpecError(f"struct {struct.__name__} contains itself, so it cannot be a kernel's parameter")
        record_type(struct)
        roles = []
        for field, hint in structs.field_types(struct, {}).items():
            role = Role(f"{name}.{field}")
            roles.append(role if _add(role, hint, (*outer, struct)) else Role(role.name, const=(object,)))
        return cls(struct, tuple(roles))

    def view(self, parts: Sequence[Any], numbers: Sequence[Any]) -> Any:
        """See `compiler.arguments.Key`."""
        return record_type(self.struct)._make(parts)


#: The role of an elementwise function's arguments.
ANY_INPUT = Role("an operand", "in", (bool, int, float, complex, *dtypes.ALL))


def roles_of(function: Func, scope: Mapping[str, Any], default: Role | None = None) -> tuple[Role, ...]:
    """One role for each parameter. If `default` is given, every parameter that is not a `kl.Const` gets it."""
    roles = []
    for name, parameter in function.signature.parameters.items():
        role = Role(name, optional=parameter.default is None)
        where = f"{function.name}: parameter {name!r}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise SpecError(f"{where} cannot be variadic; take a tuple[kl.In, ...]")
        try:
            hint = hints.evaluate(parameter.annotation, function.function.__globals__, scope)
        except TypeError:
            hint = parameter.annotation  # a dtype, which `typing` refuses inside a string
        except Exception as error:
            raise SpecError(f"{where} has an annotation that cannot be evaluated: {error}") from error
        understood = parameter.annotation is not inspect.Parameter.empty and _add(role, hint)
        if default and not role.const:
            role = attrs.evolve(default, name=name)
        elif not understood:
            raise SpecError(
                f"{where} needs one of kl.In, kl.Out, kl.InOut, kl.Const[...], int, float, bool, a dtype or a struct"
            )
        roles.append(role)
    return tuple(roles)


def _add(role: Role, hint: Any, outer: tuple[Any, ...] = ()) -> bool:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return all([_add(role, arg, outer) for arg in args])  # noqa: C419
    if origin is Annotated and isinstance(args[-1], _Mark):
        if args[-1].name != "const":
            role.access = args[-1].name  # type: ignore[assignment]
        else:
            role.const += {bool: (bool,), int: (int,), float: (int, float), str: (str,)}.get(args[0], (object,))
    elif origin is Annotated and args[-1] == WRITTEN and _add(role, args[0], outer):
        role.access = role.access and "inout"
    elif hint is DispatchTensor or (origin is Annotated and args[0] is DispatchTensor):
        role.access = "in"
    elif isinstance(hint, type) and structs.is_struct(hint) and not hasattr(hint, "__kernel_binding__"):
        role.structs += (Fields.of(hint, role.name, outer),)
    elif origin is tuple and len(args) == 2 and args[1] is ...:
        role.items = Role(f"an item of {role.name}")
        return _add(role.items, args[0], outer)
    elif isinstance(hint, type) and issubclass(hint, Handle):
        role.access = "in"
    elif hint is type(None):
        role.optional = True
    elif isinstance(hint, DType) or (isinstance(hint, type) and hint in _NUMBERS):
        role.numbers = tuple(kind for kind in ANY_INPUT.numbers if kind is hint or any(kind is n for n in role.numbers))
    else:
        return False
    return True


class Constant:
    """The token of a compile-time argument."""

    __slots__ = ("value", "_key", "_hash")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = snapshot(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other.__class__ is Constant and other._key == self._key


@attrs.frozen(eq=False)
class Number:
    """A number with an exact dtype, for a parameter that takes any."""

    value: Any
    dtype: DType


class Negative:
    """The token of a negative `int` argument. Only non-negative ones are weakly typed."""


class Group(NamedTuple):
    """The token that precedes the `count` parts of a bound argument. With no `key`, it precedes a tuple's items."""

    key: Any
    count: int  # type: ignore[assignment]
    #: The number of a bound argument's integers, and whether any needs 64-bit indices.
    numbers: int = 0
    wide: bool = False


def with_roles(roles: Sequence[Role], tokens: Sequence[Any]) -> Iterator[tuple[Role, Any]]:
    """Pairs of a role and a token, for each of a launch's tokens."""
    pending = list(reversed(roles))
    for token in tokens:
        role = pending.pop()
        if isinstance(token, Group):
            pending += reversed(role.of_parts(token))
        yield role, token


class Followed(NoGradient):
    """A tensor is tracked, or inside a transform. A launch then goes through `lang.derived`."""


class Arguments:
    """The flattened arguments of one launch.

    `tokens` form the plan's key. Each is a tensor's layout, a number's type, a constant, None or a `Group`. A plain
    int, bool or str constant is the pair (its class, its value), which hashes faster than a `Constant`.
    """

    __slots__ = ("subject", "device", "first", "tokens", "storages", "numbers")

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.device: Device | None = None
        self.first = ""
        self.tokens: list[Any] = []
        self.storages: list[Storage] = []
        self.numbers: list[Any] = []

    def add(self, roles: Sequence[Role], args: Sequence[Any]) -> None:
        """Check and flatten arguments."""
        tokens = self.tokens
        for role, arg in zip(roles, args):
            cls = arg.__class__
            if cls is DispatchTensor and role.access:
                if arg.device is not self.device:
                    self._place(role, arg.device)
                if arg._node is not None:
                    raise Followed(f"{self.subject}: {role.name} is tracked; pass a .detach()ed tensor")
                tokens.append(arg._layout)
                self.storages.append(arg._storage)
            elif role.const:
                if cls in role.const and cls is not float:
                    tokens.append((cls, arg))
                else:
                    tokens.append(self._constant(role, arg))
            elif role.numbers and cls is float and role.numbers[0] is float:
                tokens.append(float)
                self.numbers.append(arg)
            else:
                self._add_other(role, arg)

    def _place(self, role: Role, device: Device) -> None:
        if device.level is not None:
            raise Followed(f"{self.subject}: {role.name} belongs to a call of {device.level.kind}")
        if self.device is not None:
            raise DeviceMismatch(
                f"{self.subject}: {self.first} is on {self.device} and {role.name} is on {device}; "
                "move one with ext.asarray(..., device=)"
            )
        self.device, self.first = device, role.name

    def _constant(self, role: Role, arg: Any) -> Any:
        if role.const != (object,) and isinstance(arg, np.generic):
            arg = arg.item()
        if arg is None and role.optional:
            return None
        if isinstance(arg, DispatchTensor) or not isinstance(arg, role.const):
            wanted = "a compile-time value" if object in role.const else role.const[-1].__name__
            raise KindMismatch(f"{self.subject}: {role.name} must be {wanted}, got {type(arg).__name__}")
        return Constant(float(arg) if role.const == (int, float) and isinstance(arg, int) else arg)

    def _add_other(self, role: Role, arg: Any) -> None:
        if arg is None and role.optional:
            self.tokens.append(None)
        elif role.literals and arg.__class__ in (int, float) and arg in role.literals:
            self.tokens.append(Constant(arg))
        elif role.items and isinstance(arg, tuple | list):
            self.tokens.append(Group(None, len(arg)))
            self.add([role.items] * len(arg), arg)
        elif fields := next((each for each in role.structs if isinstance(arg, each.struct)), None):
            self.tokens.append(Group(fields, len(fields.roles)))
            self.add(fields.roles, [getattr(arg, name) for name in fields.struct.__ext_fields__])
        elif role.access and hasattr(arg, "__kernel_binding__"):
            key, parts, given = arg.__kernel_binding__(role.access != "in")
            group = Group(key, len(parts), len(given), max(given, default=0) > NARROW_LIMIT)
            self.tokens.append(group)
            self.numbers += given
            self.add(role.of_parts(group), parts)
        elif not self._add_number(role, arg):
            wanted = ["a dense tensor" if role.access != "in" else "a tensor"] * bool(role.access)
            wanted += [getattr(kind, "__name__", str(kind)) for kind in role.numbers[:4]] + ["a tuple"] * bool(
                role.items
            )
            wanted += (f"a {each.struct.__name__}" for each in role.structs)
            is_tensor = isinstance(arg, DispatchTensor)
            got = f"a {arg.kind} tensor" if is_tensor else type(arg).__name__
            if role.access and (isinstance(arg, list) or hasattr(arg, "__array__")) and not is_tensor:
                got = not_a_tensor(arg)
            raise KindMismatch(f"{self.subject}: {role.name} must be {' or '.join(wanted)}, got {got}")

    def _add_number(self, role: Role, arg: Any) -> bool:
        kind, arg = (arg.dtype, arg.value) if isinstance(arg, Number) else (_number_kind(role, arg), arg)
        if kind is None:
            return False
        category = kind.category if isinstance(kind, DType) else kind.__name__
        if category in ("int", "uint", "bool"):
            value = int(arg)
            if kind is int and not -(1 << 31) <= value < 1 << 31:
                kind = dtypes.uint64 if value >> 63 > 0 else dtypes.int64
            elif kind is int and value < 0:
                kind = Negative
            if isinstance(kind, DType) and kind.is_integer and not dtypes.fits(value, kind):
                raise InvalidArgument(f"{self.subject}: {role.name} is {value}, which does not fit in {kind}")
            self.numbers.append(value)
        else:
            try:
                self.numbers += (float(arg.real), float(arg.imag)) if category == "complex" else (float(arg),)
            except OverflowError:
                raise InvalidArgument(f"{self.subject}: {role.name} is too large for a float") from None
        self.tokens.append(kind)
        return True


def _number_kind(role: Role, arg: Any) -> type | DType | None:
    cls = arg.__class__
    if len(role.numbers) == len(ANY_INPUT.numbers):
        if cls in _NUMBERS:
            return cls  # type: ignore[no-any-return]
        # NumPy's default scalar types are weakly typed, like Python's. The others keep their dtype.
        if isinstance(arg, np.generic) and arg.dtype.name in dtypes.BY_NAME.keys() - {
            "float64",
            "int64",
            "complex128",
        }:
            return dtypes.BY_NAME[arg.dtype.name]
    for kind in role.numbers:
        python: Any = kind
        if isinstance(kind, DType):
            python = {"bool": bool, "float": float, "complex": complex}.get(kind.category, int)
        if cls is python or isinstance(arg, _NUMBERS[python]):  # type: ignore[arg-type]
            return kind
    return None
