"""Computes the next items of a sequence in a thread, while the caller works on the present one."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from mslite_train.errors import OutOfMemoryError

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


def map_ahead(function: Callable[[_Argument], _Result], arguments: Iterable[_Argument]) -> Iterator[_Result]:
    """Like `map`, but each result is computed while the caller has the one before it.

    An exception is raised in the caller, in place of its result. The thread ends with the iterator.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    context = contextvars.copy_context()  # It has the spellings of options, for error messages.
    process = os.getpid()
    pending: Future[_Result] | None = None
    executor = ThreadPoolExecutor(1, "mslite-train-reader")
    try:
        for argument in arguments:
            finished = pending
            if finished:
                finished.result()  # Waiting first keeps two results in memory, and not three.
            try:
                pending = executor.submit(context.run, function, argument)
            except RuntimeError as error:
                raise OutOfMemoryError(f"The thread that reads the data could not start ({error}).") from None
            if finished:
                yield finished.result()
        if pending:
            result = pending.result()
            executor.shutdown()  # So a callback at the end of an epoch can fork.
            yield result
    finally:
        if os.getpid() == process:  # A forked child has no such thread, and the locks may have been held.
            executor.shutdown(wait=False, cancel_futures=True)
