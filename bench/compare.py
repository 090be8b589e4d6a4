"""Runs workloads natively, under unpatched DynamoRIO and under Ratel, and prints a table.

The three take turns, so that a change in the machine's speed hits them alike. Every run's output
must equal the native one.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import defences
from measuring import (
    Command,
    Row,
    compiled,
    computations,
    describe_machine,
    execute,
    milliseconds,
    own_microseconds,
    resident_mebibytes,
    rounded,
    take_turns,
    write_table,
)

# A start takes milliseconds, so it needs more rounds than a workload for a steady median.
START_ROUNDS_FACTOR = 10


def all_rows(directory: Path) -> list[Row]:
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
    return [
        *computations(directory),
        Row("`/bin/true`, start to exit", "ms", ["/bin/true"], milliseconds, START_ROUNDS_FACTOR),
        Row("`/bin/true`, peak resident", "MiB", ["/bin/true"], resident_mebibytes),
        *(Row(name, "µs", command, own_microseconds) for name, command in operations.items()),
    ]


def compare(row: Row, launchers: list[Command], rounds: int) -> str:
    values = take_turns(row, launchers, rounds)
    native, dynamorio, ratel = (statistics.median(series) for series in values)
    ratios = [ours / theirs for theirs, ours in zip(values[1], values[2], strict=True)]
    cells = [
        row.name,
        *(rounded(value, row.unit) for value in (native, dynamorio, ratel)),
        f"{ratel / native:.2f}",
        f"{ratel / dynamorio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    ]
    return f"| {' | '.join(cells)} |"


def table(directory: Path, launchers: list[Command], rounds: int, only: str) -> Iterator[str]:
    yield (
        f"Medians of {rounds} rounds ({rounds * START_ROUNDS_FACTOR} for the start); "
        "in brackets, the lowest and highest ratio of a round."
    )
    yield ""
    yield "| Workload | Native | DynamoRIO | Ratel | Ratel / native | Ratel / DynamoRIO |"
    yield "|---|--:|--:|--:|--:|--:|"
    for row in all_rows(directory):
        if only in row.name.lower():
            yield compare(row, launchers, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each workload (default: 5)")
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    parser.add_argument(
        "--only", default="", metavar="WORD", help="the rows with this in their name"
    )
    parser.add_argument(
        "--defences", action="store_true", help="compare Ratel with and without each defence"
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

    lines = [describe_machine(backend)]
    print(lines[0])
    with tempfile.TemporaryDirectory() as name:
        directory, rounds, only = Path(name), arguments.rounds, arguments.only.lower()
        for line in (
            defences.table(directory, launchers[2], rounds, only)
            if arguments.defences
            else table(directory, launchers, rounds, only)
        ):
            lines.append(line)
            print(line, flush=True)
    if arguments.write:
        write_table("defences" if arguments.defences else "table", lines)


if __name__ == "__main__":
    main()
