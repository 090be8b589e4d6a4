"""Each program in programs/ must also behave as it does natively when it is a signed image that
works in an encrypted directory. `programs/signed_failures.txt` has the lines that still differ."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import harness
import signed_failures
from harness import PROGRAMS, SOURCES
from signed_command import SigningFailed

FAILURES = signed_failures.read(PROGRAMS / "signed_failures.txt", {it.stem for it in SOURCES})
# What runs without `--full`: those whose subject is files, descriptors or processes.
SAMPLE = re.compile(
    "(process|self)_.*|memory_(files|own_view|truncation)|signal_(restart|waiting)|thread_(descriptors|races)"
    "|calls_(?!clocks|futex2|keys|requeue_pi|time).*"
)


class NotAsListed(Exception):
    """Not an AssertionError, so that it also fails a program that is expected to fail."""


@pytest.fixture
def top():
    """Some programs change their user, who could not enter `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="ratel-signed-") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def run_in(environment):
    """A program that fails may leave children, so this waits only for the first process."""

    def run_in(work, argv):
        variables = environment | {"HOME": str(work)}
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                argv,
                env={name: value for name, value in variables.items() if value is not None},
                cwd=work,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )
            try:
                process.wait(harness.TIMEOUT_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            texts = (os.pread(file.fileno(), 1 << 24, 0) for file in (stdout, stderr))
            return harness.Result(process.returncode, *map(harness.as_text, texts))

    return run_in


def as_lines(result, directory):
    files = sorted(harness.snapshot(directory).items())
    return [
        *result.stdout.splitlines(),
        *(f"stderr: {line}" for line in result.stderr.splitlines()),
        f"status: {result.status}",
        *(f"file {name}: {' '.join(map(str, facts))}" for name, facts in files),
    ]


def signed_lines(command, program, run_in, options):
    variables = [name for name, value in command.environment.items() if value is not None]
    run_in(command.work, [*command.init_argv(variables), "--", program])
    try:
        command.sign()
    except SigningFailed as error:
        return [f"sign: {str(error).splitlines()[0]}"]
    result = run_in(command.work, command.run_argv(options))
    copied = run_in(command.work, command.copy_out_argv())
    if copied != harness.Result(0, "", ""):
        raise NotAsListed(f"what the program left cannot be read: {copied}")
    return as_lines(result, command.copied_out)


def check_the_list(listed, native, signed):
    """An expected failure must not hide another in the same program."""

    def matches(pattern, line):
        return re.fullmatch(".*".join(map(re.escape, pattern.split("..."))), line.strip())

    differing = [line if line.strip() else "(empty)" for line in Counter(signed) - Counter(native)]
    if len(signed) < len(native):
        differing.append("(fewer lines)")
    unlisted = [line for line in differing if not any(matches(it, line) for it in listed)]
    # On another kernel or file system, a listed line may be the native one too.
    mended = [it for it in listed if not any(matches(it, line) for line in [*differing, *signed])]
    if unlisted or mended:
        raise NotAsListed(
            "\n    ".join(["\nThese lines differ from Linux's, and are not listed:", *unlisted])
            + "\n    ".join(["\nThese are listed, and no longer occur:", *mended])
        )


def expecting_its_result(source):
    marks = signed_failures.marks(FAILURES.get(source.stem, []))
    if not SAMPLE.fullmatch(source.stem):
        marks.append(pytest.mark.full)
    return pytest.param(source, id=source.stem, marks=marks)


@pytest.mark.parametrize("source", [expecting_its_result(source) for source in SOURCES])
def test_signed_program(source, compile_c, run_in, signed_command, added_options, top):
    program, work = shutil.copy(compile_c(source), top), top / "work"
    harness.populate(work, {})
    result = run_in(work, [program])
    if result.status == harness.SKIP_STATUS:
        pytest.skip(result.stderr)
    if result.status != 0 or not result.stdout:
        raise NotAsListed(f"the native run is broken: {result}")
    native = as_lines(result, work)
    shutil.rmtree(work)

    harness.populate(work, {})
    signed = signed_lines(signed_command(work, top / "signed"), program, run_in, added_options)
    if source.stem in FAILURES and signed != native:
        check_the_list([line for it in FAILURES[source.stem] for line in it.lines], native, signed)
    assert signed == native
