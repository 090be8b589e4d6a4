"""From samples to figures: medians, ratios and the estimate for hardware."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from results import RATEL, Counts, Result

# A second in each unit of time, and the operations in each unit of rate.
PER_CPU_SECOND = "requests/CPU s"
TIMES = {"s": 1, "ms": 1e3, "µs": 1e6}
RATES = {"MiB/s": 1 << 20, "requests/s": 1, PER_CPU_SECOND: 1}


@dataclass(frozen=True)
class Spread:
    middle: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(statistics.median(values), min(values), max(values))


def times(result: Result, launcher: str) -> list[float]:
    """The seconds for one operation in each round."""
    return [
        ((result.unit == PER_CPU_SECOND and sample.cpu_seconds) or sample.seconds)
        / sample.operations
        for sample in result.samples.get(launcher, [])
    ]


def in_unit(result: Result, seconds: float) -> float:
    if result.unit in RATES:
        return 1 / seconds / RATES[result.unit]
    return seconds * TIMES[result.unit]


def values(result: Result, launcher: str) -> list[float]:
    return [in_unit(result, time) for time in times(result, launcher)]


def estimate_for_hardware(result: Result) -> float | None:
    """Ratel's figure, with hardware's prices in place of the simulator's exits, if higher."""
    costs, estimates = result.setting.costs, []
    for sample in result.samples.get(RATEL, []):
        if costs and sample.counts:
            more = sample.counts.seconds_on_hardware - sample.counts.exits * costs.exit / 1e6
            estimates.append((sample.seconds + max(0, more)) / sample.operations)
    return in_unit(result, statistics.median(estimates)) if estimates else None


def round_by_round(ours: Sequence[float], theirs: Sequence[float]) -> Spread | None:
    if not ours or not theirs:
        return None
    return Spread.of([one / other for one, other in zip(ours, theirs, strict=True)])


def ratio(result: Result, launcher: str, base: str) -> Spread | None:
    return round_by_round(values(result, launcher), values(result, base))


def cpu_ratio(result: Result, launcher: str, base: str) -> Spread | None:
    def cpu_times(name: str) -> list[float]:
        return [time for sample in result.samples.get(name, []) if (time := sample.cpu_seconds)]

    return round_by_round(cpu_times(launcher), cpu_times(base))


def geometric_mean(results: Sequence[Result], launcher: str, base: str) -> Spread | None:
    """Of the rows that both could run. The spread is from all rows' lowest to all their highest."""
    ratios = [spread for result in results if (spread := ratio(result, launcher, base))]
    if not ratios:
        return None
    return Spread(
        statistics.geometric_mean(spread.middle for spread in ratios),
        statistics.geometric_mean(spread.low for spread in ratios),
        statistics.geometric_mean(spread.high for spread in ratios),
    )


def counts(result: Result, launcher: str = RATEL, operations: float = 1) -> Counts | None:
    """The median counts for that many operations."""
    rounds = [
        sample.counts.times(operations / sample.operations)
        for sample in result.samples.get(launcher, [])
        if sample.counts
    ]
    if not rounds:
        return None
    return Counts(
        statistics.median(counted.exits for counted in rounds),
        statistics.median(counted.ocalls for counted in rounds),
        statistics.median(counted.pages for counted in rounds),
    )


def resident(result: Result, launcher: str) -> float | None:
    peaks = [peak for sample in result.samples.get(launcher, []) if (peak := sample.resident_mib)]
    return statistics.median(peaks) if peaks else None


def latency_microseconds(result: Result, launcher: str) -> float | None:
    found = [
        time for sample in result.samples.get(launcher, []) if (time := sample.latency_seconds)
    ]
    return 1e6 * statistics.median(found) if found else None


def busy_share(result: Result, launcher: str) -> float | None:
    samples = result.samples.get(launcher, [])
    shares = [sample.cpu_seconds / sample.seconds for sample in samples if sample.cpu_seconds]
    return statistics.median(shares) if shares else None


def rounded(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,.8f}".rstrip("0").rstrip(".")


def with_spread(spread: Spread | None) -> str:
    if spread is None:
        return ""
    digits = 2 if spread.middle < 100 else 0
    return f"{spread.middle:.{digits}f} ({spread.low:.{digits}f} to {spread.high:.{digits}f})"


def as_cost(spread: Spread | None) -> str:
    if spread is None:
        return ""
    return f"{spread.middle - 1:+.1%} ({spread.low - 1:+.1%} to {spread.high - 1:+.1%})"
