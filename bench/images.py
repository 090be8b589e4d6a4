"""Signed images of the workloads, as `init` and `sign` make them with no edits."""

import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from scratch import Command, RunFailed, Scratch, output_of


def signing_key(scratch: Scratch) -> Path:
    key = scratch.directory / "key.pem"
    if not key.exists():
        output_of("openssl", "genrsa", "-3", "-out", key, "3072")
    return key


def make_image(
    scratch: Scratch,
    ratel: str,
    arguments: Sequence[str],
    directory: Path,
    environment: Mapping[str, str],
    watch: Callable[[Command], None] | None = None,
) -> str:
    """`arguments` are those of `ratel init`. `watch` runs that for a server, with clients."""
    manifest = Path(tempfile.mkdtemp(dir=scratch.directory)) / "ratel.toml"
    image = manifest.with_name("image")
    init = [ratel, "init", "-o", str(manifest), *arguments]
    sign = [ratel, "sign", str(manifest), "--key", str(signing_key(scratch)), "-o", str(image)]
    if watch:
        watch(init)
    for command in [sign] if watch else [init, sign]:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=directory,
            env=environment,
            check=False,
        )
        if done.returncode != 0:
            messages = " ".join(done.stderr.decode(errors="replace").split())
            raise RunFailed(f"`ratel {command[1]}` failed: {messages[-400:]}")
    return str(image)


def as_debug_image(scratch: Scratch, ratel: str, image: str) -> str:
    """For one that `make_image` has given."""
    manifest, twin = Path(image).with_name("ratel.toml"), f"{image}.debug"
    manifest.write_text(f"debug = true\n{manifest.read_text()}")
    output_of(ratel, "sign", manifest, "--key", signing_key(scratch), "-o", twin)
    return twin
