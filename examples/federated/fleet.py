"""Flower's own programs as local processes that talk over loopback and to nothing else."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sysconfig
import time
from importlib.metadata import version
from pathlib import Path

APP = Path(__file__).resolve().parent
HOST = "127.0.0.1"
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def children(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            found += map(int, listing.read_text().split())
    return found


def settings(values):
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


class Fleet(contextlib.ExitStack):
    """Leaving the `with` block stops every process. Each has a log and a Flower home in `folder`.

    With `certificates`, a folder that holds ca.crt, server.pem and server.key, the connections use TLS.
    """

    def __init__(self, folder, *, certificates=None):
        super().__init__()
        self.folder, self.certificates = folder.resolve(), certificates and certificates.resolve()
        self.processes, self.address = {}, None

    def log(self, name):
        return self.folder / f"{name}.log"

    def start(self, nodes, *link_options):
        if tuple(map(int, version("flwr").split(".")[:2])) < (1, 42):
            raise SystemExit(
                f"These are the commands of Flower 1.42, for Python 3.11 and later. Got {version('flwr')}."
            )
        port, *node_ports = free_ports(1 + nodes)
        self.address = f"{HOST}:{port}"
        link = node = ["--insecure"]
        if tls := self.certificates:
            link = ["--ssl-ca-certfile", tls / "ca.crt", "--ssl-certfile", tls / "server.pem"]
            link += ["--ssl-keyfile", tls / "server.key"]
            node = ["--root-certificates", tls / "ca.crt"]
        self._spawn("superlink", "flower-superlink", *link, *link_options, "--host", HOST, "--port", port)
        self._wait_for("superlink", port)
        for number, own in enumerate(node_ports):
            options = ["--superlink", self.address, "--node-config", f"partition-id={number}"]
            self._spawn(f"supernode-{number}", "flower-supernode", *node, *options, "--host", HOST, "--port", own)
        for number, own in enumerate(node_ports):
            self._wait_for(f"supernode-{number}", own)

    def run(self, app, config, *options):
        """Submit the Flower app in the folder `app`, and yield the lines of its server's log until it ends."""
        trust = {"root-certificates": str(self.certificates / "ca.crt")} if self.certificates else {"insecure": True}
        lines = ["[superlink.fleet]", settings({"address": self.address}), settings(trust)]
        (self.folder / "flwr").mkdir(exist_ok=True)
        (self.folder / "flwr" / "config.toml").write_text("\n".join(lines))
        process = self._spawn("flwr", "flwr", "run", app, "fleet", "--stream", "-c", settings(config), *options)
        with self.log("flwr").open(errors="replace") as log:
            line = ""
            while True:
                ended = process.poll() is not None
                line += log.readline()
                if line.endswith("\n"):
                    yield line.rstrip()
                    line = ""
                elif ended:
                    return
                else:
                    self._check("superlink")
                    time.sleep(0.05)

    def kill(self, name):
        """Like a power cut: the process and its children get no chance to say goodbye."""
        if process := self.processes.pop(name, None):
            # The SuperLink gives one child a process group of its own.
            for group in [process.pid, *children(process.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
            process.wait()

    def _spawn(self, name, *command):
        # Flower's programs start one another by name, also when the virtual environment is not activated.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
        variables = {"PATH": path, "FLWR_HOME": str(self.folder / name), "PYTHONUNBUFFERED": "1", "no_proxy": HOST}
        with self.log(name).open("w") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | QUIET | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self.kill, name)
        return self.processes[name]

    def _check(self, name):
        if self.processes[name].poll() is not None:
            raise RuntimeError(f"{name} has stopped:\n{self.log(name).read_text()}")

    def _wait_for(self, name, port):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            self._check(name)
            with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
                return
            time.sleep(0.1)
        raise TimeoutError(f"{name} does not listen:\n{self.log(name).read_text()}")
