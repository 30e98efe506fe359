"""Real servers on loopback, for the remote tests."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ext
from ext.errors import RemoteError

OPS = Path(__file__).with_name("remote_ops.py")


class Server:
    def __init__(self, *options, env=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "ext", "serve", "--port", "0", "--import", OPS, *options]
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **(env or {})},
        )
        self.banner = self.process.stdout.readline()
        assert self.banner, self.log()
        self.address = self.banner.split()[-1]
        self.endpoint = self.address.removeprefix("remote://")
        self._devices = []

    def connect(self, suffix="", **options):
        """A connection of its own: a server that wants no token takes any, and each names another connection."""
        options.setdefault("token", f"client{len(self._devices)}")
        self._devices.append(ext.device(self.address + suffix, **options))
        return self._devices[-1]

    def hang_up(self):
        for device in self._devices:
            with contextlib.suppress(RemoteError):
                device.close()

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()
        self.hang_up()
        self._log.close()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
