"""What the benchmarks share: ways to measure a command, the CPU workloads, and the page."""

import os
import platform
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
WORKLOADS = BENCH / "workloads"
PAGE = BENCH.parent / "docs" / "performance.md"

Command = list[str]


@dataclass(frozen=True)
class Sample:
    value: float
    output: bytes


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    command: Command
    measure: Callable[[Command], Sample]
    rounds_factor: int = 1


def execute(command: Command) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command} ended with {done.returncode}: {done.stderr.decode(errors='replace')}")
    return done


def seconds(command: Command) -> Sample:
    start = time.perf_counter()
    output = execute(command).stdout
    return Sample(time.perf_counter() - start, output)


def milliseconds(command: Command) -> Sample:
    sample = seconds(command)
    return Sample(sample.value * 1000, sample.output)


def resident_mebibytes(command: Command) -> Sample:
    # A child's peak starts at its parent's, so the parent must be smaller than Python.
    done = execute(["/usr/bin/time", "--format", "%M", *command])
    return Sample(int(done.stderr.split()[-1]) / 1024, done.stdout)


def own_microseconds(command: Command) -> Sample:
    """For a program that times one operation itself, and says so on stderr."""
    done = execute(command)
    return Sample(float(done.stderr), done.stdout)


def compiled(name: str, directory: Path) -> str:
    program = str(directory / name)
    execute(["gcc", "-O2", "-pthread", str(WORKLOADS / f"{name}.c"), "-o", program])
    return program


def write_text_sample(path: Path) -> None:
    generator = random.Random(1)
    words = [generator.randbytes(generator.randint(1, 5)).hex() for _ in range(20_000)]
    path.write_text(" ".join(generator.choices(words, k=6_000_000)))


def computations(directory: Path) -> list[Row]:
    text_sample, queries = directory / "words", (WORKLOADS / "queries.sql").read_text()
    write_text_sample(text_sample)
    return [
        Row("bzip2", "s", ["bzip2", "--stdout", str(text_sample)], seconds),
        Row("Lua", "s", ["lua5.4", str(WORKLOADS / "mixed.lua")], seconds),
        Row("Python", "s", ["/usr/bin/python3", str(WORKLOADS / "mixed.py")], seconds),
        Row("SQLite, in memory", "s", ["sqlite3", ":memory:", queries], seconds),
    ]


def take_turns(row: Row, launchers: list[Command], rounds: int) -> list[list[float]]:
    """Gives each launcher's values. Every output must equal the first launcher's."""
    values: list[list[float]] = [[] for _ in launchers]
    for _ in range(rounds * row.rounds_factor):
        samples = [row.measure([*launcher, *row.command]) for launcher in launchers]
        for launcher, sample, series in zip(launchers, samples, values, strict=True):
            if sample.output != samples[0].output:
                sys.exit(f"{row.name}: the output under {launcher} differs from the native one")
            series.append(sample.value)
    return values


def rounded(value: float, unit: str) -> str:
    return f"{float(f'{value:.3g}'):,g} {unit}"


def describe_machine(backend: str) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    kernel = ".".join(platform.release().split(".")[:2])
    cores = len(os.sched_getaffinity(0))
    return f"{processor}, {cores} cores, Linux {kernel}, backend `{backend}`."


def write_table(name: str, lines: list[str]) -> None:
    place = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)
    PAGE.write_text(place.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text()))
