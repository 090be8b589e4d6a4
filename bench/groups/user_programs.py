"""The user's own programs, from a TOML file. docs/how-to/benchmark.md describes its keys."""

import re
import shlex
import shutil
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from measuring import Launcher, Outcome, Program, run_once
from results import BenchError
from rounds import Row
from scratch import RunFailed, Scratch

VERSION = 1


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def are_words(value: object) -> bool:
    return isinstance(value, list) and all(word == "" or is_text(word) for word in value)


def are_variables(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return are_words([*value.values()]) and all(is_text(name) and "=" not in name for name in value)


KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "name": (is_text, "some text, in quotes"),
    "command": (lambda value: is_text(value) or are_words(value), "a string or a list of strings"),
    "directory": (is_text, "some text, in quotes"),
    "stdin": (is_text, "some text, in quotes"),
    "environment": (are_variables, 'a table of strings, such as { THREADS = "2" }'),
    "outputs": (are_words, "a list of strings"),
    "ignore": (is_text, "a regular expression"),
    "microseconds": (is_text, "a regular expression"),
    "timeout": (
        lambda value: type(value) is int and 0 < value < 1 << 31,
        "a whole number of seconds",
    ),
    "dynamorio-options": (is_text, "some text, in quotes"),
}


@dataclass(frozen=True)
class Entry:
    name: str
    program: Program
    ignore: re.Pattern[bytes] | None
    microseconds: re.Pattern[bytes] | None


def pattern(fields: dict[str, Any], key: str) -> re.Pattern[bytes] | None:
    try:
        return re.compile(fields[key].encode()) if key in fields else None
    except re.error as error:
        raise BenchError(f"`{key}` is not a regular expression: {error}") from error


def read_command(value: str | list[str], directory: Path) -> list[str]:
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BenchError(f"`command` cannot be split into words: {error}") from error
    if not words:
        raise BenchError("`command` is empty")
    program = shutil.which(directory / words[0] if "/" in words[0] else words[0])
    if program is None:
        raise BenchError(f"`{words[0]}` is no executable; for one in {directory}, write ./NAME")
    return [str(program), *words[1:]]


def read_entry(fields: dict[str, Any], folder: Path) -> Entry:
    for key, value in fields.items():
        if key not in KEYS:
            raise BenchError(f"unknown key `{key}`; the keys are {', '.join(KEYS)}")
        is_valid, kind = KEYS[key]
        if not is_valid(value):
            raise BenchError(f"`{key}` must be {kind}, not {value!r}")
    for key in "name", "command":
        if key not in fields:
            raise BenchError(f"`{key}` is missing")
    directory = folder / fields.get("directory", ".")
    if not directory.is_dir():
        raise BenchError(f"`directory`: {directory} is not a directory")
    stdin = directory / fields["stdin"] if "stdin" in fields else None
    if stdin and not stdin.is_file():
        raise BenchError(f"`stdin`: {stdin} is not a file")
    microseconds = pattern(fields, "microseconds")
    if microseconds and microseconds.groups != 1:
        raise BenchError("`microseconds` needs one group, around the number: '([0-9.]+) us'")
    program = Program(
        read_command(fields["command"], directory),
        directory,
        stdin,
        fields.get("environment", {}),
        fields.get("dynamorio-options", ""),
        fields.get("timeout", 3600),
        [directory / name for name in fields.get("outputs", [])],
    )
    name = " ".join(fields["name"].split())
    return Entry(name, program, pattern(fields, "ignore"), microseconds)


def read(path: Path) -> list[Entry]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not UTF-8, as TOML must be; save it so") from error
    except tomllib.TOMLDecodeError as error:
        raise BenchError(f"{path} is not valid TOML: {error}") from error
    version, tables = document.pop("version", None), document.pop("program", None)
    if version != VERSION or type(version) is not int:
        found = "" if version is None else f"; it has {version!r}"
        raise BenchError(f"{path} must start with `version = {VERSION}`{found}")
    if document:
        raise BenchError(
            f"{path}: unknown key `{min(document)}`; start each entry with [[program]]"
        )
    if not (isinstance(tables, list) and tables and all(isinstance(one, dict) for one in tables)):
        raise BenchError(f"{path} lists no programs; start each with [[program]]")
    entries: list[Entry] = []
    for number, fields in enumerate(tables, 1):
        try:
            entry = read_entry(fields, path.absolute().parent)
            if any(entry.name == other.name for other in entries):
                raise BenchError(f"an earlier one is named `{entry.name}` too")
        except BenchError as error:
            raise BenchError(f"{path}, program {number}: {error}") from error
        entries.append(entry)
    return entries


def measure(scratch: Scratch, entry: Entry, launcher: Launcher) -> Outcome:
    outcome = run_once(scratch, entry.program, launcher)
    sample = outcome.sample
    if entry.microseconds:
        figures = entry.microseconds.findall(outcome.output + b"\n" + outcome.messages.encode())
        try:
            # As if the whole run had gone on such operations, which spreads the counts over them.
            operations = sample.seconds * 1e6 / float(figures[0])
            sample = replace(sample, operations=operations, cpu_seconds=None)
        except (IndexError, ValueError, ZeroDivisionError) as error:
            raise RunFailed("`microseconds` finds no number above 0 in its output") from error
    varying = [found for found in (entry.ignore, entry.microseconds) if found]
    lines = outcome.output.splitlines(keepends=True)
    steady = (line for line in lines if not any(found.search(line) for found in varying))
    return Outcome(sample, b"".join(steady))


def row(entry: Entry) -> Row:
    unit = "µs" if entry.microseconds else "s"
    return Row(entry.name, unit, lambda scratch: partial(measure, scratch, entry))
