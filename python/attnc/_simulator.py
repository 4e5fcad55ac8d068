"""The simulator's device, and its warnings."""

import functools
import threading
import warnings

from attnc import _capi


class IndexWarning(UserWarning):
    """A program indexed outside a tensor for a real pair, and so read 0."""


class _Messages(threading.local):
    def __init__(self) -> None:
        self.pending: list[str] = []


_messages = _Messages()
# An exception cannot cross the C call, so warnings, which may be errors, are raised after it.
_collect = _capi.Warn(lambda _, text: _messages.pending.append(text.decode(errors="replace")))


@functools.cache
def device(arch: int) -> _capi.Handle:
    options = _capi.SimulatorOptions(arch=arch, warn=_collect)
    return _capi.Handle("device", "device_open_simulator", options)


def issue_warnings() -> None:
    pending, _messages.pending = _messages.pending, []
    for message in pending:
        warnings.warn(message, IndexWarning, stacklevel=3)
