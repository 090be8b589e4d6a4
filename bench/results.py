"""What a run records, and the JSON file that keeps it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1
NATIVE, DYNAMORIO, RATEL, SIGNED = "Native", "DynamoRIO", "Ratel", "Signed"
WITHOUT, WITH = "Without", "With"


class BenchError(Exception):
    """Something that the user must put right. The message says what."""


@dataclass(frozen=True)
class Counts:
    """From `--stats`. The exits include asynchronous ones. The OCALLs are the first process's."""

    exits: float
    ocalls: float
    pages: float
    # What all exits and changes to pages would take there.
    seconds_on_hardware: float = 0

    def less(self, other: "Counts") -> "Counts":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Counts(*(max(0, ours - theirs) for ours, theirs in pairs))

    def times(self, factor: float) -> "Counts":
        return Counts(*(count * factor for count in astuple(self)))


@dataclass(frozen=True)
class Sample:
    """One run. The operations are calls, bytes or requests, and 1 for a whole program."""

    seconds: float
    operations: float = 1
    resident_mib: float | None = None
    counts: Counts | None = None
    # Of all its threads, and of the children that it has waited for.
    cpu_seconds: float | None = None
    # Of a server's requests, at the 99th percentile.
    latency_seconds: float | None = None


@dataclass(frozen=True)
class Costs:
    """The simulator's, in microseconds."""

    forwarded_call: float
    exit: float


@dataclass(frozen=True)
class Setting:
    machine: str
    options: list[str] = field(default_factory=list)
    jobs: int = 1
    scale: float = 1
    costs: Costs | None = None


@dataclass(frozen=True)
class Result:
    """Each launcher has either a sample for every round, or a failure."""

    group: str
    name: str
    unit: str
    setting: Setting
    samples: dict[str, list[Sample]]
    failures: dict[str, str] = field(default_factory=dict)


def merged(old: Sequence[Result], new: Sequence[Result]) -> list[Result]:
    """A new row takes the place of the old one with its name."""
    return list({(result.group, result.name): result for result in [*old, *new]}.values())


def save(path: Path, results: Sequence[Result]) -> None:
    def short(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            name: float(f"{value:.6g}") if isinstance(value, float) else value
            for name, value in fields
        }

    rows = ",".join(f"\n{json.dumps(asdict(result, dict_factory=short))}" for result in results)
    unfinished = path.with_suffix(".new")
    unfinished.write_text(f'{{"version": {VERSION}, "rows": [{rows}\n]}}\n')
    unfinished.replace(path)


def load(path: Path) -> list[Result]:
    def sample(fields: dict[str, Any]) -> Sample:
        return Sample(**fields | {"counts": fields["counts"] and Counts(**fields["counts"])})

    def result(fields: dict[str, Any]) -> Result:
        costs = fields["setting"]["costs"]
        setting = Setting(**fields["setting"] | {"costs": costs and Costs(**costs)})
        samples = {name: list(map(sample, runs)) for name, runs in fields["samples"].items()}
        return Result(**fields | {"setting": setting, "samples": samples})

    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise BenchError(f"{path} has version {stored['version']}; this reads only {VERSION}")
        return [result(fields) for fields in stored["rows"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BenchError(f"cannot read {path} ({error!r}); restore it from git") from error
