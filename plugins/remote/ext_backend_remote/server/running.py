"""Runs a client's ops: each signature is checked once, and each call is proved inside the client's own buffers."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import ext
from ext import DispatchTensor, serving
from ext.backend import Layout
from ext.errors import DeviceMismatch, InvalidArgument, OutOfBounds, ResourceLimit, ShapeError, SpecError, Unsupported
from ext.serving import Op, Storage, layout_of, storage_of
from ext_backend_remote import protocol, values
from ext_backend_remote.protocol import Ask, Call, Result, Strided
from ext_backend_remote.server.fusing import Form, Fused, is_fusible
from ext_backend_remote.server.guards import GUARDS
from ext_backend_remote.server.holdings import Held, Holdings
from ext_backend_remote.server.policy import Policy
from ext_backend_remote.server.turns import Turn

_MAX_PREPARED = 4096
_MAX_KEPT_BYTES = 4096
_ONE_TENSOR = ["tensor", 0]


def is_served(op: Op | None) -> bool:
    """Whether clients may call an op. They make views themselves, and an id from a script or a closure is ambiguous."""
    if op is None or op.options.views or op.id.startswith("__main__.") or "<locals>" in op.id:
        return False
    return not op.options.backends or "remote" in op.options.backends


def _layout(wire: Strided, device: ext.Device) -> Layout:
    shape, name, strides, offset = wire
    dtype = values.dtype_named(name)
    if len(strides) != len(shape):
        raise InvalidArgument(f"a layout has {len(shape)} axes and {len(strides)} strides")
    if dtype not in device.properties.dtypes:
        raise Unsupported(f"{device} has no {dtype}")
    layout = Layout.of(shape, dtype, strides, offset)
    if layout.start < 0 or layout.nbytes >> 62:
        raise OutOfBounds(f"{layout} starts before its buffer, or has too many elements")
    return layout


def _references(tensor: DispatchTensor) -> tuple[int, int]:
    return sys.getrefcount(storage_of(tensor)), sys.getrefcount(storage_of(tensor).buffer)


_ALONE = _references(DispatchTensor(None, Storage(object()), None))  # type: ignore[arg-type]


def _private(tensor: DispatchTensor, device: ext.Device) -> DispatchTensor:
    """A result, copied unless it is dense and nothing else has its memory.

    An extension may return a tensor that it keeps, through which one client would write to the next.
    """
    layout = layout_of(tensor)
    if tensor.device is device and layout.contiguous and not layout.offset and _references(tensor) == _ALONE:
        return tensor
    return ext.asarray(tensor, device=device, copy=True)


class _Prepared:
    """A signature that has been read and checked."""

    def __init__(self, encoded: bytes, device: ext.Device) -> None:
        signature = protocol.decode_signature(encoded)
        op = serving.find_op(signature.op)
        if op is None or not is_served(op):
            raise Unsupported(
                f"the server has no op {signature.op!r:.200}; install its package, or --import its module"
            )
        # An older client knows fewer parameters, or knows them in another order.
        given, declared = dict(zip(signature.parameters, signature.arguments)), op.signature.parameters
        absent = {name: each.default for name, each in declared.items() if name not in given}
        paired = len(given) == len(signature.parameters) == len(signature.arguments)
        if not paired or given.keys() - declared.keys() or any(each is Parameter.empty for each in absent.values()):
            raise SpecError(f"{op.name} takes ({', '.join(op.parameters)}) on the server; install one version on both")
        self.op = op
        self.entry = serving.entry(op, device)
        self.trees = [given[name] if name in given else values.pack(absent[name], device, []) for name in declared]
        self.layouts = [_layout(wire, device) for wire in signature.inputs]
        self.reaches = [layout.end * layout.dtype.itemsize for layout in self.layouts]
        self.result = signature.result
        self.outputs = [Layout.of(shape, values.dtype_named(dtype)) for shape, dtype in signature.outputs]
        self.nbytes = sum(layout.nbytes for layout in self.outputs)
        #: The arguments and the places of their tensors, once a call has shown that it can do without supervision.
        self.quick: tuple[list[Any], list[int]] | None = None
        #: Whether it has succeeded under supervision.
        self.has_run = False
        self.overwrites = (
            op.id == "ext.primitives.assign"
            and self.trees[0] == _ONE_TENSOR
            and self.layouts[0].contiguous
            and not self.layouts[0].offset
        )

    def quicken(self, args: list[Any]) -> None:
        """An elementwise op writes all of its result, stays inside its arguments' layouts and reports nothing."""
        op = self.op
        places = [place for place, arg in enumerate(args) if arg.__class__ is DispatchTensor]
        simple = [tree for tree in self.trees if isinstance(tree, list)] == [
            ["tensor", position] for position in range(len(self.layouts))
        ]
        derived = op.elementwise and all(each.derived for each in op.implementations.values())
        if simple and derived and self.result == _ONE_TENSOR:
            self.quick = ([None if place in places else arg for place, arg in enumerate(args)], places)


class Runner:
    """Runs one session's ops."""

    def __init__(self, holdings: Holdings, policy: Policy) -> None:
        self._holdings = holdings
        self._device = holdings.device
        self._policy = policy
        self._prepared: dict[bytes, _Prepared] = {}
        self._turn = Turn(self._device)

    def call(self, request: Call) -> None:
        """Run an op, and give its results the client's handles. A failure goes to those, and to what it writes."""
        holdings, prepared = self._holdings, None
        try:
            prepared = self._prepared.get(request.signature) or self._prepare(request.signature)
            if len(request.outputs) != len(prepared.outputs):
                raise InvalidArgument(f"{prepared.op.name}: the call has the wrong number of results")
            if prepared.overwrites and request.inputs:
                holdings.revive(request.inputs[0], prepared.reaches[0])
            inputs = self._inputs(prepared, request.inputs)
            holdings.require_room(prepared.nbytes)
            if prepared.quick:
                args, places = prepared.quick
                args = args.copy()
                for place, tensor in zip(places, inputs):
                    args[place] = tensor
                result = prepared.entry(self._device, *args)
                got, expected = layout_of(result), prepared.outputs[0]
                if got is expected or protocol.strided(got) == protocol.strided(expected):
                    holdings.add(request.outputs[0], Held(prepared.nbytes, storage_of(result)))
                    return
            args, tree, outputs = self._run(prepared, request.inputs, inputs)
            self._conform(prepared, tree, outputs)
            for handle, tensor in zip(request.outputs, outputs):
                holdings.add(handle, Held(layout_of(tensor).nbytes, storage_of(tensor)))
            prepared.quicken(args)
            prepared.has_run = True
        except Exception as error:
            origin = prepared.op.name if prepared else "an op"
            holdings.poison(error, origin, request.inputs, [*request.outputs, *request.written])

    def form_of(self, request: Call) -> Form | None:
        """A call's `Form`, if it may be fused."""
        prepared, device = self._prepared.get(request.signature), self._device
        if not (prepared and prepared.has_run and is_fusible(prepared.op) and device.engine.compiler):
            return None
        counts = (len(request.inputs), len({*request.outputs} - {*request.inputs}), len(request.outputs))
        if request.written or counts != (len(prepared.layouts), *[len(prepared.outputs)] * 2):
            return None

        def function(inputs: Sequence[DispatchTensor]) -> list[DispatchTensor]:
            outputs: list[DispatchTensor] = []
            values.pack(serving.call(prepared.op, device, self._arguments(prepared, list(inputs))), device, outputs)
            dense = (layout_of(x).contiguous and not layout_of(x).offset for x in outputs)
            return [x if fits else ext.asarray(x, copy=True) for x, fits in zip(outputs, dense)]

        return Form(function, prepared.layouts, prepared.outputs)

    def run_fused(self, run: Fused, names: Mapping[int, int]) -> bool:
        """Run a fused run, and return whether that worked. If not, its requests are run one by one."""
        try:
            with self._turn:
                run.run(self._holdings, names)
        except Exception:
            return False
        return True

    def ask(self, request: Ask) -> bytes:
        """Run an op, and encode its result or its failure."""
        holdings, prepared, handles = self._holdings, None, []
        try:
            prepared = self._prepared.get(request.signature) or self._prepare(request.signature)
            _, tree, outputs = self._run(prepared, request.inputs, self._inputs(prepared, request.inputs))
            for tensor in outputs:
                handles.append(holdings.new_handle())
                holdings.add(handles[-1], Held(layout_of(tensor).nbytes, storage_of(tensor)))
            described = [(handle, (each.shape, each.dtype.name)) for handle, each in zip(handles, outputs)]
            reply = protocol.encode(Result(tree, described))
            if len(reply) > protocol.MAX_REPLY_BYTES:
                raise ResourceLimit(
                    f"{prepared.op.name}: its result has {len(reply)} bytes of plain values, and may have "
                    f"{protocol.MAX_REPLY_BYTES}; return large data as tensors"
                )
        except Exception as error:
            for handle in handles:
                holdings.free(handle)
            fault = holdings.fault_of(error, prepared.op.name if prepared else "an op", request.inputs)
            return protocol.encode(holdings.report(fault))
        return reply

    def _prepare(self, signature: bytes) -> _Prepared:
        prepared = _Prepared(signature, self._device)
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        if len(signature) <= _MAX_KEPT_BYTES:
            self._prepared[signature] = prepared
        return prepared

    def _inputs(self, prepared: _Prepared, handles: Sequence[int]) -> list[DispatchTensor]:
        if len(handles) != len(prepared.layouts):
            raise InvalidArgument(f"{prepared.op.name}: the call has the wrong number of tensors")
        device, storage = self._device, self._holdings.storage
        return [
            DispatchTensor(device, storage(handle, reach), layout)
            for handle, reach, layout in zip(handles, prepared.reaches, prepared.layouts)
        ]

    def _arguments(self, prepared: _Prepared, inputs: list[DispatchTensor]) -> list[Any]:
        op, device = prepared.op, self._device
        args = [values.unpack(tree, device, inputs) for tree in prepared.trees]
        if "device" in op.parameters:
            place = op.parameters.index("device")
            if args[place] is not device and (args[place] is not None or not inputs):
                raise DeviceMismatch(f"{op.name}: on a server, `device` can only be the one that the client is on")
        for path, tensor, schema in op.tensors(args):
            if schema.written and layout_of(tensor).overlaps_itself:
                raise InvalidArgument(f"{op.name}: {path[0]} is a broadcast view, and cannot be written")
        if guard := GUARDS.get(op.id):
            guard(args, self._policy)
        return args

    def _run(
        self, prepared: _Prepared, handles: Sequence[int], inputs: list[DispatchTensor]
    ) -> tuple[list[Any], Any, list[DispatchTensor]]:
        """The arguments, the result's tree, and its tensors, each alone in a buffer that it fills."""
        device, holdings = self._device, self._holdings
        args = self._arguments(prepared, inputs)
        sizes = {storage_of(tensor): holdings.size(handle) for handle, tensor in zip(handles, inputs)}
        with self._turn, serving.supervised(sizes, lambda tensor: holdings.require_room(layout_of(tensor).nbytes)):
            outputs: list[DispatchTensor] = []
            tree = values.pack(self._turn.run(prepared.entry, args, prepared.op.is_async), device, outputs)
            outputs = [DispatchTensor(each.device, storage_of(each), layout_of(each)) for each in outputs]
            return args, tree, [_private(tensor, device) for tensor in outputs]

    @staticmethod
    def _conform(prepared: _Prepared, tree: Any, outputs: list[DispatchTensor]) -> None:
        got, expected = ([(each.dtype, each.shape) for each in listed] for listed in (outputs, prepared.outputs))
        if tree != prepared.result or got != expected:
            shown = [", ".join(f"{dtype}{list(shape)}" for dtype, shape in each) for each in (got, expected)]
            raise ShapeError(
                f"{prepared.op.name}: the server's result ({shown[0]}) is not of the form that meta predicted "
                f"({shown[1]}); correct its @ext.shapes rule or its default body"
            )
