"""Takes one command through `ratel init` and `ratel sign`, to run in an encrypted directory.

The manifest is used as `init` wrote it. The command's working directory keeps its path inside the
enclave, while `--base` puts the ciphertext elsewhere on the host. So the plaintext stays where
native commands can use it. A second image, of `copy_tree` with the same signer and product id, has
the same sealing key, and copies the files in before the run and out after it.
"""

from dataclasses import dataclass
from pathlib import Path

import tomllib

import harness
import signing


class SigningFailed(AssertionError):
    """`init` wrote no manifest that can be signed."""


@dataclass
class SignedCommand:
    """The methods whose names end in `_argv` only say what to run."""

    ratel: Path
    key: Path
    copy_tree: Path
    environment: dict
    # The working directory. `init` keeps its path because HOME names it.
    work: Path
    # For the manifests, the images and the ciphertext.
    folder: Path

    def __post_init__(self):
        self.manifest = self.folder / "program.toml"
        self.ciphertext = self.folder / "ciphertext"
        self.copied_out = self.folder / "copied-out"
        self.ciphertext.mkdir(parents=True)
        self.copied_out.mkdir()

    def init_argv(self, variables=()):
        """The command follows. The host may set the variables with these names."""
        passed = [f"--pass-env={name}" for name in variables]
        return [self.ratel, "init", "-o", self.manifest, "--encrypt", ".", *passed]

    def sign(self):
        if not self.manifest.exists():
            raise SigningFailed("`init` wrote no manifest")
        manifest = tomllib.loads(self.manifest.read_text())
        copier = {
            "program": self.copy_tree,
            "host_arguments": True,
            "product_id": manifest["product_id"],
            "security_version": manifest["security_version"],
            "encrypted": [{"path": "/encrypted", "host": self.ciphertext}],
            "plain": [
                {"path": "/in", "host": self.work},
                {"path": "/out", "host": self.copied_out},
            ],
        }
        (self.folder / "copier.toml").write_text(signing.manifest_text(copier))
        for name in ["program", "copier"]:
            argv = [self.ratel, "sign", f"{name}.toml", "--key", self.key, "-o", f"{name}.img"]
            result = harness.execute(argv, self.environment, cwd=self.folder)
            if result.status != 0:
                raise SigningFailed(result.stderr)

    def image_argv(self, name, *options):
        options = harness.naming_backend(options, self.environment)
        return [self.ratel, "run", *options, self.folder / f"{name}.img"]

    def copy_in_argv(self):
        return [*self.image_argv("copier"), "/in", "/encrypted"]

    def run_argv(self, options=()):
        return self.image_argv("program", "--base", self.ciphertext, *options)

    def copy_out_argv(self):
        return [*self.image_argv("copier"), "/encrypted", "/out"]
