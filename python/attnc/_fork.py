"""A forked child has only the thread that forked, so it must inherit no lock that another holds."""

import importlib
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager


class Lock:
    """Free in a child. For work that the child can simply do again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()


_LOCKS: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def awaited_lock() -> AbstractContextManager[object]:
    """One for which every fork waits. It lives as long as the process."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _finish_imports() -> None:
    """A first call imports modules, and Python locks each until it is complete."""
    for name in sys.modules.copy():
        if name.startswith("attnc."):
            importlib.import_module(name)


def _free_locks() -> None:
    for lock in _LOCKS:
        lock._lock = threading.Lock()


os.register_at_fork(before=_finish_imports, after_in_child=_free_locks)
