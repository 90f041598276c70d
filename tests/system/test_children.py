import os
import select
import signal
import subprocess
import sys

import pytest

from mslite_train.system.children import run_child


def run_python(code, **options):
    return run_child(
        "the reader", [sys.executable, "-S", "-c", code], environment=os.environ, **{"seconds": 60} | options
    )


def test_a_child_gets_its_input_and_its_output_comes_back():
    done = run_python("import sys; print(sys.stdin.read().upper()); sys.exit('no')", stdin=b"abc")
    assert (done.returncode, done.stdout, done.stderr) == (1, b"ABC\n", b"no\n")


def test_a_child_that_hangs_is_stopped():
    with pytest.raises(subprocess.TimeoutExpired):
        run_python("import time; time.sleep(600)", seconds=0.1)


@pytest.mark.parametrize("code", ["bytes(2**60)", "import os; os.kill(os.getpid(), 9)"])
def test_a_child_that_runs_out_of_memory_is_a_memory_error(code):
    with pytest.raises(MemoryError, match="the reader"):
        run_python(code)


@pytest.mark.parametrize("start", ["run()", "threading.Thread(target=run).start()"])
def test_a_child_ends_with_a_parent_that_is_killed(start, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    child = f"import time; pipe = open({str(pipe)!r}, 'wb', 0); pipe.write(b'x'); time.sleep(120)"
    parent = f"""
import os, sys, threading
from mslite_train.system.children import run_child
def run():
    run_child("it", [sys.executable, "-S", "-c", {child!r}], seconds=120, environment=os.environ)
{start}
"""
    with subprocess.Popen([sys.executable, "-c", parent]) as process, open(pipe, "rb", 0) as lifeline:
        assert lifeline.read(1) == b"x"
        process.send_signal(signal.SIGKILL)
        assert select.select([lifeline], [], [], 60)[0]
        assert lifeline.read(1) == b""
