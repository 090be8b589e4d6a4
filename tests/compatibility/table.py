"""Reads `programs.txt`, `exceptions.txt` and `signed_failures.txt`."""

import re
from dataclasses import dataclass
from pathlib import Path

import signed_failures

HERE = Path(__file__).resolve().parent
MARK = re.compile(r"(?<![^\s(])@(?P<status>\d*|\?) (?=(?P<program>\S+))")


@dataclass(frozen=True)
class Case:
    package: str
    program: str
    script: str
    private: bool
    # For each marked command, its native status, or None if that depends on the machine.
    statuses: tuple[int | None, ...]


def read_lines(name):
    text = re.sub(r"\n +", " ", (HERE / name).read_text())
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def parse_case(package, line):
    marks = list(MARK.finditer(line))
    programs = {mark["program"].rstrip(";") for mark in marks}
    if len(programs) != 1:
        raise ValueError(f"a line must mark one program: {line}")
    statuses = tuple(None if mark["status"] == "?" else int(mark["status"] or 0) for mark in marks)
    script = line.removeprefix("private: ")
    return Case(package, programs.pop(), script, script != line, statuses)


def read_cases():
    package = None
    for line in read_lines("programs.txt"):
        if heading := re.fullmatch(r"\[(\S+)\]", line):
            package = heading[1]
        else:
            yield parse_case(package, line)


CASES = list(read_cases())
EXCEPTIONS = dict(line.split(": ", 1) for line in read_lines("exceptions.txt"))
SIGNED_FAILURES = signed_failures.read(HERE / "signed_failures.txt", {it.program for it in CASES})
