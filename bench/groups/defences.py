"""What each defence costs: the same workload under Ratel, with it and without."""

import subprocess
from collections.abc import Iterator
from dataclasses import replace

from groups import cpu, operations, servers
from measuring import Launcher, Measure, Program, run_once, whole_run
from results import WITH, WITHOUT
from rounds import Row
from scratch import Scratch, installed

MONITORS_OFF = ("--monitor", "wrpkru=off", "--monitor", "exit-target=off")
EXITING = ("--no-exitless",)
COMPUTING = ["bzip2", "Lua", "Python", "SQLite, in memory"]
COMPUTING_SCALE = 0.15
DATABASE = "SQLite on a file"
OCALLS_A_SECOND = 3000
TRANSACTIONS = 200


def shortened(row: Row) -> Row:
    def prepare(scratch: Scratch) -> Measure:
        return row.prepare(replace(scratch, scale=scratch.scale * COMPUTING_SCALE))

    return replace(row, prepare=prepare)


def transactions(scratch: Scratch, steps: int) -> Program:
    """Each computes for `steps`, then makes the calls that a change to a file takes."""
    numbers = f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {steps})"
    script = (
        "PRAGMA synchronous = OFF; DROP TABLE IF EXISTS sums; CREATE TABLE sums(value);\n"
        + f"{numbers} INSERT INTO sums SELECT sum(i * i % 7) FROM n;\n"
        * scratch.scaled(TRANSACTIONS)
        + "SELECT sum(value) FROM sums;\n"
    )
    path = scratch.file(f"transactions-{steps}.sql", script.encode())
    return Program([installed("sqlite3"), "sums.db", f".read '{path}'"])


def paced_database(ratel: Launcher) -> Row:
    def prepare(scratch: Scratch) -> Measure:
        """Tunes the work between the calls to this machine."""
        steps = 20_000
        for _ in range(3):
            sample = run_once(scratch, transactions(scratch, steps), ratel).sample
            assert sample.counts, "Ratel keeps statistics"
            steps = round(steps * sample.counts.ocalls / sample.seconds / OCALLS_A_SECOND)
        return whole_run(scratch, transactions(scratch, steps))

    return Row(DATABASE, "s", prepare)


def can_confine(ratel: Launcher) -> bool:
    command = [*ratel.prefix, "--confine", "/bin/true"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def rows(ratel: Launcher, test_build: str) -> Iterator[Row]:
    computing = [shortened(row) for row in cpu.ROWS if row.name in COMPUTING]
    one_call = operations.row("One OCALL", "µs", "calls null", 300)
    calling = [
        paced_database(ratel),
        Row("nginx, saturated: a request", "µs", servers.brief_nginx),
    ]
    confining = "`--confine`", ratel.prefix
    if not can_confine(ratel):
        # Its cost is the trap at each exit, which the test build can have without the keys.
        keyless = ("env", "RATEL_TEST_HOST=without-keys", test_build, *ratel.prefix[1:])
        confining = "`--confine`, without its keys", keyless
    for (defence, prefix), workloads, without, with_it in [
        (("Default monitors", ratel.prefix), computing, MONITORS_OFF, ()),
        (("`--isolate`", ratel.prefix), computing, (), ("--isolate",)),
        (("`--jail`", ratel.prefix), [one_call], EXITING, ("--jail",)),
        (("`--jail`", ratel.prefix), calling, (), ("--jail",)),
        (("`--jail`", ratel.prefix), [servers.signed_nginx()], (), ("--jail",)),
        (confining, [one_call], EXITING, ("--confine",)),
        (confining, calling, (), ("--confine",)),
    ]:
        launchers = [
            Launcher(WITHOUT, (*prefix, *without), has_stats=True),
            Launcher(WITH, (*prefix, *with_it), has_stats=True),
        ]
        for row in workloads:
            yield replace(row, name=f"{defence}: {row.name}", launchers=launchers)
