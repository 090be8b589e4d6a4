"""The command line of bench/run."""

import argparse
import os
from pathlib import Path

DESCRIPTION = """Runs workloads natively, under unpatched DynamoRIO and under Ratel, in turns, and
checks every output. See docs/how-to/benchmark.md."""
VARIABLES = """RATEL, RATEL_BASELINE and RATEL_TEST_BUILD name binaries to use in place of building
ratel, dynamorio-baseline and ratel-test-build."""
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parents[1] / "target"))


def binary(variable: str, name: str) -> str:
    return str(Path(os.environ.get(variable) or TARGET / "release" / name).absolute())


def parse(groups: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/run", description=DESCRIPTION, epilog=VARIABLES)
    add = parser.add_argument
    add("options", nargs="*", metavar="-- OPTION", help="for every `ratel run`: -- --sgx 1")
    add(
        "--only",
        action="append",
        default=[],
        metavar="WORD",
        help=f"a group ({', '.join(groups)}), or else the rows with this in their name; repeatable",
    )
    add("--rounds", type=int, metavar="N", help="default: 3, or 1 for --quick")
    add("--jobs", type=int, default=1, metavar="N", help="workloads of cpu and ssbd at a time")
    add(
        "--quick",
        type=float,
        nargs="?",
        const=0.1,
        metavar="FRACTION",
        help="shrink the inputs, by default to 0.1",
    )
    add("--programs", type=Path, metavar="FILE", help="add the programs of this TOML file")
    add("--defences", action="store_true", help="compare Ratel with and without each defence")
    add(
        "--output",
        type=Path,
        default=TARGET / "bench",
        metavar="DIR",
        help="for this run's results, tables and plot (default: target/bench)",
    )
    add("--write", action="store_true", help="also merge them into docs/reference/performance.md")
    add("--render", action="store_true", help="only rewrite that page from bench/results.json")
    arguments = parser.parse_args()

    if arguments.quick is not None and not 0 < arguments.quick <= 1:
        parser.error("--quick takes a fraction above 0 and at most 1")
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else 3
    if arguments.rounds < 1 or arguments.jobs < 1:
        parser.error("--rounds and --jobs must be at least 1")
    if arguments.options and not arguments.options[0].startswith("-"):
        parser.error(f"`{arguments.options[0]}` is no option of Ratel's; for rows, use --only")
    if arguments.write and (arguments.quick or arguments.options or arguments.programs):
        parser.error(
            "the page is for full inputs, default options and our own workloads, "
            "so --write goes with none of --quick, --programs and Ratel's options"
        )
    if arguments.defences and arguments.programs:
        parser.error("--defences has its own workloads; leave out --programs")
    return arguments
