"""Lets signal handlers run, and their exceptions stop, long work in the compiler's library."""

import ctypes
import os
import threading
from collections.abc import Generator

Check = ctypes.CFUNCTYPE(ctypes.c_int32)


class _Thread(threading.local):
    is_set_up = False
    pending: BaseException | None = None
    """An exception cannot cross a C call, so it waits here."""


_thread = _Thread()
# The thread that forks becomes the child's main one.
os.register_at_fork(after_in_child=lambda: setattr(_thread, "is_set_up", False))


def defer(error: BaseException) -> None:
    _thread.pending = error


def _answers() -> Generator[bool, None, None]:
    """A function would run a handler on entry, before its `try`. This resumes inside one."""
    while True:
        try:
            while True:
                yield _thread.pending is not None
        except GeneratorExit:
            return
        except BaseException as error:
            _thread.pending = error


_checks: list[object] = []


def allow(library: ctypes.CDLL) -> None:
    """Only the main thread runs signal handlers."""
    if _thread.is_set_up:
        return
    if threading.get_ident() == threading.main_thread().ident:
        answers = _answers()
        next(answers)
        _checks.append(Check(answers.__next__))
        library.attnc_set_interrupt_check(_checks[-1], None)
    _thread.is_set_up = True


def raise_pending() -> None:
    error, _thread.pending = _thread.pending, None
    if error is not None:
        raise error
