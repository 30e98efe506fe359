"""Resets locks in a forked child. The threads that held them do not exist there, and would never release them."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import weakref
from functools import cached_property
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def forkable_lock() -> threading.RLock:
    """A lock that is reset in a forked child. What it guards must stay usable wherever its holder was interrupted."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _property_locks() -> list[Any]:
    """Python 3.11 computes every `cached_property` under a lock."""
    if sys.version_info >= (3, 12):
        return []
    ours = [module for name, module in list(sys.modules.items()) if module and name.startswith(("ext.", "ext_"))]
    classes = [each for module in ours for each in list(vars(module).values()) if issubclass(type(each), type)]
    members: list[Any] = [member for each in set(classes) for member in vars(each).values()]
    return [vars(member)["lock"] for member in members if type(member) is cached_property]


def _forget_unfinished_imports() -> None:
    """Much of `ext` is imported lazily. An import that the fork interrupted starts again, as after an error."""
    held = getattr(importlib._bootstrap, "_module_locks", {})
    for name, reference in list(held.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del held[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _after_fork() -> None:
    for lock in (*_locks, *_property_locks()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    _forget_unfinished_imports()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
