"""`ratel report`: each finding with the fixed form of its program, and the forms of a report."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest

import policies
import signing
from profiled_images import profile_image, sign_for_profiling

# Hardware does not show it.
WORKING_SET = ["--working-set", "--backend", "sim"]
PATTERNS = {
    "ask_again": ("short-calls", "Keep the answer of getppid"),
    "write_lines": ("repeated-calls", "Write 64 KiB at a time, not 10 B"),
    "seek_and_read": ("paired-calls", "one pread"),
    "start_threads": ("short-lived", "pool of threads"),
    "start_processes": ("short-lived", "needs a new enclave"),
    "take_turns": ("short-sleeps", "more work at a time"),
    "sweep_memory": ("paging", "parts that fit"),
    "map_and_unmap": ("page-churn", "MALLOC_MMAP_THRESHOLD_"),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_slow_pattern_is_found_and_its_fixed_form_is_not(profile, slow_patterns, pattern):
    def found(*words):
        options = ["--no-exitless", *WORKING_SET]
        report, _ = profile(
            [slow_patterns, pattern, *words], options, report_options=["--epc-size", "64M"]
        )
        savings = [finding["saving"] for finding in report["findings"]]
        assert savings == sorted(savings, reverse=True)
        return [finding for finding in report["findings"] if finding["kind"] == kind]

    kind, remedy = PATTERNS[pattern]
    [finding] = found()
    assert remedy in finding["remedy"]
    assert finding["saving"] > 0
    assert re.search(r"\d", finding["evidence"])
    assert finding["place"]["function"] == pattern or (kind == "paging" and finding["place"])
    assert found("fixed") == []


def wide(report):
    return [it["evidence"] for it in report["findings"] if it["kind"] == "wide-interface"]


def test_a_wide_policy_is_found_and_the_tighter_one_is_not(profile, run, ratel, tmp_path):
    files = {"read": ["/usr/**", "/etc/**", "/srv/**", "out"], "write": ["out", "/var/log/**"]}
    policies.write(tmp_path / "wide.toml", files=files)
    job = ["sh", "-c", "cat /etc/passwd > out; wc -l out"]
    [evidence] = wide(profile(job, ["--policy", "wide.toml"])[0])
    assert "2 paths of the policy (/srv/**, /var/log/**)" in evidence
    assert " calls (" in evidence
    assert run([ratel, "report", "--tighter-policy", "-o", "tight.toml", "profile.db"]).status == 0
    assert wide(profile(job, ["--policy", "wide.toml", "--policy", "tight.toml"])[0]) == []
    assert "denied mkdir" in run([ratel, "run", "--policy", "tight.toml", "mkdir", "out"]).stderr


def test_a_wide_manifest_is_found(project, compile_c):
    project.write({"used/a": "1", "spare/b": "2", "note": "3"})
    reader = compile_c(
        "#include <stdio.h>\n"
        'int main(void) { return !fopen("used/a", "r") || !fopen("note", "w"); }',
        "-static",
    )

    def unused(trusted):
        project.write(
            {"ratel.toml": f"program = '{reader}'\ntrusted = {trusted}\nplain = ['note']"}
        )
        project.succeed("sign", "--key", project.key, "--debug", "-o", "app.img")
        project.succeed("profile", "app.img")
        return wide(json.loads(project.succeed("report", "--json")))

    assert unused(["used", "spare"]) == ["never used: 1 entries of the manifest (spare)"]
    assert unused(["used"]) == []


def unused_entries(database):
    return {rule for (rule,) in database.execute("SELECT rule FROM allowed WHERE NOT is_used")}


def sign_trusting(project, trusted, **keys):
    manifest = project.manifest() | {"trusted": trusted} | keys
    project.write({"ratel.toml": signing.manifest_text(manifest)})
    project.sign_as_is()


LOOKS = """
    whoami; test -e looked && test -r allowed && test -e alias/file && test -e /mapped/file
    echo $?; readlink link; echo listed/*; cd entered && (test -e absent/file; echo $?)
"""


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=str)
def test_what_the_enclave_serves_by_itself_counts_as_used(project, options):
    files = ["looked", "allowed", "target", "listed/file", "entered/file", "elsewhere/file"]
    project.write(dict.fromkeys([*files, "real/file", "real/other", "real/third", "spare"], ""))
    (project / "link").symlink_to("target")
    (project / "alias").symlink_to("real")
    sign_for_profiling(project, ["/bin/sh", "-c", "whoami; readlink /bin/sh; true"])
    # Of these, `alias/other` is needed only for the link on its way.
    needed = ["looked", "allowed", "link", "listed/file", "entered", "real/file", "alias/other"]
    mapped = {"path": "/mapped", "host": "elsewhere"}
    trusted = [*project.manifest()["trusted"], *needed, mapped, "alias/third", "spare"]
    sign_trusting(project, trusted)
    output = project.succeed("run", "app.img", "-c", LOOKS)
    assert output.split()[1:] == ["0", "target", "listed/file", "1"]

    unused = unused_entries(profile_image(project, ["-c", LOOKS], options)[1])
    assert {it for it in unused if not it.startswith("/")} == {"alias/third", "spare"}
    assert not unused & {"/etc/passwd", "/etc/nsswitch.conf", "/etc/ld.so.cache", "/mapped"}
    sign_trusting(project, [it for it in trusted if it is mapped or it not in unused])
    assert project.succeed("run", "app.img", "-c", LOOKS) == output


def test_a_release_images_trusted_entries_are_not_judged(project):
    project.write({"spare": "", "note": ""})
    sign_for_profiling(project, ["/usr/bin/whoami"])
    sign_trusting(project, [*project.manifest()["trusted"], "spare"], plain=["note"], debug=False)
    assert unused_entries(profile_image(project, [])[1]) == {"note"}


def test_the_summary_fits_a_screen_and_the_diff_shows_the_gain(profile, slow_patterns, run, ratel):
    profile([slow_patterns, "write_lines"], file="slow.db")
    profile([slow_patterns, "write_lines", "fixed"], file="fast.db")
    lines = run([ratel, "report", "slow.db"]).stdout.splitlines()
    assert len(lines) <= 40
    assert any("EPC paging is absent" in line for line in lines)
    assert any(re.match(r"  write +10000 ", line) for line in lines)
    assert (
        "Gone: write is repeated" in run([ratel, "report", "slow.db", "--diff", "fast.db"]).stdout
    )
    diff = json.loads(run([ratel, "report", "slow.db", "--diff", "fast.db", "--json"]).stdout)
    assert next(call["count"] for call in diff["calls"] if call["name"] == "write") == [10_000, 25]


def test_the_trace_has_every_call_inside_its_thread(profile, slow_patterns, run, ratel):
    report, _ = profile([slow_patterns, "take_turns", "fixed"])
    events = json.loads(run([ratel, "report", "--trace", "profile.db"]).stdout)["traceEvents"]
    lives = {it["tid"]: it for it in events if it.get("cat") == "ecall"}
    calls = [it for it in events if it.get("cat") == "ocall"]
    assert (len(lives), len(calls)) == (2, report["counts"]["ocalls"])
    for call in calls:
        life = lives[call["tid"]]
        assert (
            life["ts"] <= call["ts"] <= call["ts"] + call["dur"] <= life["ts"] + life["dur"] + 0.01
        )
    flows = [[it["id"] for it in events if it["ph"] == phase] for phase in "sf"]
    assert flows[0] == flows[1] != []


@pytest.fixture
def page(profile, slow_patterns, run, ratel, tmp_path):
    """The report of a program with hostile names."""
    symbol = "</title></svg><script>document.write('owned')</script>\x1b[2J"
    program = tmp_path / "\"><img src=x onerror=document.title='owned'>&amp;"
    shutil.copy(slow_patterns, program)
    assert (
        run(["objcopy", "--strip-debug", f"--redefine-sym=write_lines={symbol}", program]).status
        == 0
    )
    profile(["sh", "-c", '"$0" write_lines; "$0" sweep_memory fixed', program], WORKING_SET)
    assert "\x1b" not in run([ratel, "report", "profile.db"]).stdout

    # Without its content policy, the page has only its escapes to stand on.
    return re.sub(
        r"<meta http-equiv.*?>", "", run([ratel, "report", "--html", "profile.db"]).stdout
    )


def test_the_page_escapes_hostile_names(page):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(page)
    assert ("svg" in tags, tags & {"script", "img", "link", "iframe"}) == (True, set())
    assert all(name in "".join(texts) for name in ["<script>document.write", "<img src=x"])


@pytest.mark.full
def test_a_browser_shows_hostile_names_as_text_and_draws_each_chart(page, browse):
    probe = """<body onload="const all = selector => [...document.querySelectorAll(selector)];
        document.documentElement.textContent = JSON.stringify({
            title: document.title, text: document.body.innerText,
            foreign: all('script, img, link, iframe, [src], [href]').length,
            charts: all('svg, form')
                .filter(it => (it.getBBox?.() ?? it.getClientRects()[0]).width > 50)
                .map(it => it.classList[0]) })">"""
    seen = json.loads(browse(page.replace("<body>", probe)))
    assert seen["title"].startswith("Profile of sh")
    assert seen["foreign"] == 0
    assert "<script>document.write" in seen["text"]
    assert "<img src=x" in seen["text"]
    assert set(seen["charts"]) == {
        "flame-graph",
        "timelines",
        "call-graph",
        "histogram",
        "scatter",
        "working-set",
    }
