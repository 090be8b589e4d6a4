"""The size of the trusted code, as `docs/internals/architecture.md` states it."""

import re

import pytest

import harness

LIMIT = 48_500


def lines_of_code(folder):
    sources = [
        path for path in (harness.ROOT / folder / "src").rglob("*.*") if path.stem != "tests"
    ]
    texts = (path.read_text().split("#[cfg(test)]\nmod tests {")[0] for path in sources)
    lines = (line.strip() for text in texts for line in text.splitlines())
    return sum(bool(line) and not line.startswith("//") for line in lines)


def test_the_stated_sizes_are_true_and_the_runtime_is_small():
    page = (harness.ROOT / "docs/internals/architecture.md").read_text().split("# Trusted code")[1]
    rows = re.findall(r"^\| (.*?) \| (`.*`) \| ([\d,]+) \|$", page, re.MULTILINE)
    folders = {part: re.findall("`(.*?)`", names) for part, names, _ in rows}
    counted = {part: sum(map(lines_of_code, names)) for part, names in folders.items()}
    assert {part: int(size.replace(",", "")) for part, _, size in rows} == pytest.approx(
        counted, rel=0.1
    )
    assert sum(size for part, size in counted.items() if "monitors" not in part) < LIMIT
    crates = {f"sdk-patches/{path.name}" for path in (harness.ROOT / "sdk-patches").iterdir()}
    assert crates <= {name for names in folders.values() for name in names}
