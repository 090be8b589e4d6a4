"""Running commands, and making and reading their directories. `conftest.py` has the fixtures."""

import hashlib
import os
import re
import socket
import stat
import struct
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
SOURCES = sorted([*PROGRAMS.glob("*.c"), *PROGRAMS.glob("*.cc")])
WORKLOADS = ROOT / "tests" / "workloads"
CLIENTS = ROOT / "tests" / "clients"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute()

# A broken runtime usually hangs. This is far above what any test needs on a busy machine.
TIMEOUT_SECONDS = 120
FILE_TIME = 1_000_000_000
# The status of a native run that lacks something on this machine. Its stderr says what.
SKIP_STATUS = 77


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    stats: dict | None = None


def execute(argv, env, stdin=b"", **options):
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": TIMEOUT_SECONDS}
    source = {"input": as_bytes(stdin)} if isinstance(stdin, str | bytes) else {"stdin": stdin}
    done = subprocess.run(
        [word if isinstance(word, bytes) else str(word) for word in argv],
        env={name: value for name, value in env.items() if value is not None},
        check=False,
        **(defaults | source | options),
    )
    return Result(done.returncode, as_text(done.stdout), as_text(done.stderr))


def naming_backend(options, env):
    """With only RATEL_BACKEND, a release image warns of the simulator."""
    is_named = any(str(word).startswith("--backend") for word in options)
    backend = env.get("RATEL_BACKEND")
    return [*options] if is_named or not backend else [f"--backend={backend}", *options]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=None):
    deadline = time.monotonic() + (seconds or TIMEOUT_SECONDS)
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def as_bytes(data):
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def as_text(data):
    """Loses nothing: `as_bytes` gives binary output back."""
    return (data or b"").decode(errors="surrogateescape")


def populate(directory, files):
    """Makes a directory that is the same every time. Files that start with #! are executable."""
    directory.mkdir()
    for name, contents in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_bytes(contents))
        if as_bytes(contents).startswith(b"#!"):
            path.chmod(0o755)
    for path in [directory, *directory.rglob("*")]:
        os.utime(path, (FILE_TIME, FILE_TIME))


def snapshot(directory):
    """Each file's type, mode, link count and contents."""
    return {str(path.relative_to(directory)): describe(path) for path in directory.rglob("*")}


def describe(path):
    status = path.lstat()
    description = (stat.filemode(status.st_mode), status.st_nlink)
    if path.is_symlink():
        return (*description, str(path.readlink()))
    if path.is_file() and os.access(path, os.R_OK):
        return (*description, status.st_size, hashlib.sha256(path.read_bytes()).hexdigest())
    return description


def embedded_files(ratel):
    """The ELF files of a plain run that the command embeds, by name."""
    command = ratel.read_bytes()
    found = {}
    for match in list(re.finditer(rb"\x7fELF\x02\x01\x01\0{9}[\2\3]\0>\0", command))[1:]:
        sections, count = struct.unpack_from("<Q12xH", command, match.start() + 40)
        if count == 0:
            continue  # The vDSO, which lies in the runtime.
        elf = command[match.start() : match.start() + sections + 64 * count]
        if b"DynamoRIO" in elf and b"dr_register_bb_event" in elf:
            name = "debug translator" if b"Exit from system call" in elf else "translator"
        elif b"_DR_CLIENT_AVX512_CODE_IN_USE_" in elf:
            continue  # An extension or a tool: they are in C, whose header defines this.
        elif b"dr_client_main" in elf:
            name = "monitors"
        elif b"ratel_gate" in elf:
            name = "runtime"
        else:
            name = f"stub {sum(name.startswith('stub') for name in found)}"
        assert found.get(name, elf) == elf
        found[name] = elf
    return found
