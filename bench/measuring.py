"""Ways to run a command once, natively or under a translator, and to measure it."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from images import make_image
from results import DYNAMORIO, SIGNED, Counts, Sample
from scratch import Command, RunFailed, Scratch

GRACE_SECONDS, WORST_SLOWDOWN = 40, 10
# By working directory and command.
IMAGES: dict[tuple[Path, tuple[str, ...]], str] = {}


@dataclass(frozen=True)
class Launcher:
    name: str
    prefix: tuple[str, ...] = ()
    has_stats: bool = False

    def command(self, program: Command, stats: Path) -> Command:
        return [*self.prefix, *(["--stats", str(stats), "--"] if self.has_stats else []), *program]

    def counts(self, stats: Path) -> Counts | None:
        if not self.has_stats:
            return None
        try:
            fields = json.loads(stats.read_text())
        except (OSError, ValueError) as error:
            raise RunFailed("it wrote no statistics") from error
        run = fields["run"]
        pages, seconds = run["pages_accepted"], run["seconds_on_hardware"]
        return Counts(run["exits"], fields["ocalls"], pages, seconds)


@dataclass(frozen=True)
class Outcome:
    """`output` must equal the native run's."""

    sample: Sample
    output: bytes
    messages: str = ""


Measure = Callable[[Launcher], Outcome]


@dataclass(frozen=True)
class Program:
    command: Command
    directory: Path | None = None
    stdin: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    dynamorio_options: str = ""
    timeout_seconds: int = 300
    outputs: Sequence[Path] = ()
    # For a program that plain DynamoRIO runs but cannot end: what it says last, on stderr.
    final_message: bytes = b""
    # For a signed image: a directory to encrypt.
    encrypted: str = ""


def describe_failure(status: int, messages: str) -> str:
    ending = f"status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
    last_line = messages.strip().rpartition("\n")[2][:160]
    return f"{ending}: {last_line}" if last_line else ending


def stop_at(words: bytes, log: Path, timer: subprocess.Popen[bytes]) -> bool:
    while timer.poll() is None:
        if words in log.read_bytes():
            timer.send_signal(signal.SIGALRM)
            return True
        time.sleep(0.02)
    return False


def written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None


def image_of(scratch: Scratch, program: Program, ratel: str, environment: dict[str, str]) -> str:
    directory = program.directory or scratch.directory
    if (key := (directory, tuple(program.command))) not in IMAGES:
        options = ["--encrypt", program.encrypted] if program.encrypted else []
        arguments = [*options, "--", *program.command]
        IMAGES[key] = make_image(scratch, ratel, arguments, directory, environment)
    return IMAGES[key]


def run_once(scratch: Scratch, program: Program, launcher: Launcher) -> Outcome:
    environment = {**os.environ, **program.environment}
    environment.pop("DYNAMORIO_OPTIONS", None)
    if launcher.name == DYNAMORIO and program.dynamorio_options:
        environment["DYNAMORIO_OPTIONS"] = program.dynamorio_options
    command = program.command
    if launcher.name == SIGNED:
        command = [image_of(scratch, program, launcher.prefix[0], environment)]
    before = {path: written_at(path) for path in program.outputs}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch.directory)))
        report, stats, stdout, stderr = (folder / name for name in ("time", "stats", "out", "err"))
        timed = [scratch.compiled("time_command"), str(report), str(program.timeout_seconds)]
        # Files, since a reader of pipes would compete for the cores.
        timer = subprocess.Popen(
            [*timed, *scratch.wrapper, *launcher.command(command, stats)],
            stdin=stack.enter_context(open(program.stdin or os.devnull, "rb")),
            stdout=stack.enter_context(stdout.open("wb")),
            stderr=stack.enter_context(stderr.open("wb")),
            cwd=program.directory or scratch.directory,
            env=environment,
        )
        may_hang = launcher.name == DYNAMORIO and program.final_message
        was_stopped = may_hang and stop_at(program.final_message, stderr, timer)
        if timer.wait():
            raise RunFailed(describe_failure(timer.returncode, "it was interrupted"))
        seconds, cpu_seconds, resident_kib, status = map(float, report.read_text().split())
        messages = stderr.read_text(errors="replace")
        if seconds >= program.timeout_seconds:
            raise RunFailed(f"stopped after {program.timeout_seconds} s")
        if status and not (was_stopped and status == signal.SIGKILL):
            raise RunFailed(describe_failure(os.waitstatus_to_exitcode(int(status)), messages))
        for path in program.outputs:
            # The file of the run before would pass any comparison.
            if written_at(path) in (None, before[path]):
                raise RunFailed(f"it did not write {path.name}")
        output = b"\n\0\n".join(path.read_bytes() for path in (stdout, *program.outputs))
        sample = Sample(seconds, 1, resident_kib / 1024, launcher.counts(stats), cpu_seconds)
        return Outcome(sample, output, messages)


def whole_run(scratch: Scratch, program: Program) -> Measure:
    """From start to exit. The first run sets the others' timeout, so a hang costs little."""
    limited: list[Program] = []

    def measure(launcher: Launcher) -> Outcome:
        outcome = run_once(scratch, limited[0] if limited else program, launcher)
        if not limited:
            timeout = round(GRACE_SECONDS + WORST_SLOWDOWN * outcome.sample.seconds)
            limited.append(replace(program, timeout_seconds=timeout))
        return outcome

    return measure


def repeated(scratch: Scratch, command: Command, milliseconds: float, weight: int = 1) -> Measure:
    """For a program that uses `timing.h`. Each of its operations counts as `weight`."""

    def run_for(limit: float, launcher: Launcher) -> Outcome:
        program = Program([command[0], f"{limit:g}", *command[1:]], timeout_seconds=GRACE_SECONDS)
        return run_once(scratch, program, launcher)

    @cache
    def overhead(launcher: Launcher) -> Counts | None:
        return run_for(0, launcher).sample.counts

    def measure(launcher: Launcher) -> Outcome:
        outcome = run_for(milliseconds * max(scratch.scale, 0.25), launcher)
        try:
            own = [line for line in outcome.messages.splitlines() if not line.startswith("ratel:")]
            seconds, operations = map(float, own[-1].split())
        except (ValueError, IndexError) as error:
            raise RunFailed(f"it printed no time, but {outcome.messages[-160:]!r}") from error
        counts = outcome.sample.counts
        if counts and (idle := overhead(launcher)):
            counts = counts.less(idle)
        return replace(outcome, sample=Sample(seconds, operations * weight, counts=counts))

    return measure
