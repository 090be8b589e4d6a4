"""The README and the pages under `docs/`.

A page's `sh` and `console` blocks run in their order, in one new directory. A `console` block has
the output too, in which `...` stands for any text. A `c` block is saved under the name in its first
comment. A `shell` block needs a checkout, root or hardware; `test_installing.py` has those of the
README.
"""

import re

import pytest

import harness

README = harness.ROOT / "README.md"
INDEX = harness.ROOT / "docs/README.md"
GLOSSARY = harness.ROOT / "docs/concepts/glossary.md"
MANUAL = sorted((harness.ROOT / "docs").rglob("*.md"))
PAGES = [
    README,
    harness.ROOT / "CHANGELOG.md",
    *MANUAL,
    *sorted(harness.ROOT.glob("examples/*/README.md")),
]
# They name the simulator, or rely on its quotes.
SIMULATED = {
    "README.md",
    "docs/how-to/gdb.md",
    "docs/how-to/profile.md",
    "docs/internals/simulator.md",
    "docs/reference/attestation.md",
    "docs/tutorials/attest.md",
    "docs/tutorials/container.md",
    "docs/tutorials/run.md",
    "docs/tutorials/sign.md",
}


def blocks(page, kinds):
    return re.findall(rf"(?ms)^```({kinds})\n(.*?)^```", page.read_text())


def name(page):
    return str(page.relative_to(harness.ROOT))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.simulator] * (name(page) in SIMULATED))
        for page in PAGES
        if blocks(page, "sh|console")
    ],
    ids=name,
)
def test_the_commands_work_as_written(page, ratel, run, tmp_path, request):
    if "unshare --map-root-user" in page.read_text():
        request.getfixturevalue("in_namespaces")
    script, expected = ["exec 3>&1 >&2"], []
    for kind, block in blocks(page, "c|sh|console"):
        lines = block.splitlines()
        if kind == "c":
            file = re.match(r"/\* (\S+\.c)", block)[1]
            script.append(f"cat > {file} <<'END'\n{block}END")
        elif kind == "sh":
            script.append(f"set -eo pipefail\n{block}set +eo pipefail")
        else:
            commands = [line[2:] for line in lines if line.startswith("$ ")]
            script += ["{", *commands, "echo", "} >&3 2>&3"]
            expected += [line for line in lines if line and not line.startswith("$ ")]
    env = {"PATH": f"{ratel.parent}:/usr/bin:/bin", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    result = run(["bash", "-c", "\n".join(script)], env=env)
    assert result.status == 0, result.stderr
    printed = [line.rstrip() for line in result.stdout.splitlines() if line]
    assert len(printed) == len(expected), result.stdout
    for line, wanted in zip(printed, expected, strict=True):
        assert re.fullmatch(".*".join(map(re.escape, wanted.split("..."))), line)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_index_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", INDEX.read_text())
    assert sorted(INDEX.parent / file for file in listed) == [it for it in MANUAL if it != INDEX]


@pytest.mark.parametrize("page", [it for it in MANUAL if it not in (INDEX, GLOSSARY)], ids=name)
def test_an_abbreviation_is_spelt_out_or_linked_to_the_glossary(page):
    abbreviations = re.findall(r"(?m)^### ([A-Z]+)$", GLOSSARY.read_text())
    assert "OCALL" in abbreviations
    prose = re.sub(r"(?ms)^```.*?^```|`[^`]*`", "", page.read_text())
    used = [word for word in abbreviations if re.search(rf"\b{word}s?\b(?!-Notify)", prose)]
    unexplained = [
        word
        for word in used
        if f"({word})" not in prose and f"glossary.md#{word.lower()})" not in prose
    ]
    assert unexplained == []
