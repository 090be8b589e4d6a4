"""Debian's PostgreSQL under `pgbench`, natively or as an image from `init` and `sign`."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from groups.servers import free_port
from images import signing_key
from measuring import Outcome
from results import Sample
from scratch import Command, RunFailed, Scratch, output_of

TOOLS = Path("/usr/lib/postgresql/15/bin")


class Postgresql:
    def __init__(self, scratch: Scratch, ratel: str) -> None:
        if not TOOLS.exists():
            raise RunFailed("PostgreSQL 15 is not installed")
        self.scratch, self.port = scratch, str(free_port())
        self.folder = scratch.directory / f"postgresql-{self.port}"
        self.folder.mkdir()
        self.folder.chmod(0o777)
        scratch.directory.chmod(0o711)
        self.ratel = str(shutil.copy(ratel, self.folder / "ratel"))
        self.client = ["-h127.0.0.1", f"-p{self.port}", "-Upostgres", "postgres"]

    def command(self, data: str) -> Command:
        first = f"[ -e {data}/PG_VERSION ] || {TOOLS}/initdb -A trust -U postgres {data}"
        then = f"exec {TOOLS}/postgres -D {data} -k '' -p {self.port} -h 127.0.0.1"
        return ["sh", "-ec", f"{first}; {then}"]

    def signed(self, data: str, key: str, *options: str) -> Command:
        """`key` is empty, or starts with `=`. The command ends with the image."""
        manifest, image = self.folder / f"{data}.toml", self.folder / f"{data}.img"
        watch = [self.ratel, "init", f"--output={manifest}", f"--encrypt={data}{key}", *options]
        with self.running([*watch, "--", *self.command(data)]):
            pass
        output_of(self.ratel, "sign", manifest, "--key", signing_key(self.scratch), "-o", image)
        return [self.ratel, "run", str(image)]

    @contextmanager
    def running(self, command: Command) -> Iterator[None]:
        """It refuses to run as root."""
        as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        with (self.folder / "log").open("wb") as log:
            server = subprocess.Popen(
                [*(as_user if os.geteuid() == 0 else []), "env", f"HOME={self.folder}", *command],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while subprocess.call([TOOLS / "pg_isready", "--quiet", *self.client[:-1]]):
                if server.poll() is not None:
                    raise RunFailed((self.folder / "log").read_text()[-200:])
                time.sleep(0.1)
            output_of(TOOLS / "pgbench", "--initialize", *self.client)
            yield
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()

    def pgbench(self, command: Command) -> Outcome:
        seconds = self.scratch.scaled(10)
        with self.running(command):
            report = output_of(TOOLS / "pgbench", "-n", "-c4", f"-T{seconds}", *self.client)
        return Outcome(Sample(1, float(re.findall(rb"tps = ([\d.]+)", report)[0])), b"")
