"""Runs a Flower server (SuperLink) and its clients (SuperNodes) as local processes, for trying out a Flower app.

The processes talk to one another over loopback, and to nothing else.
"""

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
MIN_FLOWER_VERSION = (1, 42)
START_TIMEOUT_SECONDS = 120
# These stop Flower from contacting the internet.
OFFLINE_VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def free_ports(count):
    ports = []
    with contextlib.ExitStack() as stack:  # All sockets stay open until the end, so that their ports differ.
        for _ in range(count):
            server = stack.enter_context(socket.create_server((HOST, 0)))
            ports.append(server.getsockname()[1])
    return ports


def child_pids(pid):
    pids = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            pids += map(int, listing.read_text().split())
    return pids


def format_settings(values):
    """Return `name=value` pairs in the TOML syntax of Flower's options and config files."""
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


class Fleet(contextlib.ExitStack):
    """A set of Flower processes, which all stop when the `with` block ends.

    Each has a log and a Flower home in `folder`.

    With `certificates`, a folder that holds ca.crt, server.pem and server.key, the connections use TLS.
    """

    def __init__(self, folder, *, certificates=None):
        super().__init__()
        self.folder = folder.resolve()
        self.certificates = certificates.resolve() if certificates else None
        self.processes = {}
        self.address = None  # The SuperLink's, once it has started.

    def log(self, name):
        return self.folder / f"{name}.log"

    def start(self, node_count, *link_options):
        """Start the SuperLink and `node_count` SuperNodes, and wait until all of them listen."""
        installed = version("flwr")
        major, minor = installed.split(".")[:2]
        if (int(major), int(minor)) < MIN_FLOWER_VERSION:
            raise SystemExit(f"These are the commands of Flower 1.42, for Python 3.11 and later. Got {installed}.")
        link_port, *node_ports = free_ports(1 + node_count)
        self.address = f"{HOST}:{link_port}"
        link_security = ["--insecure"]
        node_security = ["--insecure"]
        if tls := self.certificates:
            link_security = ["--ssl-ca-certfile", tls / "ca.crt", "--ssl-certfile", tls / "server.pem"]
            link_security += ["--ssl-keyfile", tls / "server.key"]
            node_security = ["--root-certificates", tls / "ca.crt"]

        self._spawn("superlink", "flower-superlink", *link_security, *link_options, "--host", HOST, "--port", link_port)
        self._wait_until_listening("superlink", link_port)
        for number, port in enumerate(node_ports):
            options = ["--superlink", self.address, "--node-config", f"partition-id={number}"]
            options += ["--host", HOST, "--port", port]
            self._spawn(f"supernode-{number}", "flower-supernode", *node_security, *options)
        for number, port in enumerate(node_ports):
            self._wait_until_listening(f"supernode-{number}", port)

    def run(self, app, config, *options):
        """Submit the Flower app in the folder `app`, and yield the lines of its server's log until it ends."""
        trust = {"root-certificates": str(self.certificates / "ca.crt")} if self.certificates else {"insecure": True}
        lines = ["[superlink.fleet]", format_settings({"address": self.address}), format_settings(trust)]
        (self.folder / "flwr").mkdir(exist_ok=True)
        (self.folder / "flwr" / "config.toml").write_text("\n".join(lines))
        process = self._spawn("flwr", "flwr", "run", app, "fleet", "--stream", "-c", format_settings(config), *options)
        with self.log("flwr").open(errors="replace") as log:
            line = ""
            while True:
                has_ended = process.poll() is not None  # This comes before the read, so that no last line is missed.
                line += log.readline()
                if line.endswith("\n"):
                    yield line.rstrip()
                    line = ""
                elif has_ended:
                    return
                else:
                    self._check_running("superlink")
                    time.sleep(0.05)

    def kill(self, name):
        """Kill the process and its children without warning, as a power cut would."""
        if process := self.processes.pop(name, None):
            # The SuperLink gives one child a process group of its own.
            for group in [process.pid, *child_pids(process.pid)]:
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
                env=os.environ | OFFLINE_VARIABLES | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self.kill, name)
        return self.processes[name]

    def _check_running(self, name):
        if self.processes[name].poll() is not None:
            raise RuntimeError(f"{name} has stopped:\n{self.log(name).read_text()}")

    def _wait_until_listening(self, name, port):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self._check_running(name)
            with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
                return
            time.sleep(0.1)
        raise TimeoutError(f"{name} does not listen:\n{self.log(name).read_text()}")
