"""The tables of docs/reference/performance.md, from results."""

import re
import statistics
from collections.abc import Iterable, Sequence

import aims
import figures
from figures import rounded, with_spread
from groups import servers
from results import DYNAMORIO, NATIVE, RATEL, SIGNED, WITH, WITHOUT, BenchError, Result

TITLES = {
    "cpu": "CPU",
    "ssbd": "CPU without store bypass",
    "jits": "Generated code",
    "startup": "Start-up",
    "commands": "Shell commands",
    "calls": "System calls",
    "parallel": "Parallel kernels",
    "files": "Files",
    "servers": "Servers",
    "own": "Your programs",
    "defences": "Defences",
}
LAUNCHERS = NATIVE, DYNAMORIO, RATEL, SIGNED
NOTHING = "Not measured yet."

Rows = Sequence[Result]


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]], align: str = "--:") -> str:
    if not rows:
        return ""
    rule = "|---|" + f"{align}|" * (len(heads) - 1)
    return "\n".join([line(heads), rule, *map(line, rows)])


def heads(group: str) -> list[str]:
    if group == "defences":
        return ["Defence and workload", WITHOUT, WITH, "Cost", "OCALLs a second"]
    ratios = ["Ratel / native", "Signed / native", "CPU time / native"]
    if group == "servers":
        latencies = [f"p99, {launcher}" for launcher in (NATIVE, RATEL, SIGNED)]
        exits = ["Exits, Ratel", "Exits, Signed"]
        return ["Workload", *LAUNCHERS, *ratios[:2], *latencies, "Native busy", *exits]
    return ["Workload", *LAUNCHERS, "On hardware", *ratios, "Exits", "OCALLs", "Pages"]


def median_cell(result: Result, launcher: str) -> str:
    if values := figures.values(result, launcher):
        return f"{rounded(statistics.median(values))} {result.unit}"
    return "fails" if launcher in result.failures else ""


def server_cells(result: Result) -> list[str]:
    def cell(value: float | None, unit: str = "") -> str:
        return "" if value is None else f"{rounded(value)}{unit}"

    def cpu_time(launcher: str) -> str:
        times = figures.times(result, launcher)
        return (
            cell(1e6 * statistics.median(times), " µs") if times else median_cell(result, launcher)
        )

    busy, ways = figures.busy_share(result, NATIVE), (RATEL, SIGNED)
    return [
        result.name,
        *map(cpu_time, LAUNCHERS),
        *(with_spread(figures.ratio(result, way, NATIVE)) for way in ways),
        *(cell(figures.latency_microseconds(result, way), " µs") for way in (NATIVE, *ways)),
        "" if busy is None else f"{busy:.0%}",
        *(cell(aims.exits(result, way)) for way in ways),
    ]


def cells(result: Result) -> list[str]:
    if result.group == "servers":
        return server_cells(result)
    if result.group == "defences":
        times, counts = figures.times(result, WITHOUT), figures.counts(result, WITHOUT)
        return [
            result.name,
            *(median_cell(result, launcher) for launcher in (WITHOUT, WITH)),
            figures.as_cost(figures.round_by_round(figures.times(result, WITH), times)),
            rounded(counts.ocalls / statistics.median(times)) if counts else "",
        ]
    counts = figures.counts(result, operations=figures.RATES.get(result.unit, 1))
    counted = (counts.exits, counts.ocalls, counts.pages) if counts else ()
    estimate = figures.estimate_for_hardware(result)
    return [
        result.name,
        *(median_cell(result, launcher) for launcher in LAUNCHERS),
        "" if estimate is None else f"{rounded(estimate)} {result.unit}",
        *(with_spread(figures.ratio(result, launcher, NATIVE)) for launcher in (RATEL, SIGNED)),
        with_spread(figures.cpu_ratio(result, RATEL, NATIVE)),
        *([rounded(round(count, 3)) for count in counted] or [""] * 3),
    ]


def failures(result: Result) -> list[str]:
    return [f"- {result.name} fails ({who}): {why}" for who, why in result.failures.items()]


def round_counts(counts: set[int]) -> str:
    *fewer, most = map(str, sorted(counts or {0}))
    return f"{', '.join(fewer)} or {most}, depending on the row" if fewer else most


def conditions(rows: Rows) -> list[str]:
    """One line, unless some rows were measured apart from the others."""
    rounds: dict[str, set[int]] = {}
    for result in rows:
        setting, text = result.setting, result.setting.machine
        if setting.options:
            text += f" Options: `{' '.join(setting.options)}`."
        if setting.jobs > 1:
            text += f" {setting.jobs} workloads ran at a time."
        if setting.scale != 1:
            text += f" The inputs had {setting.scale:.0%} of their full size."
        rounds.setdefault(text, set()).update(map(len, result.samples.values()))
    return [f"{text} Rounds: {round_counts(counts)}." for text, counts in rounds.items()]


def group_section(group: str, rows: Rows) -> str:
    body = [cells(result) for result in rows]
    if group in ("cpu", "ssbd") and len(rows) > 1:
        means = (figures.geometric_mean(rows, launcher, NATIVE) for launcher in (RATEL, SIGNED))
        body.append(["**Geometric mean**", *[""] * 5, *map(with_spread, means), *[""] * 4])
    failed = "\n".join(text for result in rows for text in failures(result))
    return "\n\n".join(filter(None, [*conditions(rows), table(heads(group), body), failed]))


def memory_section(results: Rows) -> str:
    body = []
    for result in results:
        peaks = [figures.resident(result, launcher) for launcher in LAUNCHERS]
        is_repeated = result.group == "ssbd" or (
            result.group == "servers" and not result.name.endswith(servers.FEW)
        )
        if any(peaks) and not is_repeated:
            extra = aims.extra_memory(result)
            sizes = [f"{rounded(peak)} MiB" if peak else "" for peak in peaks]
            body.append([result.name, *sizes, "" if extra is None else f"{extra:+.1f} MiB"])
    return table(["Workload", *LAUNCHERS, "Ratel minus native"], body)


def simulator_section(results: Rows) -> str:
    measured = [(result.setting.costs, TITLES[result.group]) for result in results]
    body = [
        [
            ", ".join(dict.fromkeys(title for its_costs, title in measured if its_costs == costs)),
            f"{costs.forwarded_call:.2f} µs",
            f"{costs.exit:.2f} µs",
        ]
        for costs in dict.fromkeys(costs for costs, _ in measured)
        if costs
    ]
    return table(["Sections", "Forwarded call", "Exit"], body)


def verdicts(judged: Iterable[aims.Verdict]) -> str:
    body = [[verdict.work, verdict.target, verdict.measured, verdict.word] for verdict in judged]
    if all(word == aims.UNKNOWN and not measured for _, _, measured, word in body):
        return ""
    return table(["Work", "Target", "Measured", "Verdict"], body, align="---")


def sections(results: Rows) -> dict[str, str]:
    """By title. One without results is empty."""
    by_group = {
        title: group_section(group, [result for result in results if result.group == group])
        for group, title in TITLES.items()
    }
    return by_group | {
        "Memory": memory_section(results),
        "Simulator": simulator_section(results),
        "Targets": verdicts(aims.targets(results)),
        "Targets for servers": verdicts(aims.server_targets(results)),
        "Further aims": verdicts(aims.further_aims(results)),
        "Aims of the defences": verdicts(aims.defence_aims(results)),
    }


def report(results: Rows) -> str:
    return "\n".join(f"## {title}\n\n{text}\n" for title, text in sections(results).items() if text)


def filled(page: str, results: Rows) -> str:
    """Replaces what stands between each `<!-- TITLE -->` and its `<!-- end of TITLE -->`."""
    for title, text in sections(results).items():
        start, end = f"<!-- {title} -->\n", f"<!-- end of {title} -->"
        if place := re.search(f"{re.escape(start)}(.*){re.escape(end)}", page, re.DOTALL):
            page = f"{page[: place.start(1)]}{text or NOTHING}\n{page[place.end(1) :]}"
        elif text:
            raise BenchError(f"the page lacks `{start.strip()}` and `{end}`; put them back")
    return page
