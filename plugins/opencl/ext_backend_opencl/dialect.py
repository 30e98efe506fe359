"""The differences between drivers that the printer must know."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """What a driver accepts beyond OpenCL C 1.2."""

    #: NVIDIA's compute capability, such as 90, where inline PTX may be used; else 0.
    ptx: int = 0
    #: The room for all of a kernel's arguments. Every full-profile device has this much.
    argument_bytes: int = 1024
    #: Whether to inline values that are used once, for a driver that compiles many variables slowly.
    nested: bool = False
