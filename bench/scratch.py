"""The scratch folder of a run, with the programs and inputs that are made in it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parent / "workloads"
# The distribution's programs come before any of a virtual environment.
SYSTEM_PATH = "/usr/bin:/usr/sbin:/usr/games"

Command = list[str]


class RunFailed(Exception):
    """One workload cannot be made or run. The others go on."""


def installed(name: str) -> str:
    path = shutil.which(name, path=f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}")
    if path is None:
        raise RunFailed(f"{name} is not installed")
    return path


def output_of(*command: str | Path) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0:
        messages = " ".join(done.stderr.decode(errors="replace").split())
        raise RunFailed(f"{Path(command[0]).name} ended with {done.returncode}: {messages[:400]}")
    return done.stdout


@dataclass(frozen=True)
class Scratch:
    """`scale` is the inputs' size, as a fraction of the full benchmark's.

    The words of `wrapper` come before each launcher's.
    """

    directory: Path
    scale: float = 1
    wrapper: tuple[str, ...] = ()

    def scaled(self, full_size: int) -> int:
        return max(1, round(full_size * self.scale))

    def compiled(self, name: str, compiler: str = "gcc", libraries: str = "-lm") -> str:
        program, source = self.directory / f"{name}-{compiler}", WORKLOADS / f"{name}.c"
        if not program.exists():
            output_of(installed(compiler), "-O2", "-pthread", source, libraries, "-o", program)
        return str(program)

    def file(self, name: str, contents: bytes) -> str:
        (self.directory / name).write_bytes(contents)
        return str(self.directory / name)
