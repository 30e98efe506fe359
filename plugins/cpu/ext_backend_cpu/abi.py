"""What the engine and the generated code agree on.

    ext_kernel(buffers, parameters, part, parts, thread)    runs one of `parts` equal parts of the launch
    ext_whole(buffers, parameters)                          runs all of it, as thread 0
    ext_facts                                               a `Facts`

`buffers` is a Python list of NumPy arrays, from which the code reads the addresses itself: asking NumPy for
one costs more than a small launch does. Scratch memory, if the kernel needs any, is one more array at the end.
"""

from __future__ import annotations

import ctypes

import numpy as np

from ext.errors import BackendUnavailable

WHOLE = "ext_whole"
FACTS = "ext_facts"

#: The byte offsets that the C macros PyArray_DATA and PyList_GET_ITEM read.
ARRAY_DATA = object.__basicsize__
LIST_ITEMS = object.__basicsize__ + 8

ALIGNMENT = 64


class Facts(ctypes.Structure):
    """What the engine must know of a compiled kernel."""

    _fields_ = (
        # For each thread of the pool, a multiple of ALIGNMENT. The array has ALIGNMENT bytes to spare.
        ("scratch_bytes", ctypes.c_int64),
        # That one kernel thread runs; 0 if it loops, so that there is no telling.
        ("instructions", ctypes.c_int64),
        ("uses_amx", ctypes.c_int64),
    )


def check() -> None:
    """Refuse an interpreter whose objects are laid out in another way."""
    word, array = ctypes.c_size_t.from_address, np.empty(1)
    listed = [array]
    if not (
        ctypes.sizeof(ctypes.c_void_p) == 8
        and list.__basicsize__ == LIST_ITEMS + 16
        and word(word(id(listed) + LIST_ITEMS).value).value == id(array)
        and word(id(array) + ARRAY_DATA).value == array.ctypes.data
    ):
        raise BackendUnavailable("the cpu backend needs a 64-bit CPython; use the ndarray device instead")
