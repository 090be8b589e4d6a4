"""A row of the benchmark, and how the launchers take turns at it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from measuring import Launcher, Measure
from results import Sample
from scratch import RunFailed, Scratch


@dataclass(frozen=True)
class Row:
    """`prepare` makes the inputs, so a row that is not chosen costs nothing."""

    name: str
    unit: str
    prepare: Callable[[Scratch], Measure]
    rounds_factor: int = 1
    launchers: Sequence[Launcher] = ()
    keywords: str = ""
    has_dynamorio: bool = True


def take_turns(
    measure: Measure, launchers: Sequence[Launcher], rounds: int
) -> tuple[dict[str, list[Sample]], dict[str, str]]:
    """Gives the samples and the failures. Every output must equal the first launcher's first."""
    samples: dict[str, list[Sample]] = {launcher.name: [] for launcher in launchers}
    failures: dict[str, str] = {}
    expected = None
    for round_number in range(rounds):
        # Each round starts with another, so that none always runs in the same one's wake.
        start = round_number % len(launchers)
        for launcher in [*launchers[start:], *launchers[:start]]:
            if launcher.name in failures:
                continue
            try:
                outcome = measure(launcher)
                expected = outcome.output if expected is None else expected
                if outcome.output != expected:
                    raise RunFailed(describe_difference(expected, outcome.output))
                samples[launcher.name].append(outcome.sample)
            except RunFailed as failure:
                if launcher == launchers[0]:
                    return {}, {launcher.name: str(failure)}
                failures[launcher.name] = str(failure)
                del samples[launcher.name]
    return samples, failures


def describe_difference(expected: bytes, found: bytes) -> str:
    pairs = enumerate(zip(expected, found, strict=False))
    place = next((at for at, (one, other) in pairs if one != other), min(len(expected), len(found)))
    near = slice(max(0, place - 10), place + 20)
    return (
        f"wrong output at byte {place}: {found[near]!r}, where the first run had {expected[near]!r}"
    )
