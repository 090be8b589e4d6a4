"""What an encrypted directory costs."""

import re
from collections.abc import Callable

from groups.manifests import either, signed
from groups.operations import FILE_BYTES, KIB, in_units
from groups.postgresql import Postgresql
from measuring import Launcher, Measure, Program, repeated, run_once, whole_run
from results import WITH, WITHOUT
from rounds import Row
from scratch import Scratch, installed, output_of

ENCRYPTED, SCALE = "Encrypted files", "A large volume"
WAYS = {
    "sequential read": "read",
    "sequential write": "write",
    "random read": "random-read",
    "random write": "random-write",
}
SMALL, LARGE = 4 * KIB, 512 * KIB
UNCACHED = "random read, 4 KiB, of a file larger than the cache"
SHARED = "random read, 4 KiB, once the program has forked"
COMMITS = "1,000 synced commits of SQLite"
PGBENCH = "`pgbench` with 4 clients, against native"
RENAME = "two renames of a directory with 100,000 files, against one with 1"
MANY_FILES, LARGE_FILE = "start, with a million files", "start, with a file of 20 GiB"

Prepare = Callable[[Scratch], Measure]


def bandwidth(ratel: str, way: str, size: int, total: int = FILE_BYTES, forks: int = 0) -> Prepare:
    def prepare(scratch: Scratch) -> Measure:
        def measure(kind: str) -> Measure:
            image = signed(scratch, ratel, scratch.compiled("files"), f"{kind} = ['.']")
            return repeated(
                scratch, [image, way, *map(str, [size, total // size, forks])], 200, size
            )

        return either({WITHOUT: measure("plain"), WITH: measure("encrypted")})

    return prepare


def commits(ratel: str) -> Prepare:
    def prepare(scratch: Scratch) -> Measure:
        program = installed("sqlite3")
        libraries = re.findall(r"=> (\S+)", output_of("ldd", program).decode())
        script = "create table if not exists t(a);" + "insert into t values(1);" * scratch.scaled(
            1000
        )

        def measure(kind: str) -> Measure:
            image = signed(scratch, ratel, program, f"{kind} = ['.']", *libraries)
            return whole_run(
                scratch, Program([image, "-init", "/dev/null", "-bail", "t.db", script])
            )

        return either({WITHOUT: measure("plain"), WITH: measure("encrypted")})

    return prepare


def small_and_large(ratel: str, operation: str, amount: int) -> Prepare:
    """It times the operation if that is a rename, and otherwise a run that does it once."""

    def prepare(scratch: Scratch) -> Measure:
        def measure(count: int) -> Measure:
            image = signed(scratch, ratel, scratch.compiled("volume"), "encrypted = ['.']")
            once = Program([image, "0", operation, str(count)])
            run_once(scratch, once, Launcher(WITH, (ratel, "run")))
            if operation == "rename":
                return repeated(scratch, [image, operation, str(count)], 200)
            return whole_run(scratch, once)

        return either({WITHOUT: measure(1), WITH: measure(scratch.scaled(amount))})

    return prepare


def pgbench(ratel: str) -> Prepare:
    def prepare(scratch: Scratch) -> Measure:
        server = Postgresql(scratch, ratel)
        commands = {WITHOUT: server.command("native"), WITH: server.signed("sealed", "")}
        return lambda launcher: server.pgbench(commands[launcher.name])

    return prepare


def rows(ratel: Launcher) -> list[Row]:
    command = ratel.prefix[0]
    both = [Launcher(name, ratel.prefix, has_stats=True) for name in (WITHOUT, WITH)]
    rates = {
        **{
            f"{name}, {in_units(size)}": bandwidth(command, way, size)
            for name, way in WAYS.items()
            for size in (SMALL, 64 * KIB, LARGE)
        },
        UNCACHED: bandwidth(command, "random-read", SMALL, 32 * FILE_BYTES),
        SHARED: bandwidth(command, "random-read", SMALL, forks=1),
    }
    return [
        *(
            Row(f"{ENCRYPTED}: {name}", "MiB/s", prepare, 1, both)
            for name, prepare in rates.items()
        ),
        Row(f"{ENCRYPTED}: {COMMITS}", "ms", commits(command), 1, both),
        Row(f"{ENCRYPTED}: {PGBENCH}", "requests/s", pgbench(command), 1, both),
        Row(f"{SCALE}: {RENAME}", "µs", small_and_large(command, "rename", 100_000), 1, both),
        Row(f"{SCALE}: {MANY_FILES}", "ms", small_and_large(command, "find", 10**6), 5, both),
        Row(f"{SCALE}: {LARGE_FILE}", "ms", small_and_large(command, "change", 20 << 30), 5, both),
    ]
