"""An op as a JAX function. One primitive runs any program, and its jvp, transpose and batching rules bind it again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import declare, trees
from ext.dispatch.tensor import DispatchTensor, Like
from ext.errors import ExtError, KindMismatch, NoGradient, Unsupported
from ext.interop import jax_memory, programs, tapes
from ext.interop.jax_calls import JaxCall, on_meta, taken_apart
from ext.interop.programs import CallTransform, Described, Positions, Tensors, picked, placed


class _Held:
    """Keeps a call's own ext tensors alive for as long as a jaxpr or an executable has the call."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def __repr__(self) -> str:
        return f"{len(self.tensors)} tensors"


class _Saving(NamedTuple):
    """What a forward pass saves for its backward pass: the results at `kept`, and residuals."""

    site: int
    wanted: Positions
    kept: Positions
    residuals: tuple[Like, ...]

    @property
    def carriers(self) -> list[Like]:
        """The arrays that hold the residuals. JAX may lack 64-bit dtypes, so those are stored as 32-bit words."""
        return [
            Like((*like.shape, like.dtype.itemsize // 4), "uint32") if like.dtype.itemsize > 4 else like
            for like in self.residuals
        ]


class _TransformedCall(NamedTuple):
    """With `saves` it also returns residuals. With `uses`, its last operands are what a forward pass has saved."""

    call: JaxCall
    steps: tuple[CallTransform, ...] = ()
    saves: _Saving | None = None
    uses: _Saving | None = None

    def __repr__(self) -> str:
        return "".join(f"{step.kind} of " for step in reversed(self.steps)) + self.call.name

    def then(self, step: CallTransform, uses: _Saving | None = None) -> _TransformedCall:
        return _TransformedCall(self.call, (*self.steps, step), uses=uses)

    def own(self, operands: Sequence[Any]) -> list[Any]:
        """Its operands, without the saved ones."""
        return list(operands[: len(operands) - (len(self.uses.kept) + len(self.uses.residuals) if self.uses else 0)])

    def described(self, operands: Sequence[Any]) -> Sequence[Described]:
        """Its results, without the residuals."""
        return programs.described(self.call.described, self.steps, _described(self.own(operands)))

    def run(self, tensors: Tensors) -> Tensors:
        """Its results, and then any residuals."""
        function, own = functools.partial(programs.run, self.call, self.steps), self.own(tensors)
        if self.saves:
            found = self._site(self.saves, own).forward(function, own, *self.saves[1:])
            return _reinterpreted(found, self.saves.carriers)
        if self.uses and (step := self.steps[-1]).kind == "vjp":
            arguments, grads = own[: step.count], own[step.count :]
            tape = self._site(self.uses, own).backward(arguments)
            kept = _reinterpreted(tensors[len(own) :], self.uses.residuals)
            if tape and (shares := tape.pull(step, [*arguments, *kept], grads)):
                return shares
        return function(own)

    def _site(self, saving: _Saving, tensors: Tensors) -> tapes.Site:
        values = (x.item() for x in picked(tensors, self.call.numbers))
        return tapes.Site(self.call.name, self.call.tapes, (saving.site, *values))


def _reinterpreted(tensors: Tensors, likes: Sequence[Like]) -> Tensors:
    """The last of some contiguous tensors, reinterpreted with the shapes and dtypes of `likes`."""

    def view(x: DispatchTensor, like: Like) -> DispatchTensor:
        offset = x._layout.offset * x.dtype.itemsize // like.dtype.itemsize
        return DispatchTensor(x.device, x._storage, Layout.of(like.shape, like.dtype, None, offset))

    count = len(tensors) - len(likes)
    return [*tensors[:count], *map(view, tensors[count:], likes)]


def _described(arrays: Sequence[Any]) -> list[Described]:
    return [(array.shape, array.dtype) for array in arrays]


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


_primitive = Primitive("ext")
_primitive.multiple_results = True
_sites = itertools.count()


@_primitive.def_abstract_eval  # type: ignore[untyped-decorator]
def _abstract(*operands: Any, program: _TransformedCall, held: _Held) -> list[Any]:
    residuals = program.saves.carriers if program.saves else ()
    found = [*program.described(operands), *((like.shape, like.dtype.dtype) for like in residuals)]
    whole = operands[0].sharding.update(spec=jax.sharding.PartitionSpec())  # XLA gathers what a custom call reads
    return [
        operands[0].update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=whole) for shape, dtype in found
    ]


@_primitive.def_impl  # type: ignore[untyped-decorator]
def _concrete(*operands: Any, program: _TransformedCall, held: _Held) -> Any:
    arrays = list(map(jnp.asarray, operands))
    if any(len(array.devices()) > 1 for array in arrays):
        return jax.jit(functools.partial(_primitive.bind, program=program, held=held))(*arrays)
    likes = _abstract(*map(jax.typeof, arrays), program=program, held=held)
    return jax_memory.on_arrays(program.call.name, program.run, arrays, likes, program.call.where)


def _lowering(platform: str, context: Any, *operands: Any, program: _TransformedCall, held: _Held) -> Any:
    context.module_context.add_keepalive(held)
    return jax_memory.lowered(program.call.name, program.run, context, operands, program.call.where, platform)


def _saving(program: _TransformedCall, operands: Sequence[Any], wanted: Positions) -> _Saving | None:
    """What a program's backward pass will need, if that is known and JAX can carry it."""
    function = functools.partial(programs.run, program.call, program.steps)
    try:
        _, tape, residuals = tapes.record(function, on_meta(_described(operands)), wanted)
    except ExtError:  # such as a forward rule that reads a value
        return None
    if tape is None:
        return None
    return _Saving(next(_sites), wanted, tape.kept, tuple(Like(x.shape, x.dtype) for x in residuals))


def _jvp(primals: Any, tangents: Any, *, program: _TransformedCall, held: _Held) -> Any:
    own, call = program.own(primals), program.call
    wanted = tuple(n for n, x in enumerate(own) if not isinstance(tangents[n], ad.Zero) and _is_float(x.dtype))
    if set(wanted) & set(call.numbers):
        raise NoGradient(
            f"{call.name}: a parameter that is declared as float has no derivative; "
            "declare it as ext.FloatTensor, or pass it through jax.lax.stop_gradient"
        )
    likes = program.described(primals)
    floats = tuple(n for n, (_, dtype) in enumerate(likes) if wanted and _is_float(dtype))
    first = floats and not program.saves and not programs.is_derivative(program.steps)
    saving = _saving(program, own, wanted) if first else None
    results = _primitive.bind(*primals, program=program._replace(saves=saving or program.saves), held=held)
    saved, pushed = [], []
    if saving:
        results, saved = results[: len(likes)], [*picked(results, saving.kept), *results[len(likes) :]]
    if floats:
        linear = program.then(CallTransform("jvp", len(own), wanted, floats), saving)
        pushed = _primitive.bind(*own, *picked(tangents, wanted), *saved, program=linear, held=held)
    return results, placed(pushed, floats, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results])


def _transpose(cotangents: Any, *operands: Any, program: _TransformedCall, held: _Held) -> Any:
    own, saved = program.own(operands), operands[len(program.own(operands)) :]
    linear = tuple(n for n, x in enumerate(own) if ad.is_undefined_primal(x))
    given = tuple(n for n, c in enumerate(cotangents) if not isinstance(c, ad.Zero))
    if not given:
        return [None] * len(operands)
    last = program.steps[-1] if program.steps else None
    if last and last.kind == "jvp" and linear[0] >= last.count:
        inputs, outputs = picked(last.inputs, [n - last.count for n in linear]), picked(last.outputs, given)
        own, step = own[: last.count], CallTransform("vjp", last.count, tuple(inputs), tuple(outputs))
        back = _TransformedCall(program.call, program.steps[:-1]).then(step, program.uses)
    else:  # the transpose of a linear function is its vjp at any point
        own, saved = [jnp.zeros(x.aval.shape, x.aval.dtype) if n in linear else x for n, x in enumerate(own)], ()
        back = program.then(CallTransform("vjp", len(own), linear, given))
    # JAX's cotangent of a complex number is the conjugate of our gradient.
    found = _primitive.bind(*own, *map(jnp.conj, picked(cotangents, given)), *saved, program=back, held=held)
    return placed(list(map(jnp.conj, found)), linear, [None] * len(operands))


def _batching(operands: Any, axes: Any, *, program: _TransformedCall, held: _Held) -> Any:
    own = program.own(operands)
    mapped = tuple(n for n in range(len(own)) if axes[n] is not None)
    batches = [jnp.moveaxis(own[n], axes[n], 0) for n in mapped]
    if set(mapped) & set(program.call.numbers):  # a call takes one number
        plain = functools.partial(_primitive.bind, program=_TransformedCall(program.call, program.steps), held=held)
        results = jax.lax.map(lambda example: plain(*placed(example, mapped, own)), batches)
    else:
        batched = program.then(CallTransform("vmap", len(own), mapped))
        results = _primitive.bind(*placed(batches, mapped, own), program=batched, held=held)
    # The backward pass has the same batched operands, so it will not use these.
    unused = [jnp.zeros(like.shape, like.dtype.dtype) for like in program.saves.carriers] if program.saves else []
    return [*results, *unused], [0] * len(results) + [None] * len(unused)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batching
for _platform in jax_memory.PLATFORMS:
    mlir.register_lowering(_primitive, functools.partial(_lowering, _platform), platform=_platform)


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `jax.shard_map`, the gradient of an array that all shards share must be summed over them."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [jax.lax.pcast(array, more, to="varying") if more else array for array, more in zip(arrays, missing)]


def wrap(caller: Callable[..., Any], device: Device | str | None) -> Callable[..., Any]:
    """See `ext.interop.to_jax`."""
    op = declare.op_of(caller)
    if op.is_async:
        raise Unsupported(f"{op.name} is async, which other libraries cannot call")
    if op.writes:
        raise Unsupported(f"{op.name} writes in place, and JAX's arrays cannot change")

    def function(*args: Any, **kwargs: Any) -> Any:
        tree, arrays, floats = taken_apart(op, args, kwargs)
        if not arrays:
            raise KindMismatch(f"{op.name}: no argument is a JAX array, so its device is unknown")
        call, held = JaxCall(caller, tree, floats, device), _Held(trees.leaves(tree, DispatchTensor))
        sample = call.sample(_described(arrays))
        results = iter(_primitive.bind(*_varying_alike(arrays), program=_TransformedCall(call), held=held))
        return trees.map_leaves(lambda _: next(results), sample, DispatchTensor)

    return functools.wraps(caller, updated=())(function)
