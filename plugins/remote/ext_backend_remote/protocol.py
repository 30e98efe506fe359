"""The messages of a session. A frame is a MessagePack array of requests, or one reply, and any transport carries it.

Requests run in order. `Hello`, `Read`, `Ask` and `Sync` are answered, in order. The others are not: when one of them
fails, the handles that it would have written hold the failure. A client numbers its handles from 1 up, and the server
numbers those that `Ask` makes from -1 down.
"""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta

import ext
from ext.backend import Layout
from ext.compiler import Properties
from ext.errors import RemoteError
from ext_backend_remote.values import dtype_named

#: It changes whenever a message does. `Hello` and `Failure` keep their first fields, so any release can report that.
VERSION = 1

SERVICE, METHOD = "ext.Remote", "Session"

MAX_FRAME_BYTES = 8 << 20
MAX_REPLY_BYTES = 64 << 20  # a weights file's metadata may hold a whole tokenizer
MAX_FRAME_REQUESTS = 1024
MAX_SEQUENCES, MAX_SEQUENCE_BYTES = 1 << 12, 16 << 20
CHUNK_BYTES = 1 << 20
NO_DATA = memoryview(b"")

Size: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 62)]
Step: TypeAlias = Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]
Own: TypeAlias = Annotated[int, Meta(ge=1)]
Shape: TypeAlias = Annotated[tuple[Size, ...], Meta(max_length=64)]
#: The shape and dtype of a tensor that fills its buffer, row-major.
Dense: TypeAlias = tuple[Shape, str]
#: Shape, dtype, strides and offset.
Strided: TypeAlias = tuple[Shape, str, tuple[Step, ...], Size]


def strided(layout: Layout) -> Strided:
    """A layout in its wire format."""
    return layout.shape, layout.dtype.name, layout.strides, layout.offset


def may_keep(sequences: int, nbytes: int) -> bool:
    """Whether one client may have this many sequences, whose scripts have this many bytes in all."""
    return sequences <= MAX_SEQUENCES and nbytes <= MAX_SEQUENCE_BYTES


class Message(msgspec.Struct, array_like=True, tag=True, gc=False, eq=False):
    """On the wire: an array of its class's name, then its fields."""


class Hello(Message):
    """Opens the session, on the named device or the server's first. Answered by `Welcome`."""

    version: int
    device: str | None = None


class Allocate(Message):
    """A buffer of zeros."""

    handle: Own
    nbytes: Size


class Write(Message):
    """Bytes for a buffer."""

    handle: int
    offset: Size
    data: memoryview


class Read(Message):
    """Answered by as many `Data` as the range takes."""

    handle: int
    offset: Size
    nbytes: Size


class Free(Message):
    """Drops a buffer, a kernel or a sequence."""

    handle: int


class Signature(msgspec.Struct, array_like=True):
    """A call without its buffers. It is sent already encoded, so that both sides can memoise by its bytes."""

    op: str
    parameters: tuple[str, ...]
    #: As `values.pack` writes them; their tensors are numbered in the order of `inputs`.
    arguments: list[Any]
    inputs: list[Strided]
    #: What the client expects back, for a `Call`.
    result: Any = None
    outputs: list[Dense] = []


class Call(Message):
    """Runs an op whose results the client has predicted."""

    signature: bytes
    inputs: list[int]
    outputs: list[Own]
    written: list[int]


class Ask(Message):
    """Runs an op. Answered by `Result`."""

    signature: bytes
    inputs: list[int]


class Load(Message):
    """A kernel, as serialised IR."""

    handle: Own
    name: Annotated[str, Meta(max_length=256)]
    text: str


class Run(Message):
    """Launches a kernel."""

    kernel: int
    buffers: list[int]
    parameters: bytes
    written: list[int]


class Keep(Message):
    """Stores a sequence of requests, and does not run them. Going beyond `may_keep` breaks the protocol."""

    handle: Own
    #: An encoded `Script`.
    script: bytes


class Repeat(Message):
    """Replays a sequence's requests, with these handles in place of its variables."""

    sequence: int
    handles: list[int]


class Sync(Message):
    """Waits for the device. Answered by `Done` or, with `report`, by the first unreported failure."""

    report: bool


class Welcome(Message):
    """What the session runs on."""

    version: int
    description: str
    api: str | None
    properties: Properties
    devices: list[str]
    ops: frozenset[str]
    #: Why the client's own kernels are refused, and the remedy; None if they run.
    no_kernels: str | None


class Data(Message):
    """The next bytes of a `Read`."""

    data: memoryview


class Result(Message):
    """What an op returned, and a new handle for each tensor in it."""

    value: Any
    tensors: list[tuple[int, Dense]]


class Done(Message):
    """The device is idle."""

    bytes_in_use: int


class Failure(Message):
    """An exception. It may replace any answer."""

    #: (module, name) of its class, then of the classes that it derives from.
    classes: list[tuple[str, str]]
    message: str
    #: The op or request that raised it.
    origin: str = ""
    #: A `Refusal`'s reason and numbers.
    details: Any = None


Request: TypeAlias = Hello | Allocate | Write | Read | Free | Call | Ask | Load | Run | Keep | Repeat | Sync
Repeatable: TypeAlias = Allocate | Write | Free | Call | Run
#: The variables, which are the handles of buffers that each `Repeat` replaces, and the requests.
Script: TypeAlias = tuple[list[int], list[Repeatable]]
Reply: TypeAlias = Welcome | Data | Result | Done | Failure


def _name(value: object) -> str:
    if isinstance(value, ext.DType):
        return value.name
    raise NotImplementedError


encode = msgspec.msgpack.Encoder(enc_hook=_name).encode

_requests = msgspec.msgpack.Decoder(Annotated[list[Request], Meta(max_length=MAX_FRAME_REQUESTS)])
_replies = msgspec.msgpack.Decoder(Reply, dec_hook=lambda kind, name: dtype_named(name))
_signatures = msgspec.msgpack.Decoder(Signature)
_scripts = msgspec.msgpack.Decoder(Script)


def frame_of(encoded: list[bytes]) -> bytes:
    """The frame of requests that are already encoded."""
    return b"".join([b"\xdc", len(encoded).to_bytes(2, "big"), *encoded])


def encode_bulk(head: Data | list[Write], data: memoryview) -> bytes:
    """A frame whose last field, empty in `head`, is `data`. The encoder would fault in fresh pages for each chunk."""
    return b"".join([encode(head)[:-2], b"\xc6", len(data).to_bytes(4, "big"), data])


def _decode(decoder: msgspec.msgpack.Decoder[Any], data: bytes, what: str) -> Any:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError) as error:
        raise RemoteError(f"this is no {what} of protocol version {VERSION}: {error}") from None


def decode_requests(frame: bytes) -> list[Request]:
    """The requests in a frame."""
    requests: list[Request] = _decode(_requests, frame, "frame of requests")
    return requests


def decode_reply(frame: bytes) -> Reply:
    """The reply in a frame."""
    reply: Reply = _decode(_replies, frame, "reply")
    return reply


def decode_signature(data: bytes) -> Signature:
    """A call's signature."""
    signature: Signature = _decode(_signatures, data, "signature")
    return signature


def decode_script(data: bytes) -> Script:
    """A sequence's script."""
    script: Script = _decode(_scripts, data, "script")
    return script
