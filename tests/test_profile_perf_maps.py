"""Stacks through generated code, named by the perf maps that its runtime writes.

`ratel init` watches the real runtimes without their options, or their maps would stay in /tmp.
"""

import json
import re
import shutil

import pytest

import harness
from profiled_images import findings, profile_image, sign_for_profiling

SOURCES = harness.WORKLOADS / "perf_maps"
HOSTILE = "</label><script>document.write('owned')</script>'); DROP TABLE places; --\x1b[2J"


@pytest.fixture(scope="session")
def compiler(compile_c):
    return compile_c(SOURCES / "compiler.c", "-fno-optimize-sibling-calls")


def stacks(database, only="module = '(perf map)'"):
    """For each sample in its turn: whether it is the first process's, and its functions from the
    outermost."""
    query = f"""SELECT samples.rowid, pid = (SELECT pid FROM threads WHERE id = 1), function
        FROM samples JOIN threads ON thread = threads.id, json_each(stack) AS frame
        JOIN places ON frame.value = places.id WHERE {only} ORDER BY time, frame.key DESC"""
    found = {}
    for sample, is_first, function in database.execute(query):
        found.setdefault(sample, (is_first, []))[1].append(function)
    return list(found.values())


def has_stack(database, *functions):
    return any(
        tuple(it for it in stack if it in functions) == functions for _, stack in stacks(database)
    )


@pytest.mark.parametrize("kind", ["plain", "jail", "signed"])
def test_each_sample_has_the_name_that_its_code_had_then(profile, project, compiler, kind):
    if kind == "signed":
        sign_for_profiling(project, [compiler, "last"])
        report, database = profile_image(project, ["last"])
    else:
        report, database = profile([compiler, "last"], ["--jail"] * (kind == "jail"))
    spinning = [it for it in stacks(database, "1") if it[1][-1] == "spin"]
    assert {stack[stack.index("run") - 1] for _, stack in spinning} == {"main"}
    turns = list(dict.fromkeys((is_first, stack[-2]) for is_first, stack in spinning))
    assert turns == [(1, "first"), (0, "second"), (0, "child's"), (1, "last")]
    assert {it["function"] for it in report["perf_map_functions"]} == {name for _, name in turns}


def test_a_name_stays_text(profile, compiler, run, ratel):
    report, database = profile([compiler, HOSTILE])
    assert HOSTILE in {it["function"] for it in report["perf_map_functions"]}
    # This makes it the place of a finding too.
    slow = (
        "UPDATE tallies SET time = 1e10 WHERE place IN (SELECT id FROM places WHERE function = ?)"
    )
    database.execute(slow, [HOSTILE])
    database.commit()
    page, text = (run([ratel, "report", "profile.db", *form]).stdout for form in [["--html"], []])
    assert "<dt>Place</dt><dd><code>&lt;/label&gt;&lt;script&gt;document.write" in page
    assert "<script" not in page
    assert "\x1b" not in text + page


def test_node(project, tool):
    shutil.copy(SOURCES / "spin.js", project.directory)
    how_to = (harness.ROOT / "docs/how-to/profile.md").read_text()
    arguments = [*re.search(r"\| Node \| `(.*)`", how_to)[1].split(), "spin.js"]
    sign_for_profiling(project, [tool("node"), "spin.js"])
    assert project.succeed("run", "app.img", *arguments).strip().isdigit()
    report, database = profile_image(project, arguments)
    busiest = report["perf_map_functions"][0]
    assert (busiest["function"], "spin.js:2:" in busiest["source"]) == ("spin", True)
    assert has_stack(database, "outer", "spin")
    assert "In the program: spin " in project.succeed("report", "../signed.db")


@pytest.mark.full
def test_python(project):
    python = harness.TARGET / "python/bin/python3"
    if not python.exists():
        pytest.skip("this needs Python 3.12 or later, or micromamba to install it")
    shutil.copy(SOURCES / "spin.py", project.directory)
    arguments = ["-X", "perf", "spin.py"]
    sign_for_profiling(project, [python, "spin.py"])
    report, database = profile_image(project, arguments)
    spinning = {(it[0], *it[1]) for it in stacks(database) if it[1][-1] == "spin"}
    assert spinning == {
        (1, "<module>", "main", "in_parent", "spin"),
        (0, "<module>", "main", "in_child", "spin"),
    }
    [finding] = findings(report, "small-encrypted-writes")
    assert finding["evidence"].startswith("5,000 appends of 40 bytes to data/log ")
    assert finding["place"]["function"] == "append_records"


@pytest.mark.full
def test_java(project, tool, run):
    assert run([tool("javac"), "-d", project.directory, SOURCES / "Spin.java"]).status == 0
    options = ["UnlockDiagnosticVMOptions", "DumpPerfMapAtExit", "PreserveFramePointer"]
    arguments = [*(f"-XX:+{it}" for it in options), "-XX:-Inline", "Spin"]
    sign_for_profiling(project, [tool("java"), "Spin"])
    report, database = profile_image(project, arguments)
    assert report["perf_map_functions"][0]["function"] == "long Spin.spin(int)"
    assert has_stack(database, "long Spin.outer()", "long Spin.spin(int)")


FLAME_PROBE = """<body onload="
    const [brief, whole] = document.querySelectorAll('.flame-graph');
    const frames = graph => Object.fromEntries([...graph.querySelectorAll('label')].map(it => {
        const {x, y, width} = it.getBoundingClientRect();
        return [it.textContent, {x, y, width, tip: it.title}] }));
    const seen = {width: brief.getBoundingClientRect().width, first: frames(brief)};
    const target = [...brief.querySelectorAll('label')].findLast(it => it.textContent == 'second');
    target.scrollIntoView();
    const {x, y, width} = target.getBoundingClientRect();
    document.elementFromPoint(x + width / 2, y + 5).click();
    seen.zoomed = frames(brief);
    brief.querySelector('button').click();
    seen.again = frames(brief);
    whole.closest('details').querySelector('summary').click();
    seen.whole = frames(whole);
    seen.foreign = document.querySelectorAll('script, img, [src], [href]').length;
    document.documentElement.textContent = JSON.stringify(seen)">"""


@pytest.mark.full
def test_a_browser_draws_the_flame_graph_and_zooms_into_it(profile, compiler, run, ratel, browse):
    report, _ = profile([compiler, HOSTILE])
    page = run([ratel, "report", "--html", "profile.db"]).stdout
    # Only the probe needs this. The rest of the page's content policy stays in force.
    page = page.replace("default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';")
    seen = json.loads(browse(page.replace("<body>", FLAME_PROBE)))
    first, zoomed, program = seen["first"], seen["zoomed"], seen["first"]["the program"]
    samples = {it["function"]: it["samples"] for it in report["perf_map_functions"]}
    for name in ["first", "second", "child's"]:
        assert first[name]["tip"].startswith(f"{name}: ")
    hostile = first[HOSTILE.replace("\x1b", "\ufffd")]
    assert (hostile["width"] > 0, seen["foreign"]) == (True, 0)
    share = samples["second"] / sum(it["samples"] for it in report["functions"])
    assert first["second"]["width"] == pytest.approx(share * program["width"], abs=1)
    assert first["second"]["y"] - program["y"] == 18
    assert program["x"] <= first["second"]["x"] < program["x"] + program["width"]

    assert zoomed["second"]["width"] == zoomed["the program"]["width"] == seen["width"]
    assert zoomed["first"]["width"] == 0
    assert seen["again"]["second"]["width"] == first["second"]["width"]
    assert "spin" not in first
    assert seen["whole"]["spin"]["width"] > 0
