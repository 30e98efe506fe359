"""Running a program on PyTorch's tensors: directly, or as an operator that tracers can see."""

from __future__ import annotations

import ast
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ext import dtypes, ops
from ext.backend.device import Device
from ext.cache import Memo
from ext.dispatch import trees
from ext.dispatch.tensor import DispatchTensor, Like
from ext.errors import KindMismatch
from ext.interop import programs, tapes
from ext.interop.programs import CallTransform, Described, Positions, Tensors
from ext.interop.torch_forms import Callee, Form
from ext.interop.torch_memory import TO_TORCH, Visit, dtype_of
from ext.interop.torch_shapes import result_shapes

PLAIN = (torch.Tensor, torch.nn.Parameter)
#: Part of every traced call, so that a compiler's cache cannot outlive the op's code.
SALT = secrets.token_hex(4)
_sites = itertools.count()
_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)


class Operator(Callee):
    """An op, where it runs, and its `torch.library` operators: one for a plain call, and one for any other program."""

    plain: Any
    derived: Any

    def __init__(self, caller: Callable[..., Any], copy: bool, device: Device | str | None) -> None:
        super().__init__(caller)
        self.copy, self.device = copy, device
        self.tapes: Memo[Any, Any] = Memo(1024)

    def visit(self, tensors: Sequence[torch.Tensor]) -> Visit:
        """The context of a call on some tensors."""
        if not tensors:
            raise KindMismatch(f"{self.op.name}: no argument is a PyTorch tensor, so its device is unknown")
        return Visit(self.op.name, tensors[0].device, self.copy, self.device)


class Saving(NamedTuple):
    """What a traced forward pass saves: the results at `kept`, and residuals of these (rank, dtype)."""

    site: str
    wanted: Positions
    kept: Positions
    residuals: tuple[tuple[int, str], ...]


class TransformedCall(NamedTuple):
    """A call without its tensors, and the transforms applied to it.

    With `saves` it also returns residuals, whose extents come after its own integers. Its last `saved` tensors are what
    a forward pass saved. `uses` is their tape, or names the site that has it.
    """

    operator: Operator
    form: Form
    ints: Sequence[Any]
    floats: Sequence[Any]
    others: Sequence[Any] = ()
    steps: tuple[CallTransform, ...] = ()
    saves: Saving | None = None
    uses: tapes.Tape | str | None = None
    saved: int = 0
    #: Where an eager call leaves the op's whole result.
    outcome: list[Any] | None = None

    @staticmethod
    def parsed(operator: Operator, ints: Sequence[Any], floats: Sequence[Any], text: str) -> TransformedCall:
        """The program of an operator's arguments."""
        _, form, *rest = _parsed(text)
        steps, saves, uses, saved = rest or ((), None, None, 0)
        steps = tuple(CallTransform(*step) for step in steps)
        return TransformedCall(operator, form, ints, floats, (), steps, saves and Saving(*saves), uses, saved)

    def then(self, step: CallTransform, uses: tapes.Tape | str | None = None, saved: int = 0) -> TransformedCall:
        """The program after one more transform."""
        outcome = self.outcome if step.kind == "vmap" else None
        ints, steps = self.ints[: len(self.ints) - self._extents], (*self.steps, step)
        return TransformedCall(
            self.operator, self.form, ints, self.floats, self.others, steps, None, uses, saved, outcome
        )

    @property
    def _extents(self) -> int:
        return sum(rank for rank, _ in self.saves.residuals) if self.saves else 0

    def _residuals(self) -> list[Described]:
        extents = iter(self.ints[len(self.ints) - self._extents :])
        listed = self.saves.residuals if self.saves else ()
        return [(tuple(itertools.islice(extents, rank)), dtypes.as_dtype(name)) for rank, name in listed]

    def result(self, read: Sequence[Any], written: Sequence[Any] = (), **options: Any) -> Any:
        """What the op itself returns."""
        lists = {"read": read, "written": written, "int": self.ints, "float": self.floats, "other": self.others}
        args, kwargs = self.operator.build(self.form, {tag: iter(items) for tag, items in lists.items()}, **options)
        return self.operator.caller(*args, **kwargs)

    def _function(self, **options: Any) -> programs.Function:
        def flat(tensors: Tensors) -> Tensors:
            result = self.result(tensors, **options)
            if self.outcome is not None:
                self.outcome[:] = [trees.map_leaves(_hollow, result, DispatchTensor)]
            return [x for x in trees.leaves(result, DispatchTensor) if x.kind != "quantized"]

        return functools.partial(programs.run, flat, self.steps)

    def _site(self, name: str) -> tapes.Site:
        own = self.ints[: len(self.ints) - self._extents]
        return tapes.Site(self.operator.op.name, self.operator.tapes, (name, *own, *self.floats))

    def compute(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run it on plain tensors."""
        with self.operator.visit(tensors) as visit, _without_autocast():
            given, found = [visit.enter(tensor, alone=True) for tensor in tensors], None
            own = given[: len(given) - self.saved]
            if self.saves:
                site, wanted, kept, _ = self.saves
                likes = [Like(tuple(shape), dtype) for shape, dtype in self._residuals()]
                found = self._site(site).forward(self._function(), own, wanted, kept, likes)
            elif self.uses:
                step = self.steps[-1]
                tape = self._site(self.uses).backward(own[: step.count]) if isinstance(self.uses, str) else self.uses
                found = tape.pull(step, [*own[: step.count], *given[len(own) :]], own[step.count :]) if tape else None
            return [visit.leave(x) for x in (self._function()(own) if found is None else found)]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run it, with no derivative."""
        if is_concrete(tensors):
            return self.compute(tensors)
        if not (self.steps or self.saves):
            return self.operator.plain(list(tensors), self.ints, self.floats, repr((SALT, self.form)))  # type: ignore[no-any-return]
        site, saved = (self.uses, self.saved) if isinstance(self.uses, str) else (None, 0)
        text = repr((SALT, self.form, tuple(map(tuple, self.steps)), self.saves and tuple(self.saves), site, saved))
        given = list(tensors[: len(tensors) - self.saved + saved])
        return self.operator.derived(given, self.ints, self.floats, text)  # type: ignore[no-any-return]

    def record(self, tensors: Sequence[torch.Tensor], wanted: Positions) -> tuple[Any, Any, Positions, Any]:
        """Run it, recording for a backward pass.

        Returns the results, that pass's `uses`, the saved results and residuals.
        """
        if is_concrete(tensors):
            with self.operator.visit(tensors) as visit, _without_autocast():
                given = [visit.enter(tensor, alone=True) for tensor in tensors]
                results, tape, residuals = tapes.record(self._function(), given, wanted)
                return (
                    list(map(visit.leave, results)),
                    tape,
                    tape.kept if tape else (),
                    list(map(visit.leave, residuals)),
                )
        saving = self._saving(tensors, wanted)
        if saving is None:
            return self(tensors), None, (), ()
        found, saves = saving(tensors), saving.saves
        assert saves
        count = len(found) - len(saves.residuals)
        return found[:count], saves.site, saves.kept, found[count:]

    def _saving(self, tensors: Sequence[torch.Tensor], wanted: Positions) -> TransformedCall | None:
        """The program that also returns residuals, if `meta` can infer their shapes for every size."""
        kept, forms = list[Any](), set[Any]()

        def residuals(sizes: list[list[int]]) -> list[Like]:
            function = self._replace(ints=sizes[-1])._function(held=_to_meta)
            _, tape, found = tapes.record(function, _blank(sizes, map(dtype_of, tensors)), wanted)
            kept.append(tape and tape.kept)
            forms.add((kept[-1], *((x.ndim, x.dtype) for x in found)))
            return [Like(x.shape, x.dtype) for x in found]

        try:
            found = result_shapes([*(list(tensor.shape) for tensor in tensors), list(self.ints)], residuals)
        except Exception:  # a forward rule that reads a value, or an extent that no formula gives
            return None
        if len(forms) > 1 or kept[0] is None:
            return None
        saves = Saving(f"{SALT}.{next(_sites)}", wanted, kept[0], tuple((len(s), dtype.name) for s, dtype in found))
        return self._replace(ints=[*self.ints, *(n for shape, _ in found for n in shape)], saves=saves)

    def fake(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Its results while PyTorch traces."""

        def plain(given: Sequence[Described]) -> Sequence[Described]:
            def results(sizes: list[list[int]]) -> list[Like]:
                function = TransformedCall(self.operator, self.form, sizes[-1], self.floats)._function(held=_to_meta)
                return [Like(x.shape, x.dtype) for x in function(_blank(sizes, (dtype for _, dtype in given)))]

            ints = self.ints[: len(self.ints) - self._extents]
            return result_shapes([*(list(shape) for shape, _ in given), list(ints)], results)

        own = [(tensor.shape, dtype_of(tensor)) for tensor in tensors[: len(tensors) - self.saved]]
        found = [*programs.described(plain, self.steps, own), *self._residuals()]
        return [tensors[0].new_empty(shape, dtype=TO_TORCH[dtype]) for shape, dtype in found]


def _hollow(x: DispatchTensor) -> Any:
    return x if x.kind == "quantized" else Like(x.shape, x.dtype)


def _to_meta(x: DispatchTensor) -> DispatchTensor:
    return x.to("meta")


def _blank(sizes: Sequence[Sequence[int]], kinds: Any) -> list[DispatchTensor]:
    return [ops.empty(tuple(shape), dtype=dtype, device="meta") for shape, dtype in zip(sizes, kinds)]


def _without_autocast() -> Any:
    """An implementation may call PyTorch, and must give the dtypes that it gives in a compiled graph."""
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else nullcontext()


def is_concrete(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether some tensors have real memory, and no tracer needs to see what is done with them."""
    plain = all(tensor.__class__ in PLAIN and not tensor.is_meta for tensor in tensors)
    return plain and not torch._C._len_torch_dispatch_stack()
