"""Reads the lists of what fails as a signed image.

A list has a heading `[kind: cause]` for each cause, and under it the names of the programs that it
affects. The indented lines under a name are what that program's signed run shows and its native run
does not, with `...` for any text.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import pytest


@dataclass
class Failure:
    kind: str
    cause: str
    lines: list[str] = field(default_factory=list)


def read(path, programs):
    """The failures of each program that has any."""
    failures = defaultdict(list)
    heading = latest = None
    for line in path.read_text().splitlines():
        if match := re.fullmatch(r"\[(.+?): (.+)\]", line):
            heading = match.groups()
        elif line.startswith("    "):
            latest.lines.append(line.removeprefix("    "))
        elif not line.startswith("#"):
            for name in line.split():
                if name not in programs:
                    raise ValueError(f"{path} names {name}, which is no program")
                latest = Failure(*heading)
                failures[name].append(latest)
    return dict(failures)


def marks(failures):
    """Any exception but an AssertionError still fails the test, and so does a pass."""
    reason = "; ".join(failure.cause for failure in failures)
    return [pytest.mark.xfail(reason=reason, raises=AssertionError)] if failures else []
