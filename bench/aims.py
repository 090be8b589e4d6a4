"""The targets, and whether the results meet them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import figures
from groups import (
    commands,
    cpu,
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
    volumes,
)
from results import NATIVE, RATEL, SIGNED, WITH, WITHOUT, Result

MET, MISSED, UNKNOWN = "met", "**missed**", "not measured"
# Not 0, since start-up's exits are subtracted and vary a little.
NO_EXIT = 0.01
WAYS = RATEL, SIGNED

Rows = Sequence[Result]
Figure = Callable[[Result], float | None]


@dataclass(frozen=True)
class Bound:
    """`form` shows a figure. Without `mean`, the worst row's figure must be within the limit."""

    figure: Figure
    limit: float
    form: str
    at_least: bool = False
    mean: bool = False


@dataclass(frozen=True)
class Verdict:
    work: str
    target: str
    measured: str
    word: str


def times(limit: float, at_least: bool = False, mean: bool = False) -> Bound:
    return against_native(figures.ratio, limit, at_least, mean)


def against_native(
    ratio: Callable[[Result, str, str], figures.Spread | None],
    limit: float,
    at_least: bool = False,
    mean: bool = False,
) -> Bound:
    """It holds for plain runs and signed images alike, so the worse of the two counts."""

    def figure(result: Result) -> float | None:
        middles = [spread.middle for way in WAYS if (spread := ratio(result, way, NATIVE))]
        return (min if at_least else max)(middles, default=None)

    return Bound(figure, limit, "{:.2f} × native", at_least, mean)  # noqa: RUF001


def on_hardware(milliseconds: float) -> Bound:
    def figure(result: Result) -> float | None:
        estimate = figures.estimate_for_hardware(result)
        return estimate and estimate / figures.TIMES[result.unit] * 1000

    return Bound(figure, milliseconds, "{:.1f} ms")


def only(way: str, limit: float, at_least: bool = False) -> Bound:
    def figure(result: Result) -> float | None:
        spread = figures.ratio(result, way, NATIVE)
        return spread.middle if spread else None

    return replace(times(limit, at_least), figure=figure)


def added_latency(result: Result) -> float | None:
    ours, theirs = (figures.latency_microseconds(result, way) for way in (SIGNED, NATIVE))
    return ours and theirs and ours - theirs


def exits(result: Result, way: str = RATEL) -> float | None:
    counts = figures.counts(result, way)
    return counts.exits if counts else None


def extra_memory(result: Result) -> float | None:
    ours, theirs = figures.resident(result, RATEL), figures.resident(result, NATIVE)
    return ours and theirs and ours - theirs


def cost(result: Result) -> float | None:
    spread = figures.ratio(result, WITH, WITHOUT)
    return spread.middle - 1 if spread else None


def share_of_rate(result: Result) -> float | None:
    added = cost(result)
    return None if added is None else 1 + added


def added_milliseconds(result: Result) -> float | None:
    with_it, without = (figures.times(result, name) for name in (WITH, WITHOUT))
    return 1000 * (median(with_it) - median(without)) if with_it and without else None


def added_nanoseconds(result: Result) -> float | None:
    milliseconds = added_milliseconds(result)
    return milliseconds and 1e6 * milliseconds


def share_of_aim(result: Result) -> float | None:
    """The aim is 500 MB/s or half of the rate without, whichever is lower."""
    with_it, without = (figures.values(result, name) for name in (WITH, WITHOUT))
    return (
        median(with_it) / min(500e6 / 2**20, median(without) / 2) if with_it and without else None
    )


def verdict_on(work: str, rows: Sequence[Result | None], bound: Bound) -> Verdict:
    """None is a row that was not run. A row that Ratel cannot run misses every target."""
    target = f"at {'least' if bound.at_least else 'most'} {bound.form.format(bound.limit)}"
    present = [row for row in rows if row]
    if broken := [row.name for row in present if row.failures.keys() & {*WAYS, WITH, WITHOUT}]:
        return Verdict(work, target, f"fails: {'; '.join(broken)}", MISSED)
    known = [(figure, row.name) for row in present if (figure := bound.figure(row)) is not None]
    if not known:
        return Verdict(work, target, "", UNKNOWN)
    if bound.mean:
        means = (figures.geometric_mean(present, way, NATIVE) for way in WAYS)
        figure = max(mean.middle for mean in means if mean)
        measured = bound.form.format(figure)
    else:
        figure, name = min(known) if bound.at_least else max(known)
        measured = bound.form.format(figure) + (f" ({name})" if len(rows) > 1 else "")
    if len(known) < len(rows):
        measured += f", from {len(known)} of {len(rows)} rows"
    within = figure >= bound.limit if bound.at_least else figure <= bound.limit
    if len(present) < len(rows) and (within or bound.mean):
        return Verdict(work, target, measured, UNKNOWN)
    return Verdict(work, target, measured, MET if within else MISSED)


def pick(results: Rows, group: str, *names: str) -> list[Result | None]:
    by_name = {result.name: result for result in results if result.group == group}
    return [by_name.get(name) for name in names]


def calls(results: Rows, name: str) -> list[Result | None]:
    return pick(results, "calls", name, f"{name}, musl")


def targets(results: Rows) -> Iterator[Verdict]:
    def one(group: str, name: str, bound: Bound, work: str = "{}") -> Verdict:
        return verdict_on(work.format(name), pick(results, group, name), bound)

    for group, work, limit in [
        ("cpu", "CPU suite, geometric mean", 1.18),
        ("ssbd", "The same, without speculative store bypass", 1.05),
    ]:
        suite = pick(results, group, *(row.name for row in cpu.ROWS))
        yield verdict_on(work, suite, times(limit, mean=True))
    yield one("cpu", cpu.COMPILE, times(1.45))
    for name in jits.JAVA, jits.NODE:
        yield one("jits", name, times(1.25), "{}, a long run")
    yield one("jits", jits.JAVA_THREADS, against_native(figures.cpu_ratio, 2), "{}, CPU time")
    for threads in "1 thread", "2 threads", "16 threads":
        names = (f"{kernel}, {threads}" for kernel in operations.KERNELS)
        yield verdict_on(
            f"Parallel kernels, {threads}", pick(results, "parallel", *names), times(1.1)
        )
    for group, name, limit in [
        ("startup", startup.TRUE, 12),
        ("startup", startup.PYTHON, 4),
        ("startup", startup.TORCH, 2),
        ("startup", startup.JAVA, 4),
        ("startup", startup.NODE, 3.5),
        ("calls", operations.FORK, 30),
        ("calls", operations.LARGE_FORK, 25),
        ("commands", commands.PIPELINES, 12),
        ("commands", commands.BUILD, 4),
    ]:
        yield one(group, name, times(limit))
    yield one("startup", startup.TRUE, on_hardware(35), "{}, estimate for hardware")
    yield one("calls", operations.FORK, on_hardware(10), "{}, estimate for hardware")


def server_targets(results: Rows) -> Iterator[Verdict]:
    for name, (_, share) in servers.SERVERS.items():
        rows = pick(results, "servers", f"{name}, {servers.FEW}", f"{name}, {servers.MANY}")
        yield verdict_on(f"Requests for a CPU second, {name}", rows, only(SIGNED, share, True))
    for load in servers.ALONE, servers.HALF:
        rows = pick(results, "servers", *(f"{name}, {load}" for name in servers.SERVERS))
        bound = Bound(added_latency, 20, "{:.0f} µs more than native")
        yield verdict_on(f"Latency at the 99th percentile, {load}", rows, bound)
    for name in operations.STAT, operations.OPEN, operations.REREAD:
        yield verdict_on(f"Trusted file: {name}", pick(results, "calls", name), only(SIGNED, 1.2))
    yield verdict_on(operations.HOST_STAT, pick(results, "calls", operations.HOST_STAT), times(4))
    rows = pick(results, "calls", operations.HOST_READ)
    yield verdict_on(operations.HOST_READ, rows, Bound(exits, 1 + NO_EXIT, "{:.2f} exits"))
    for way in "read", "write":
        rows = pick(results, "files", f"Sequential {way}, 64 KiB", f"Random {way}, 64 KiB")
        yield verdict_on(f"Cached {way} of a host file, 64 KiB", rows, only(RATEL, 0.6, True))


def further_aims(results: Rows) -> Iterator[Verdict]:
    inside = ["Time", "Pid", "Signal mask", "`getrandom`", "Uncontended futex"]
    for name in *inside, "Raise and handle a signal":
        yield verdict_on(name, calls(results, name), Bound(exits, NO_EXIT, "{:.3f} exits"))
        yield verdict_on(name, calls(results, name), times(1.5))
    for name in "Write 1 B to `/dev/null`", "Write 1 B":
        yield verdict_on(name, calls(results, name), times(3))
    for name, limit in [
        ("Create and join a thread", 8),
        ("Contended mutex, 2 threads", 2),
        ("Contended mutex, 16 threads", 2),
    ]:
        yield verdict_on(name, pick(results, "calls", name), times(limit))
    for work, group, members in [
        ("CPU suite", "cpu", cpu.ROWS),
        ("start-up", "startup", startup.ROWS),
        ("servers", "servers", [row for row in servers.ROWS if row.name.endswith(servers.FEW)]),
    ]:
        rows = pick(results, group, *(row.name for row in members))
        bound = Bound(extra_memory, 64, "{:.1f} MiB more than native")
        yield verdict_on(f"Resident memory, {work}", rows, bound)


def defence_aims(results: Rows) -> Iterator[Verdict]:
    def row(defence: str, workload: str) -> Result | None:
        rows = (one for one in results if one.group == "defences" and one.name.startswith(defence))
        return next((one for one in rows if one.name.endswith(f": {workload}")), None)

    for defence, work, workloads, limit in [
        ("Default monitors", "each computation", defences.COMPUTING, 0.01),
        ("`--isolate`", "each computation", defences.COMPUTING, 0.3),
        ("`--jail`", defences.DATABASE, [defences.DATABASE], 0.04),
        ("`--jail`", "signed nginx", [servers.SIGNED_NGINX], 0.2),
        ("`--confine`", defences.DATABASE, [defences.DATABASE], 0.04),
        (policies.POLICY, defences.DATABASE, [defences.DATABASE], 0.02),
        (policies.POLICY, "signed nginx", [servers.SIGNED_NGINX], 0.05),
        (profiling.RECORDING, defences.DATABASE, [defences.DATABASE], 0.03),
    ]:
        rows = [row(defence, workload) for workload in workloads]
        yield verdict_on(f"{defence}, on {work}", rows, Bound(cost, limit, "{:+.1%}"))
    bound = Bound(share_of_aim, 1, "{:.0%} of the target rate", at_least=True)
    size = operations.in_units(policies.RECORD_SIZE)
    yield verdict_on(f"{policies.CHANNEL}, records of {size}", [row(policies.CHANNEL, size)], bound)
    for workload in profiling.CALLS:
        rows = [row(profiling.RECORDING, workload)]
        yield verdict_on(
            f"{profiling.RECORDING}: {workload}", rows, Bound(added_nanoseconds, 300, "{:+.0f} ns")
        )
    for workload in manifests.LARGE_FILE, manifests.MANY_FILES:
        rows = [row(manifests.TRUSTED, workload)]
        bound = Bound(added_milliseconds, 100, "{:+.1f} ms")
        yield verdict_on(f"{manifests.TRUSTED}: {workload}", rows, bound)
    yield from sharing_aims(row)
    yield from volume_aims(row)


def volume_aims(row: Callable[[str, str], Result | None]) -> Iterator[Verdict]:
    def own_rate(result: Result) -> float | None:
        values = figures.values(result, WITH)
        return median(values) if values else None

    def gibibytes(result: Result) -> float | None:
        rate = own_rate(result)
        return rate and rate / 1024

    def share(limit: float) -> Bound:
        return Bound(share_of_rate, limit, "{:.2f} of the rate without", at_least=True)

    small, large = map(operations.in_units, (volumes.SMALL, volumes.LARGE))
    rate, start = (
        Bound(gibibytes, 1.5, "{:.2f} GiB/s", at_least=True),
        Bound(added_milliseconds, 100, "{:+.1f} ms"),
    )
    for group, workload, bound in [
        (volumes.ENCRYPTED, f"random read, {small}", share(0.8)),
        (volumes.ENCRYPTED, f"random write, {small}", share(0.5)),
        (volumes.ENCRYPTED, f"sequential read, {large}", rate),
        (volumes.ENCRYPTED, f"sequential write, {large}", rate),
        (volumes.ENCRYPTED, volumes.COMMITS, Bound(cost, 0.5, "{:+.1%}")),
        (volumes.ENCRYPTED, volumes.PGBENCH, share(1 / 3)),
        (key_servers.GROUP, key_servers.PGBENCH, share(0.7)),
        (key_servers.GROUP, key_servers.COMMITS, Bound(own_rate, 2000, "{:,.0f} a second", True)),
        (volumes.SCALE, volumes.RENAME, Bound(cost, 1, "{:+.1%}")),
        (volumes.SCALE, volumes.MANY_FILES, start),
        (volumes.SCALE, volumes.LARGE_FILE, start),
    ]:
        yield verdict_on(f"{group}: {workload}", [row(group, workload)], bound)


def sharing_aims(row: Callable[[str, str], Result | None]) -> Iterator[Verdict]:
    def microseconds(result: Result) -> float | None:
        values = figures.values(result, WITH)
        return median(values) if values else None

    for workload, bound in [
        (processes.ALONE, Bound(cost, 0.05, "{:+.1%}")),
        (processes.HANDOVER, Bound(microseconds, 30, "{:.0f} µs")),
        (processes.NGINX, Bound(share_of_rate, 0.8, "{:.2f} of the public rate", at_least=True)),
        (processes.START, Bound(cost, 0.05, "{:+.1%}")),
    ]:
        yield verdict_on(
            f"{processes.MEMORY}: {workload}", [row(processes.MEMORY, workload)], bound
        )
