"""Signed images of the workloads, as `init` and `sign` make them with no edits."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from scratch import RunFailed, Scratch, output_of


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
) -> str:
    """`arguments` are those of `ratel init`."""
    manifest = Path(tempfile.mkdtemp(dir=scratch.directory)) / "ratel.toml"
    image = manifest.with_name("image")
    for command in (
        [ratel, "init", "-o", str(manifest), *arguments],
        [ratel, "sign", str(manifest), "--key", str(signing_key(scratch)), "-o", str(image)],
    ):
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
