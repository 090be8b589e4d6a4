"""The rows that repeat one operation: system calls, parallel kernels and files."""

from measuring import Measure, repeated
from rounds import Row
from scratch import Scratch

KIB, MIB = 1 << 10, 1 << 20
COMPILERS = {"glibc": "gcc", "musl": "musl-gcc"}
KERNELS = {"FFT": "fft", "LU": "lu", "Radix sort": "radix", "N-body": "nbody"}
FILE_BYTES = 16 * MIB
STAT, OPEN, REREAD = "Stat", "Open and close", "Read 256 B again"
HOST_STAT, HOST_READ = "Stat of a host file", "Read a small host file whole"
FORK, LARGE_FORK = "Fork and wait", "Fork and wait, 100 MiB touched"


def row(
    name: str, unit: str, words: str, milliseconds: int = 80, weight: int = 1, libc: str = "glibc"
) -> Row:
    """`words` are a program of bench/workloads, its operation, and that one's numbers."""
    program, *arguments = words.split()

    def prepare(scratch: Scratch) -> Measure:
        command = [scratch.compiled(program, COMPILERS[libc]), *arguments]
        return repeated(scratch, command, milliseconds, weight)

    return Row(name, unit, prepare)


def in_units(size: int) -> str:
    return (
        f"{size // MIB} MiB"
        if size >= MIB
        else f"{size // KIB} KiB"
        if size >= KIB
        else f"{size} B"
    )


WITH_EACH_LIBC = {
    "Null call": "calls null",
    "Time": "calls time",
    "Pid": "calls pid",
    "Signal mask": "calls mask",
    "`getrandom`": "calls random",
    "Uncontended futex": "calls futex",
    "Write 1 B to `/dev/null`": "calls discard",
    **{
        f"{way.capitalize()} {in_units(size)}": f"files {way} {size} {min(1024, 4 * MIB // size)}"
        for way in ("read", "write")
        for size in (1, 4 * KIB, 64 * KIB, MIB, 4 * MIB)
    },
    STAT: "calls stat",
    OPEN: "calls open",
    "1 B through a pipe": "calls pipe",
    "Map and unmap 64 KiB": "calls map",
    "Touch a new page": "calls touch 16",
    "Raise and handle a signal": "threads signal",
    "Create and join a thread": "threads create",
    FORK: "processes fork",
    "Fork, exec `/bin/true` and wait": "processes exec",
}
WITH_GLIBC = {
    REREAD: "calls reread",
    "Read a small file whole": "calls whole",
    HOST_STAT: "calls stat-host",
    HOST_READ: "calls whole-host",
    "Contended mutex, 2 threads": "threads mutex 2",
    "Contended mutex, 16 threads": "threads mutex 16",
    "Fork and wait, 100 GiB reserved": "processes fork 0 102400",
    "Fork and wait, 10 MiB touched": "processes fork 10",
    LARGE_FORK: "processes fork 100",
    "Spawn `/bin/true` and wait": "processes spawn",
}

CALLS = [
    *(row(name, "µs", words) for name, words in (WITH_EACH_LIBC | WITH_GLIBC).items()),
    *(row(f"{name}, musl", "µs", words, libc="musl") for name, words in WITH_EACH_LIBC.items()),
]
PARALLEL = [
    row(f"{name}, {threads} thread{'s' * (threads > 1)}", "ms", f"parallel {kernel} {threads}", 150)
    for name, kernel in KERNELS.items()
    for threads in (1, 2, 4, 8, 16)
]
FILES = [
    row(
        f"{name}, {in_units(size)}",
        "MiB/s",
        f"files {way} {size} {FILE_BYTES // size}",
        weight=size,
    )
    for name, way in {
        "Sequential read": "read",
        "Sequential write": "write",
        "Random read": "random-read",
        "Random write": "random-write",
    }.items()
    for size in (4 * KIB, 16 * KIB, 64 * KIB, 512 * KIB, 4 * MIB)
]
