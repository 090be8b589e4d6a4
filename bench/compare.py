"""Chooses the rows, runs them, and saves what they give. bench/run starts it."""

import json
import os
import platform
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import options
import page
import results
from groups import (
    commands,
    cpu,
    debugging,
    defences,
    jits,
    key_servers,
    manifests,
    operations,
    policies,
    processes,
    profiling,
    servers,
    startup,
    user_programs,
    volumes,
)
from images import signing_key
from measuring import Launcher, Measure
from results import DYNAMORIO, NATIVE, RATEL, SIGNED, BenchError, Result, Setting
from rounds import Row, take_turns
from scratch import RunFailed, Scratch, output_of
from simulator import measure_costs

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "bench" / "results.json"
PAGE = ROOT / "docs" / "reference" / "performance.md"

Groups = dict[str, list[Row]]
GROUPS: Groups = {
    "cpu": cpu.ROWS,
    "ssbd": cpu.WITHOUT_BYPASS,
    "jits": jits.ROWS,
    "startup": startup.ROWS,
    "commands": commands.ROWS,
    "calls": operations.CALLS,
    "parallel": operations.PARALLEL,
    "files": operations.FILES,
    "servers": servers.ROWS,
}
ONE_THREAD_GROUPS = "cpu", "ssbd"


def describe_machine(backend: str) -> str:
    fields = dict(re.findall(r"(?m)^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    # A virtual machine may leave the model out of the name.
    processor = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    kernel = ".".join(platform.release().split(".")[:2])
    cores = len(os.sched_getaffinity(0))
    return f"{processor}, {cores} cores, Linux {kernel}, backend `{backend}`."


def find_launchers(ratel_options: list[str]) -> tuple[list[Launcher], str]:
    """Also gives the backend."""
    ratel = options.binary("RATEL", "ratel")
    baseline = options.binary("RATEL_BASELINE", "examples/dynamorio-baseline")
    for path in ratel, baseline:
        if not os.access(path, os.X_OK):
            raise BenchError(f"{path} is no executable; check RATEL and RATEL_BASELINE")
    # A named backend gives no warning.
    default = json.loads(output_of(ratel, "info", "--json"))["default_backend"]
    os.environ.setdefault("RATEL_BACKEND", default)
    launcher = Launcher(RATEL, (ratel, "run", *ratel_options), has_stats=True)
    # This run also makes the debug key, and refuses wrong options.
    with tempfile.NamedTemporaryFile() as stats:
        output_of(*launcher.command(["/bin/true"], Path(stats.name)))
        backend = json.loads(Path(stats.name).read_text())["backend"]
    # Options are for plain runs: an image has its manifest's.
    signed = [] if ratel_options else [Launcher(SIGNED, (ratel, "run", f"--backend={backend}"))]
    return [Launcher(NATIVE), Launcher(DYNAMORIO, (baseline,)), launcher, *signed], backend


def defence_rows(ratel: Launcher, test_build: str) -> list[Row]:
    others = (
        row
        for group in (volumes, key_servers, manifests, processes, policies, profiling, debugging)
        for row in group.rows(ratel)
    )
    return [*defences.rows(ratel, test_build), *others]


def all_groups(arguments: Namespace, ratel: Launcher) -> Groups:
    if arguments.defences:
        test_build = options.binary("RATEL_TEST_BUILD", "ratel-test-build")
        return {"defences": defence_rows(ratel, test_build)}
    entries = user_programs.read(arguments.programs) if arguments.programs else []
    return GROUPS | {"own": [*map(user_programs.row, entries)]}


def choose(groups: Groups, words: Sequence[str]) -> Groups:
    def matches(word: str, group: str, row: Row) -> bool:
        if word.lower() in groups:
            return word.lower() == group
        return word.lower() in f"{row.name} {row.keywords}".lower()

    for word in words:
        if not any(matches(word, group, row) for group, rows in groups.items() for row in rows):
            names = ", ".join(group for group, rows in groups.items() if rows)
            raise BenchError(f"no row matches --only {word}; this run has the groups {names}")
    chosen = {
        group: [row for row in rows if any(matches(word, group, row) for word in words or [""])]
        for group, rows in groups.items()
    }
    return {group: rows for group, rows in chosen.items() if rows}


def run_group(
    group: str,
    rows: Sequence[Row],
    scratch: Scratch,
    launchers: Sequence[Launcher],
    setting: Setting,
    rounds: int,
) -> Iterator[Result]:
    def prepared(row: Row) -> Measure | RunFailed:
        try:
            return row.prepare(scratch)
        except RunFailed as failure:
            return failure

    def run(row: Row, measure: Measure | RunFailed) -> Result:
        # The user's own programs are not ours to give to `init`.
        is_left_out = {SIGNED: group == "own", DYNAMORIO: not row.has_dynamorio}
        turns = row.launchers or [one for one in launchers if not is_left_out.get(one.name)]
        if isinstance(measure, RunFailed):
            return Result(group, row.name, row.unit, setting, {}, {turns[0].name: str(measure)})
        outcome = take_turns(measure, turns, rounds * row.rounds_factor)
        return Result(group, row.name, row.unit, setting, *outcome)

    if setting.jobs == 1:
        yield from (run(row, prepared(row)) for row in rows)
        return
    # All inputs come first, so that making one disturbs no run.
    work = [(row, prepared(row)) for row in rows]
    pool = ThreadPoolExecutor(setting.jobs)
    try:
        for done in as_completed([pool.submit(run, *each) for each in work]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(found: Sequence[Result], groups: Groups) -> list[Result]:
    """Sorts the rows of these groups as they are defined, and drops those that no longer are."""
    by_name = {(result.group, result.name): result for result in found}
    keys = ((group, row.name) for group, rows in groups.items() for row in rows)
    ordered = [by_name[key] for key in keys if key in by_name]
    return ordered + [result for result in found if result.group not in groups]


def write_page() -> None:
    PAGE.write_text(page.filled(PAGE.read_text(), results.load(STORED)))


def write_plot(stored: Path, path: Path) -> None:
    # The library takes a second to load.
    import plot

    plot.draw(results.load(stored), path)


def benchmark(arguments: Namespace, scratch: Scratch) -> list[Result]:
    launchers, backend = find_launchers(arguments.options)
    ratel = next(one for one in launchers if one.name == RATEL)
    groups = all_groups(arguments, ratel)
    chosen = choose(groups, arguments.only)
    stored = results.load(STORED) if arguments.write else []
    arguments.output.mkdir(parents=True, exist_ok=True)
    scratch.compiled("time_command")
    signing_key(scratch)

    is_estimated = backend == "sim" and not arguments.defences
    try:
        costs = measure_costs(scratch, ratel) if is_estimated else None
    except RunFailed as failure:
        raise BenchError(f"cannot measure the simulator with these options: {failure}") from failure
    common = Setting(describe_machine(backend), arguments.options, 1, scratch.scale, costs)
    print(common.machine)
    found: list[Result] = []
    for group, rows in chosen.items():
        jobs = min(arguments.jobs, len(rows)) if group in ONE_THREAD_GROUPS else 1
        setting = replace(common, jobs=jobs)
        print(f"\n{page.TITLES[group]}\n{page.line(page.heads(group))}", flush=True)
        for result in run_group(group, rows, scratch, launchers, setting, arguments.rounds):
            print(page.line(page.cells(result)), *page.failures(result), sep="\n", flush=True)
            found = in_order([*found, result], groups)
            results.save(arguments.output / "results.json", found)
            if arguments.write:
                results.save(STORED, in_order(results.merged(stored, found), groups))
                write_page()
    return found


def summarise(found: Sequence[Result], output: Path) -> None:
    (output / "report.md").write_text(page.report(found))
    for title, text in page.sections(found).items():
        if text and title not in page.TITLES.values():
            measured = (line for line in text.splitlines() if "|  | not measured" not in line)
            print(f"\n{title}", *measured, sep="\n")
    print(f"\nThe results are in {output}.")


def main() -> int:
    arguments = options.parse([*GROUPS, "own"])
    found: list[Result] = []
    if not arguments.render:
        with tempfile.TemporaryDirectory() as directory:
            found = benchmark(arguments, Scratch(Path(directory), arguments.quick or 1))
        summarise(found, arguments.output)
        if not arguments.quick and not arguments.defences:
            write_plot(arguments.output / "results.json", arguments.output / "plot.svg")
    if arguments.write or arguments.render:
        write_page()
        write_plot(STORED, PAGE.with_suffix(".svg"))
    # What plain DynamoRIO cannot run is a finding, and no fault of ours.
    return int(any(result.failures.keys() - {DYNAMORIO} for result in found))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, RunFailed, OSError) as error:
        print(f"bench/run: {error}", file=sys.stderr)
        sys.exit(2)
