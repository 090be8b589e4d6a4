"""A folder with a manifest, for the tests of signed images: the fixture `project`."""

import json
import subprocess
import textwrap

import tomllib

import harness

PYTHON = "/usr/bin/python3"
TOOLS = "cat cp chmod dd env head ln ls mkdir mv rm sh sleep"
MODULES = "ctypes, fcntl, hashlib, json, mmap, random, select, socket, sqlite3, ssl, subprocess"

# It makes a failure a value, so that a script can print what each of many calls gives.
PRELUDE = """\
import errno, os, sys
def attempt(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except OSError as error:
        return errno.errorcode[error.errno]
def read(path):
    return attempt(lambda: open(path).read())
def write(path, text):
    def whole():
        with open(path, "w") as file:
            return file.write(text)
    return attempt(whole)
"""


def toml(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {toml(part)}" for key, part in value.items())
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, default=str)


def manifest_text(keys):
    return "".join(f"{key} = {toml(value)}\n" for key, value in keys.items())


def new_key(path):
    subprocess.run(
        ["openssl", "genrsa", "-3", "-out", path, "3072"], check=True, capture_output=True
    )
    return path


class Project:
    def __init__(self, directory, ratel, environment, system_files, key):
        self.directory, self.ratel, self.key = directory, ratel, key
        self.environment, self.system_files = environment, system_files
        directory.mkdir()

    def __truediv__(self, name):
        return self.directory / name

    def write(self, files):
        for name, contents in files.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_bytes(harness.as_bytes(contents))

    def run_anything(self, argv, env=None, **how):
        return harness.execute(
            argv, self.environment | (env or {}), **({"cwd": self.directory} | how)
        )

    def start(self, argv):
        variables = {name: value for name, value in self.environment.items() if value is not None}
        if argv[1] == "run":
            argv = [*argv[:2], *harness.naming_backend(argv[2:], variables)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(argv, env=variables, cwd=self.directory, text=True, **pipes)

    def command(self, *words, **how):
        if words[0] in ("run", "profile"):
            variables = self.environment | (how.get("env") or {})
            words = [words[0], *harness.naming_backend(words[1:], variables)]
        return self.run_anything([self.ratel, *words], **how)

    def init(self, script, *options, **how):
        """Watches a script of Python's. Gives the result, and the manifest as a dictionary."""
        self.write({"main.py": PRELUDE + textwrap.dedent(script)})
        result = self.command("init", *options, "--", PYTHON, "main.py", **how)
        return result, self.manifest()

    def manifest(self):
        path = self / "ratel.toml"
        return tomllib.loads(path.read_text()) if path.exists() else None

    def sign_as_is(self, image="app.img"):
        """Signs the manifest as it is."""
        result = self.command("sign", "--key", self.key, "-o", image)
        assert result.status == 0, result
        return result

    def signed_output(self, **how):
        """Signs the manifest as it is, and gives what a run prints. Ratel must have no word."""
        self.sign_as_is()
        result = self.command("run", "app.img", **how)
        assert (result.status, result.stderr) == (0, ""), result
        return result.stdout

    def without(self, test_build, defence):
        """The variables with which to sign an image that lacks a defence."""
        self.ratel = test_build
        return {"RATEL_TEST_DISABLE": defence}

    def succeed(self, *words, **how):
        result = self.command(*words, **how)
        assert result.status == 0, result
        return result.stdout

    def write_manifest(self, trusted=(), plain=(), **keys):
        """By default the program is Python, and the host gives its arguments."""
        defaults = {
            "program": PYTHON,
            "host_arguments": True,
            "trusted": [*self.system_files, *trusted],
            "plain": [*plain],
        }
        self.write({"ratel.toml": manifest_text(defaults | keys)})

    def sign(self, image="app.img", env=None, key=None, **keys):
        """Gives what `ratel measure` would."""
        self.write_manifest(**keys)
        options = ["--json", "--force", "--key", key or self.key, "-o", image]
        return json.loads(self.succeed("sign", *options, env=env))

    @staticmethod
    def script(text):
        return ["-I", "-u", "-c", PRELUDE + textwrap.dedent(text)]

    def run(self, text, *arguments, image="app.img", options=(), **how):
        """Runs a script of Python's in the image."""
        return self.command("run", *options, image, *self.script(text), *arguments, **how)

    def output(self, text, *arguments, **how):
        """The same, for a script that must succeed with no word from Ratel."""
        result = self.run(text, *arguments, **how)
        assert (result.status, result.stderr) == (0, ""), result
        return result.stdout
