"""Runs a program that may crash or hang in a child process, which never outlives this one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from mslite_train.errors import OutOfMemoryError
from mslite_train.system.files import Bytes
from mslite_train.system.memory import is_out_of_memory, reports_out_of_memory

# The child starts as this script, with the parent's process id and the real command as arguments. It asks Linux to kill
# it when the parent ends, and then executes the command. That request has to come from the child, and lasts through
# exec. A `preexec_fn` could make it too, but can deadlock in a process that has threads.
_LAUNCHER = """
import sys
sys.path = [folder for folder in sys.path if folder]  # Never import from the working folder.
import ctypes, os
PR_SET_PDEATHSIG, SIGKILL = 1, 9
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(SIGKILL))
if os.getppid() == int(sys.argv[1]):  # The parent may have ended before the request was made.
    os.execv(sys.argv[2], sys.argv[2:])
"""


def module_command(module: str) -> list[str]:
    """Return the command that calls a module's `main`, with this interpreter and its search path."""
    code = f"import sys; sys.path = sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-c", code, *filter(None, sys.path)]


def run_child(
    what: str,
    command: Sequence[str],
    *,
    seconds: float,
    environment: Mapping[str, str],
    stdin: Bytes = b"",
    folder: str | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run `command`, which starts with a program's full path, in `folder`, wait for it and capture its output.

    Raises subprocess.TimeoutExpired after `seconds`, and OutOfMemoryError if the child ran out of memory. `what`
    describes the program in that error. Any other failure is left to the caller, in the result's `returncode`.
    """
    # Linux kills the child when the thread that started it ends, and this thread waits for it.
    launch = [sys.executable, "-S", "-c", _LAUNCHER, str(os.getpid()), *command]
    try:
        result = subprocess.run(launch, input=stdin, capture_output=True, timeout=seconds, env=environment, cwd=folder)
    except OSError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"There is not enough memory to start {what}.") from None
    if result.returncode == -signal.SIGKILL:
        raise OutOfMemoryError(f"Something killed {what}, as Linux does when there is not enough memory.")
    if result.returncode and reports_out_of_memory(result.stderr.decode(errors="replace")):
        raise OutOfMemoryError(f"There is not enough memory for {what}.")
    return result
