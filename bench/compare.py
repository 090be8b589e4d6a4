"""Runs workloads natively, under unpatched DynamoRIO and under Ratel, and prints a table.

The three take turns, so that a change in the machine's speed hits them alike. Every run's output
must equal the native one.
"""

import argparse
import json
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
PAGE = BENCH.parent / "docs" / "performance.md"
TABLE_IN_PAGE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)

# A start takes milliseconds, so it needs more rounds than a workload for a steady median.
START_ROUNDS_FACTOR = 10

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
    execute(["gcc", "-O2", "-pthread", str(BENCH / "workloads" / f"{name}.c"), "-o", program])
    return program


def write_text_sample(path: Path) -> None:
    generator = random.Random(1)
    words = [generator.randbytes(generator.randint(1, 5)).hex() for _ in range(20_000)]
    path.write_text(" ".join(generator.choices(words, k=6_000_000)))


def all_rows(directory: Path) -> list[Row]:
    workloads, text_sample = BENCH / "workloads", directory / "words"
    write_text_sample(text_sample)
    threads, processes = compiled("threads", directory), compiled("processes", directory)
    operations = {
        "Create and join a thread": [threads, "create", "3000"],
        "Raise and handle a signal": [threads, "signal", "100000"],
        "Contended mutex, 2 threads": [threads, "mutex", "2"],
        "Contended mutex, 16 threads": [threads, "mutex", "16"],
        "Fork and wait": [processes, "fork", "0", "0"],
        "Fork and wait, 100 GiB reserved": [processes, "fork", "0", "102400"],
        "Fork and wait, 10 MiB touched": [processes, "fork", "10", "0"],
        "Fork and wait, 100 MiB touched": [processes, "fork", "100", "0"],
        "Spawn `/bin/true` and wait": [processes, "spawn", "0", "0"],
    }
    queries = (workloads / "queries.sql").read_text()
    return [
        Row("bzip2", "s", ["bzip2", "--stdout", str(text_sample)], seconds),
        Row("Lua", "s", ["lua5.4", str(workloads / "mixed.lua")], seconds),
        Row("Python", "s", ["/usr/bin/python3", str(workloads / "mixed.py")], seconds),
        Row("SQLite, in memory", "s", ["sqlite3", ":memory:", queries], seconds),
        Row("`/bin/true`, start to exit", "ms", ["/bin/true"], milliseconds, START_ROUNDS_FACTOR),
        Row("`/bin/true`, peak resident", "MiB", ["/bin/true"], resident_mebibytes),
        *(Row(name, "µs", command, own_microseconds) for name, command in operations.items()),
    ]


def compare(row: Row, launchers: list[Command], rounds: int) -> str:
    values: list[list[float]] = [[] for _ in launchers]
    for _ in range(rounds * row.rounds_factor):
        samples = [row.measure([*launcher, *row.command]) for launcher in launchers]
        for launcher, sample, series in zip(launchers, samples, values, strict=True):
            if sample.output != samples[0].output:
                sys.exit(f"{row.name}: the output under {launcher} differs from the native one")
            series.append(sample.value)

    native, dynamorio, ratel = (statistics.median(series) for series in values)
    ratios = [ours / theirs for theirs, ours in zip(values[1], values[2], strict=True)]
    cells = [
        row.name,
        *(f"{float(f'{value:.3g}'):,g} {row.unit}" for value in (native, dynamorio, ratel)),
        f"{ratel / native:.2f}",
        f"{ratel / dynamorio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    ]
    return f"| {' | '.join(cells)} |"


def describe_machine(backend: str, rounds: int) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    kernel = ".".join(platform.release().split(".")[:2])
    return (
        f"{processor}, {len(os.sched_getaffinity(0))} cores, Linux {kernel}, backend `{backend}`. "
        f"Medians of {rounds} rounds ({rounds * START_ROUNDS_FACTOR} for the start); "
        "in brackets, the lowest and highest ratio of a round."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each workload (default: 5)")
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    parser.add_argument(
        "--only", default="", metavar="WORD", help="the rows with this in their name"
    )
    arguments = parser.parse_args()
    if arguments.only and arguments.write:
        parser.error("--write needs every row; leave out --only")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    ratel = str(arguments.binaries / "ratel")
    info = json.loads(execute([ratel, "info", "--json"]).stdout)
    backend = os.environ.get("RATEL_BACKEND", info["default_backend"])
    launchers = [
        [],
        [str(arguments.binaries / "dynamorio-baseline")],
        [ratel, "run", "--backend", backend],
    ]
    # The first run makes the debug key.
    execute([*launchers[2], "/bin/true"])

    lines = [
        describe_machine(backend, arguments.rounds),
        "",
        "| Workload | Native | DynamoRIO | Ratel | Ratel / native | Ratel / DynamoRIO |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    print("\n".join(lines), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        for row in all_rows(Path(directory)):
            if arguments.only.lower() not in row.name.lower():
                continue
            lines.append(compare(row, launchers, arguments.rounds))
            print(lines[-1], flush=True)

    if arguments.write:
        table = "\n".join(lines) + "\n"
        PAGE.write_text(TABLE_IN_PAGE.sub(lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
