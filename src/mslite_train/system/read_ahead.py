"""Computes the next item of a sequence in a thread, while the caller works on the present one."""

from __future__ import annotations

import contextvars
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


def map_ahead(function: Callable[[_Argument], _Result], arguments: Iterable[_Argument]) -> Iterator[_Result]:
    """Like `map`, but each result is computed while the caller has the one before it.

    An exception is raised in the caller, in place of its result. The thread ends with the iterator.
    """
    from concurrent.futures import ThreadPoolExecutor

    context = contextvars.copy_context()  # It has the spellings of options, for error messages.
    process = os.getpid()
    executor = ThreadPoolExecutor(1, "mslite-train-reader")

    def start(argument: _Argument) -> Callable[[], _Result]:
        """Return a function that waits for the result."""
        try:
            return executor.submit(context.run, function, argument).result
        except RuntimeError:  # No thread can start, for a lack of memory or because the main thread has ended.
            return functools.partial(function, argument)

    wait = None
    try:
        for argument in arguments:
            if wait is None:
                wait = start(argument)
                continue
            result = wait()  # Waiting before the next one starts keeps two results in memory, and not three.
            wait = start(argument)
            yield result
        if wait is not None:
            result = wait()
            executor.shutdown()  # So a callback at the end of an epoch can fork.
            yield result
    finally:
        if os.getpid() == process:  # A forked child has no such thread, and the locks may have been held.
            executor.shutdown(wait=False, cancel_futures=True)
