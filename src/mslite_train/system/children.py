"""Runs a program that may crash or hang in a child process, which never outlives this one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from mslite_train.errors import OutOfMemoryError
from mslite_train.system.files import Bytes
from mslite_train.system.memory import means_out_of_memory, says_out_of_memory

# The request to be killed with the parent (PR_SET_PDEATHSIG) has to come from the child, and lasts through exec.
# A `preexec_fn` could make it too, but that can deadlock where there are threads.
_LAUNCHER = """
import sys
sys.path = [folder for folder in sys.path if folder]  # The working folder's files are not to be run.
import ctypes, os
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def run_child(
    what: str,
    command: Sequence[str],
    *,
    seconds: float,
    environment: Mapping[str, str],
    stdin: Bytes = b"",
    folder: str | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Waits for `command`, which starts with a program's full path, and captures its output.

    Raises subprocess.TimeoutExpired after `seconds`, and OutOfMemoryError, which names `what`, if the child ran out.
    """
    # Linux kills the child when the thread that started it ends, and this thread waits for it.
    launch = [sys.executable, "-S", "-c", _LAUNCHER, str(os.getpid()), *command]
    try:
        done = subprocess.run(launch, input=stdin, capture_output=True, timeout=seconds, env=environment, cwd=folder)
    except OSError as error:
        if not means_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"There is not enough memory to start {what}.") from None
    if done.returncode == -signal.SIGKILL:
        raise OutOfMemoryError(f"Something killed {what}, as Linux does when there is not enough memory.")
    if done.returncode and says_out_of_memory(done.stderr.decode(errors="replace")):
        raise OutOfMemoryError(f"There is not enough memory for {what}.")
    return done
