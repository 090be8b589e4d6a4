"""From samples to figures: the charge for a cheap simulator, medians and ratios."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from results import RATEL, Costs, Counts, Result, Sample

HARDWARE_MICROSECONDS = 4.0
# A second in each unit of time, and the operations in each unit of rate.
TIMES = {"s": 1, "ms": 1e3, "µs": 1e6}
RATES = {"MiB/s": 1 << 20, "requests/s": 1}


@dataclass(frozen=True)
class Spread:
    middle: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(statistics.median(values), min(values), max(values))


def shortfall(microseconds: float | None) -> float:
    return 0 if microseconds is None else max(0, HARDWARE_MICROSECONDS - microseconds)


def charge(sample: Sample, costs: Costs | None) -> float:
    """The seconds by which the simulator's exits and accepts undercut hardware's."""
    if costs is None or sample.counts is None:
        return 0
    exits, pages = sample.counts.exits, sample.counts.pages
    return (exits * shortfall(costs.exit) + pages * shortfall(costs.page)) / 1e6


def times(result: Result, launcher: str) -> list[float]:
    """The seconds for one operation in each round, with the charge."""
    return [
        (sample.seconds + charge(sample, result.setting.costs)) / sample.operations
        for sample in result.samples.get(launcher, [])
    ]


def values(result: Result, launcher: str) -> list[float]:
    if result.unit in RATES:
        return [1 / time / RATES[result.unit] for time in times(result, launcher)]
    return [time * TIMES[result.unit] for time in times(result, launcher)]


def round_by_round(ours: Sequence[float], theirs: Sequence[float]) -> Spread | None:
    if not ours or not theirs:
        return None
    return Spread.of([one / other for one, other in zip(ours, theirs, strict=True)])


def ratio(result: Result, launcher: str, base: str) -> Spread | None:
    return round_by_round(values(result, launcher), values(result, base))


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


def charged_share(result: Result) -> float | None:
    """How much the charge adds to Ratel's time."""
    samples = result.samples.get(RATEL, [])
    shares = [charge(sample, result.setting.costs) / sample.seconds for sample in samples]
    return statistics.median(shares) if shares else None


def resident(result: Result, launcher: str) -> float | None:
    peaks = [peak for sample in result.samples.get(launcher, []) if (peak := sample.resident_mib)]
    return statistics.median(peaks) if peaks else None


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
