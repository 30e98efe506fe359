"""The decorators that declare ops and register their implementations and shape rules."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from ext.backend import known
from ext.backend.plugins import NAME, registry
from ext.dispatch import hints
from ext.dispatch.callers import make_caller
from ext.dispatch.spec import Op, Options
from ext.dispatch.table import KERNELS
from ext.errors import SpecError

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

#: The ops by id. Declaring an id again, as a notebook cell does, starts that op afresh.
OPS: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()
# Registrations for ids that have not been declared yet.
_waiting: dict[str, list[Callable[[Op], None]]] = {}


@overload
def extension(cls: C, /) -> C: ...
@overload
def extension(
    *backends: str,
    autodiff: bool = False,
    strict_tracking: bool = False,
    name: str | None = None,
    cheap: bool = False,
    views: bool = False,
) -> Callable[[C], C]: ...
def extension(
    *backends: Any,
    autodiff: bool = False,
    strict_tracking: bool = False,
    name: str | None = None,
    cheap: bool = False,
    views: bool = False,
) -> Any:
    """Declare each public static method of a class as an op, on the listed backends or on all.

    `autodiff` lets the ops take tracked tensors, and `strict_tracking` refuses a mix of tracked and untracked
    floats. An op's id is `module.Class.method`, or `name.method`. `cheap` ops may be recomputed under balanced
    checkpointing. Only the results of `views` ops may share memory with their arguments.

    >>> @ext.extension(autodiff=True)
    ... class Rows:
    ...     @staticmethod
    ...     def norm(x: ext.FloatTensor) -> ext.FloatTensor:
    ...         return ext.sqrt(ext.sum(x * x, axis=-1))
    >>> Rows.norm(ext.asarray([[3.0, 4.0]])).tolist()
    [5.0]
    """
    scope = hints.caller_locals(1)
    bare = len(backends) == 1 and isinstance(backends[0], type)
    listed = () if bare else tuple(dict.fromkeys(map(_backend_name, backends)))
    options = Options(listed, autodiff, strict_tracking, cheap, views)

    def decorate(cls: C) -> C:
        if not isinstance(cls, type):
            raise SpecError(f"ext.extension decorates a class of static methods, not {cls!r}")
        methods = _methods(cls)
        if not methods:
            raise SpecError(f"extension {cls.__name__} declares no op; give it a public static method")
        prefix = name or f"{cls.__module__}.{cls.__name__}"
        shown = "" if cls.__name__.startswith("_") else f"{cls.__name__}."
        for method, function in methods.items():
            caller = declare(f"{prefix}.{method}", shown + method, function, options, {**scope, **vars(cls)})
            setattr(cls, method, staticmethod(caller))
        return cls

    return decorate(backends[0]) if bare else decorate


def op(function: F, /) -> F:
    """Declare one function as an op on every backend, with gradients. Its id is `module.name`.

    >>> @ext.op
    ... def lerp(a: ext.FloatTensor, b: ext.FloatTensor, t: float) -> ext.FloatTensor:
    ...     return a + (b - a) * t
    >>> lerp(ext.zeros(2), ext.ones(2), 0.25).tolist()
    [0.25, 0.25]
    """
    if not inspect.isfunction(function):
        raise SpecError(f"ext.op decorates a function, not {function!r}; for options, use ext.extension")
    id, scope = f"{function.__module__}.{function.__qualname__}", hints.caller_locals(1)
    return declare(id, function.__name__, function, Options(autodiff=True), scope)  # type: ignore[no-any-return]


def declare(id: str, name: str, function: Callable[..., Any], options: Options, scope: Mapping[str, Any]) -> Any:
    """Declare one op, and return its caller."""
    op = Op(
        id,
        name,
        function,
        options,
        {key: value for key, value in scope.items() if not inspect.isroutine(value)},
    )
    if not id.startswith("ext."):  # the tests check the built-in ops, so that importing them need not
        op.check()
    OPS[id] = op
    _register_waiting(id)
    return make_caller(op)


def implements(
    op: Any,
    backend: str,
    *,
    autodiff: bool = False,
    contiguous: bool = False,
    native: bool = True,
    replace: bool = False,
) -> Callable[[F], F]:
    """Register a function as an op's implementation, or a class of functions as those of a whole extension.

    `op` may be an id, even of an op that is declared later. For a named backend the function gets and returns that
    backend's arrays; for `ext.KERNELS`, or with `autodiff=True` or `native=False`, ext tensors. It may return
    `NotImplemented` to pass a call on, and may name `engine` as a parameter. `contiguous` compacts its tensors first.
    What it returns becomes the caller's, so it must not keep that memory for later calls.

    >>> @ext.op
    ... def cube_root(x: ext.FloatTensor) -> ext.FloatTensor: ...
    >>> @ext.implements(cube_root, "ndarray")
    ... def _(x):
    ...     return np.cbrt(x)
    >>> cube_root(ext.asarray([8.0], device="ndarray")).tolist()
    [2.0]
    """
    target = backend if backend == KERNELS else _backend_name(backend)

    def register(found: Op, function: Callable[..., Any]) -> None:
        listed = found.options.backends
        if listed and target not in (*listed, KERNELS):
            raise SpecError(f"{found.name} is declared for {', '.join(listed)}, not {target}; add it to ext.extension")
        if autodiff:
            require_autodiff(found, "an autodiff implementation")
        implementation = found.adopt(function, f"implementation for {target}", contiguous)._replace(native=native)
        _put(
            found,
            found.implementations,
            (target, autodiff),
            implementation,
            f"an implementation for {target}",
            replace,
        )

    def decorate(function: F) -> F:
        if not isinstance(op, type):
            when_declared(op, lambda found: register(found, function))
            return function
        ops = {key: op_of(getattr(op, key)) for key in dir(op) if hasattr(getattr(op, key, None), "__ext_op__")}
        if not ops or not isinstance(function, type):
            raise SpecError(f"implements({op.__name__}, ...) takes an extension, and decorates a class of methods")
        given = _methods(function)
        missing = [key for key, found in ops.items() if key not in given and not found.default]
        unknown = [key for key in given if key not in ops]
        if missing or unknown:
            problem = f"lacks {', '.join(missing)}" if missing else f"has {', '.join(unknown)}, which is no op"
            raise SpecError(f"{function.__name__} does not implement {op.__name__}: it {problem}")
        for key, method in given.items():
            ops[key].adopt(method, f"implementation for {target}")
        for key, method in given.items():
            register(ops[key], method)
        return function

    return decorate


def shapes(op: Any, *, replace: bool = False) -> Callable[[F], F]:
    """Register an op's shape rule. It gets the arguments on `meta`, and returns an `ext.Like` for each tensor.

    >>> @ext.op
    ... def row_norms(x: ext.FloatTensor) -> ext.FloatTensor: ...
    >>> @ext.shapes(row_norms)
    ... def _(x):
    ...     return ext.Like(x.shape[:-1], x.dtype)
    >>> row_norms(ext.empty((4, 3), device="meta")).shape
    (4,)
    """
    return rule_decorator(op, "shapes", lambda found, function: found.adopt(function, "shape rule"), replace)


def rule_decorator(op: Any, role: str, make: Callable[[Op, Any], Any], replace: bool) -> Callable[[F], F]:
    """A decorator that stores `make(op, function)` as the op's rule for this role."""

    def decorate(function: F) -> F:
        when_declared(
            op, lambda found: _put(found, found.rules, role, make(found, function), f"a {role} rule", replace)
        )
        return function

    return decorate


def require_autodiff(op: Op, what: str) -> None:
    """Refuse something that only an autodiff extension can have."""
    if not op.options.autodiff:
        raise SpecError(f"{op.name} cannot have {what}; declare its extension with autodiff=True")


def op_of(caller: Any) -> Op:
    """The spec behind a function that `extension` made."""
    op = getattr(caller, "__ext_op__", None)
    if not isinstance(op, Op):
        raise SpecError(f"{caller!r} is not an op; wrap it in a function that is declared with @ext.op")
    return op


def when_declared(op: Any, register: Callable[[Op], None]) -> None:
    """Run `register` on an op now or, for an id that is not known yet, when it is declared."""
    if isinstance(op, str):
        _waiting.setdefault(op, []).append(register)
        _register_waiting(op)
    else:
        register(op_of(op))


def _register_waiting(id: str) -> None:
    # Declaring takes no lock: it runs during imports, which a thread that is loading plugins may be waiting for.
    if op := OPS.get(id):
        for register in _waiting.pop(id, ()):
            register(op)


def _put(op: Op, held: dict[Any, Any], key: Any, value: Any, what: str, replace: bool) -> None:
    if key in held and not (
        replace or getattr(held[key], "derived", False) or registry.repeating or _abandoned(held[key].function)
    ):
        code = getattr(held[key].function, "__code__", None)
        origin = f", from {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise SpecError(f"{op.name} already has {what}{origin}; pass replace=True to replace it")
    held[key] = value
    op.refresh()


def _abandoned(function: Any) -> bool:
    """Whether it was defined by an interrupted import of one of our modules, which is now being repeated."""
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    name = scope.get("__name__", "")
    return name.startswith(("ext.", "ext_")) and getattr(sys.modules.get(name), "__dict__", None) is not scope


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    for key, member in vars(cls).items():
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if key.startswith("_") or not inspect.isfunction(function):
            continue
        if isinstance(member, classmethod) or function.__code__.co_varnames[:1] == ("self",):
            raise SpecError(f"{cls.__name__}.{key} must be a @staticmethod, with no self or cls")
        found[key] = function
    return found


def _backend_name(name: Any) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise SpecError(f"{name!r} is not a backend's name; write names such as 'cpu' and 'cuda', with no index")
    if name not in known.KNOWN and (guess := known.near_miss(name)) and name not in registry.names():
        warnings.warn(f"ext knows no backend {name!r}; did you mean {guess!r}?", stacklevel=3)
    return known.canonical(name)
