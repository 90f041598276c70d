"""Redirects MindSpore Lite's log from stderr to Python's logging, and keeps its errors for exceptions.

The log is often the only account of why a call failed. The library logs through its own copy of glog, whose C++
functions and flags are reached here by their mangled names.
"""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
from collections import deque
from typing import Any

from mslite_train.capi._ffi import ffi

# These are glog's severities. The second is above all that it has.
_ERROR, _NEVER = 2, 4
# A line starts with its severity, process, time, source file and function.
_PREFIX = re.compile(r"^\[\w+\] .*?\[[^\]]*:\d+\] [^\]]*\] ")
_logger = logging.getLogger("mslite_train.native")
# Each error is kept with the id of the thread that logged it.
_errors: deque[tuple[int, str]] = deque(maxlen=64)
_silenced_glogs: list[Any] = []


def _receive(_sink: Any, severity: int, _path: Any, _file: Any, _line: int, _time: Any, text: Any, size: int) -> None:
    line = ffi.unpack(text, size).decode(errors="replace").strip()
    if severity >= _ERROR:
        _errors.append((threading.get_ident(), _PREFIX.sub("", line)))
    _logger.debug("%s", line)


def _do_nothing(_sink: Any) -> None:
    pass


def _remove_sink(glog: Any, sink: Any, *_kept_alive: Any) -> None:
    glog._ZN17mindspore_private13RemoveLogSinkEPNS_7LogSinkE(sink)


def capture(glog: Any) -> None:
    """Send that glog's messages here, through a C++ LogSink whose table of virtual methods is built by hand.

    With GLOG_v set, the log goes to stderr as well.
    """
    methods = ffi.new("LogSinkMethods *")
    send = ffi.callback(ffi.typeof(methods.send), _receive)
    nothing = ffi.callback(ffi.typeof(methods.destroy), _do_nothing)
    methods[0] = nothing, nothing, send, nothing
    sink = ffi.new("void **", methods)
    glog._ZN17mindspore_private10AddLogSinkEPNS_7LogSinkE(sink)
    # The handler keeps the sink's parts alive, and removes it while Python can still be called.
    atexit.register(_remove_sink, glog, sink, methods, send, nothing)
    if "GLOG_v" not in os.environ:
        for severity in range(_NEVER):
            glog._ZN17mindspore_private17SetLogDestinationEiPKc(severity, b"")
        # Only this flag survives a build by the official library, so that a successful build prints no warnings.
        glog._ZN3fLI17FLAGS_minloglevelE = _ERROR
        _silenced_glogs.append(glog)
        silence()


def silence() -> None:
    """Keep the log off stderr. Call this after each build, which turns it back there."""
    for glog in _silenced_glogs:
        glog._ZN3fLB17FLAGS_logtostderrE = False
        glog._ZN3fLI21FLAGS_stderrthresholdE = _NEVER


def take_errors() -> list[str]:
    """Return and forget the errors that this thread or the library's own threads have logged, oldest first."""
    # A thread that Python did not start is called Dummy once it has run Python code.
    other_threads = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
    other_threads.discard(threading.get_ident())
    lines = []
    for _ in range(len(_errors)):
        try:
            thread, line = _errors.popleft()
        except IndexError:
            break
        if thread in other_threads:
            _errors.append((thread, line))
        else:
            lines.append(line)
    return list(dict.fromkeys(lines))
