"""The differences between drivers that the printer must know."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """What a driver accepts beyond OpenCL C 1.2."""

    #: NVIDIA's compute capability, such as 90, where inline PTX may be used; else 0.
    ptx: int = 0
    #: The room for all of a kernel's arguments. Every full-profile device has this much.
    argument_bytes: int = 1024
    #: Whether a value that is used once is printed where it is used, for a driver that is slow over variables.
    nested: bool = False
