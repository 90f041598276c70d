"""Takes MindSpore Lite's log away from stderr: it is often the only account of why a call failed."""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
from collections import deque
from typing import Any

from mslite_train.capi._ffi import ffi

_ERROR, _NEVER = 2, 4
_PREFIX = re.compile(r"^\[\w+\] .*?\[[^\]]*:\d+\] [^\]]*\] ")
_logger = logging.getLogger("mslite_train.native")
# Each with the thread that logged it.
_errors: deque[tuple[int, str]] = deque(maxlen=64)
_glogs: list[Any] = []


def _receive(_sink: Any, severity: int, _path: Any, _file: Any, _line: int, _time: Any, text: Any, size: int) -> None:
    line = ffi.unpack(text, size).decode(errors="replace").strip()
    if severity >= _ERROR:
        _errors.append((threading.get_ident(), _PREFIX.sub("", line)))
    _logger.debug("%s", line)


def _nothing(_sink: Any) -> None:
    pass


def capture(glog: Any) -> None:
    """Add a sink to that glog. With GLOG_v set, the log goes to stderr as well."""
    methods = ffi.new("LogSinkMethods *")
    send = ffi.callback(ffi.typeof(methods.send), _receive)
    nothing = ffi.callback(ffi.typeof(methods.destroy), _nothing)
    methods[0] = nothing, nothing, send, nothing
    sink = ffi.new("void **", methods)
    glog._ZN17mindspore_private10AddLogSinkEPNS_7LogSinkE(sink)
    # The handler keeps the sink's parts alive, and removes it while Python can still be called.
    atexit.register(lambda *_: glog._ZN17mindspore_private13RemoveLogSinkEPNS_7LogSinkE(sink), methods, send, nothing)
    if "GLOG_v" not in os.environ:
        for severity in range(_NEVER):
            glog._ZN17mindspore_private17SetLogDestinationEiPKc(severity, b"")
        # Only this one survives a build by the official library, so that a successful build prints no warnings.
        glog._ZN3fLI17FLAGS_minloglevelE = _ERROR
        _glogs.append(glog)
        silence()


def silence() -> None:
    """Call after a build, which turns the log back to stderr."""
    for glog in _glogs:
        glog._ZN3fLB17FLAGS_logtostderrE = False
        glog._ZN3fLI21FLAGS_stderrthresholdE = _NEVER


def take_errors() -> list[str]:
    """The errors logged since the last call by this thread or the library's own, oldest first."""
    others = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
    others.discard(threading.get_ident())
    found = []
    for _ in range(len(_errors)):
        try:
            thread, line = _errors.popleft()
        except IndexError:
            break
        if thread in others:
            _errors.append((thread, line))
        else:
            found.append(line)
    return list(dict.fromkeys(found))
