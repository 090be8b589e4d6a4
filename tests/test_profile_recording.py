"""What `ratel profile` records, against `--stats` and the programs' own arithmetic."""

import json
import math
import os
import signal
import sqlite3
import statistics
import subprocess
from pathlib import Path

import pytest

import harness
import policies
from profiled_images import profile_image, sign_for_profiling

RUNS = {
    "exits": ["--no-exitless"],
    "helpers": [],
    "jail": ["--jail"],
    "sgx1": ["--sgx", "1"],
    "isolate": ["--isolate"],
}


@pytest.mark.parametrize("run_kind", RUNS)
def test_counts_agree_with_the_statistics(profile, slow_patterns, tmp_path, run_kind):
    report, database = profile(
        [slow_patterns, "write_lines"], ["--stats", "stats.json", *RUNS[run_kind]]
    )
    stats = json.loads((tmp_path / "stats.json").read_text())
    names = ["ocalls", "exitless", "aex", "pages_accepted"]
    assert [report["counts"][name] for name in names] == [stats[name] for name in names]
    query = """SELECT count(*), sum(bytes), function, max(source) FROM ocalls
        JOIN places ON place = places.id WHERE name = 'write' GROUP BY function"""
    [(count, copied, function, source)] = database.execute(query)
    assert (count, copied, function) == (stats["syscalls"]["write"], 100_000, "write_lines")
    assert "slow_patterns.c:" in source
    assert report["run"]["lost_events"] == 0


def test_statistics_agree_with_an_independent_computation(profile, slow_patterns):
    report, database = profile([slow_patterns, "seek_and_read"])
    calls = {call["name"]: call for call in report["calls"]}
    finished = {name for (name,) in database.execute("SELECT name FROM ocalls WHERE end NOT NULL")}
    assert {"lseek", "read"} <= finished
    for call in (calls[name] for name in finished):
        query = "SELECT end - start FROM ocalls WHERE name = ? AND end IS NOT NULL ORDER BY 1"
        times = [time for (time,) in database.execute(query, [call["name"]])]
        assert call["mean"] == pytest.approx(statistics.mean(times))
        assert call["deviation"] == pytest.approx(statistics.pstdev(times))
        for name, percent in {"median": 50, "p90": 90, "p95": 95, "p99": 99}.items():
            exact = times[math.ceil(len(times) * percent / 100) - 1]
            assert call[name] == pytest.approx(exact, rel=1e-3)
    [(lives,)] = database.execute("SELECT sum(end - start) FROM ecalls")
    assert sum(report["time"].values()) == pytest.approx(lives, rel=0.02)


@pytest.mark.parametrize("run_kind", ["helpers", "jail"])
def test_samples_count_the_time_spent_translating(profile, run_kind):
    script = "import argparse, asyncio, decimal, unittest"
    report, _ = profile(["/usr/bin/python3", "-c", script], RUNS[run_kind])
    assert report["time"]["translating"] > 0


@pytest.mark.parametrize("link", [[], ["-static"]], ids=["dynamic", "static"])
@pytest.mark.parametrize("run_kind", ["helpers", "jail"])
@pytest.mark.by_default("helpers-dynamic", "jail-static")
def test_samples_show_the_programs_own_stack(profile, compile_c, link, run_kind):
    program = compile_c(harness.WORKLOADS / "slow_patterns.c", "-fno-optimize-sibling-calls", *link)
    report, database = profile([program, "compute"], RUNS[run_kind])
    assert report["functions"][0]["function"] == "compute"
    assert report["time"]["program"] > report["time"]["translating"]
    query = """SELECT group_concat(function) FROM samples, json_each(stack)
        JOIN places ON value = places.id
        GROUP BY samples.rowid"""
    stacks = [stack for (stack,) in database.execute(query)]
    assert sum(it.startswith("compute,only_compute,main,") for it in stacks) > len(stacks) / 2
    _, database = profile([program, "write_lines"], RUNS[run_kind])
    callers = (
        "SELECT DISTINCT function FROM ocalls JOIN places ON place = places.id WHERE name = 'write'"
    )
    assert list(database.execute(callers)) == [("write_lines",)]


@pytest.mark.parametrize("run_kind", ["helpers", "jail"])
def test_children_threads_and_wakeups_are_there(profile, slow_patterns, run_kind):
    line = f"{slow_patterns} take_turns fixed; (sleep 0.2; {slow_patterns} write_lines) &"
    report, database = profile(["sh", "-c", line], RUNS[run_kind])
    programs = [Path(path).name for (path,) in database.execute("SELECT path FROM programs")]
    assert {"dash", "sleep", "slow_patterns"} == set(programs)
    assert report["counts"]["ecalls"] == report["counts"]["processes"] + 1 >= 5
    assert next(call["count"] for call in report["calls"] if call["name"] == "write") == 10_000
    query = """SELECT DISTINCT sleeper.pid = waking.pid, sleeper.tid = sleeper.pid,
            waking.tid = waking.pid
        FROM wakeups JOIN ocalls ON ocall = ocalls.id
        JOIN threads sleeper ON thread = sleeper.id JOIN threads waking ON waker = waking.id"""
    assert sorted(database.execute(query)) == [(1, 0, 1), (1, 1, 0)]


@pytest.fixture
def start(environment, ratel, tmp_path):
    def start(script):
        variables = {name: value for name, value in environment.items() if value is not None}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [ratel, "profile", *policies.python(script)]
        started.append(subprocess.Popen(command, env=variables, cwd=tmp_path, text=True, **pipes))
        return started[-1], int(started[-1].stdout.readline())

    started = []
    yield start
    for process in started:
        with process:
            process.kill()


def report_of(run, ratel):
    report = json.loads(run([ratel, "report", "--json"]).stdout)
    return report["run"], {call["name"]: call["count"] for call in report["calls"]}


WAITING = "[os.getppid() for _ in range(500)]; print(os.getpid()); input()"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_killed_program_leaves_a_whole_profile(start, run, ratel, number):
    process, pid = start(WAITING)
    os.kill(pid, number)
    assert process.wait() == -number
    facts, counts = report_of(run, ratel)
    assert (facts["is_finished"], facts["lost_events"], facts["wait_status"] & 127) == (
        True,
        0,
        number,
    )
    assert counts["getppid"] >= 500


def test_a_killed_collector_leaves_a_readable_profile_and_no_program(start, run, ratel, tmp_path):
    process, _ = start(WAITING)

    def is_written():
        with sqlite3.connect(tmp_path / "ratel-profile.db") as database:
            return list(
                database.execute("SELECT count(*) >= 500 FROM ocalls WHERE name = 'getppid'")
            ) == [(1,)]

    harness.wait_until(is_written)
    assert "another run is writing" in run([ratel, "profile", "true"]).stderr
    process.kill()
    assert process.stdout.read() == ""
    facts, counts = report_of(run, ratel)
    assert not facts["is_finished"]
    assert counts["getppid"] >= 500
    assert "unfinished" in run([ratel, "report"]).stdout


def test_events_that_do_not_fit_are_counted(start, run, ratel):
    script = """
        print(os.getpid()); input()
        for _ in range(100_000): os.getpgrp()
        print(); input()
    """
    process, _ = start(script)
    process.send_signal(signal.SIGSTOP)
    print(file=process.stdin, flush=True)
    process.stdout.readline()
    process.send_signal(signal.SIGCONT)
    assert "events were lost" in process.communicate("\n")[1]
    facts, counts = report_of(run, ratel)
    assert 0 < counts["getpgrp"] < 100_000 <= counts["getpgrp"] + facts["lost_events"] < 102_000


def test_signals_and_the_status_pass_through(start):
    # Python forgets a signal that comes just before a call blocks, until that returns.
    process, _ = start(
        "import signal, time; signal.signal(15, lambda *_: sys.exit(7)); print(0)\n"
        "while True: time.sleep(0.01)"
    )
    process.terminate()
    assert process.wait() == 7


def test_a_release_image_shows_only_what_the_host_sees(project, slow_patterns):
    project.sign(program=slow_patterns, encrypted=["."])
    project.succeed("profile", "-o", "../release.db", "app.img", "write_lines")
    database = sqlite3.connect(project / "../release.db")
    private = """SELECT count(*) FROM places
        UNION SELECT count(*) FROM ocalls WHERE place OR cause NOT NULL
        UNION SELECT count(*) FROM samples WHERE state != 'runtime'
        UNION SELECT count(setup) FROM threads"""
    assert set(database.execute(private)) <= {(0,), (None,)}
    assert list(database.execute("SELECT count(*) >= 10000 FROM ocalls")) == [(1,)]
    assert "only what the host sees" in project.succeed("report", "../release.db")


def test_other_files_are_neither_replaced_nor_read(run, ratel, profile, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "is no profile" in run([ratel, "profile", "-o", "notes", "true"]).stderr
    assert "it is no profile" in run([ratel, "report", "notes"]).stderr
    _, database = profile(["true"], file="file:odd name?.db")
    assert "is a profile" in run([ratel, "report", "--html", "-o", "file:odd name?.db", "x"]).stderr
    database.execute("PRAGMA user_version = 2")
    assert "use a newer Ratel" in run([ratel, "report", "file:odd name?.db"]).stderr
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_program_that_cannot_start_leaves_the_earlier_profile(run, ratel, profile, tmp_path):
    def files():
        return {it.name: it.read_bytes() for it in tmp_path.glob("*.db*")}

    profile(["true"])
    before = files()
    for file, program, status in [
        ("profile.db", "/nonexistent", 127),
        ("profile.db", "/etc/passwd", 126),
        ("new.db", "/nonexistent", 127),
    ]:
        result = run([ratel, "profile", "-o", file, program])
        assert (result.status, "wrote" in result.stderr, files()) == (status, False, before)
    assert "wrote" in run([ratel, "profile", "-o", "profile.db", "sh", "-c", "exit 127"]).stderr
    assert files().keys() == before.keys()
    assert files() != before


def test_an_image_that_cannot_start_leaves_the_earlier_profile(project, slow_patterns):
    project.write({"program": slow_patterns.read_bytes()})
    (project / "program").chmod(0o755)
    sign_for_profiling(project, ["./program", "none"])
    profile_image(project, ["none"])
    before = (project / "../signed.db").read_bytes()
    (project / "program").unlink()
    result = project.command("profile", "-o", "../signed.db", "app.img", "none")
    assert (result.status != 0, "wrote" in result.stderr) == (True, False)
    assert (project / "../signed.db").read_bytes() == before


def test_a_limit_on_the_size_of_files_is_reported(run, ratel):
    result = run(["sh", "-c", 'ulimit -f 100; exec "$0" profile true', ratel])
    assert result.status == 125
    assert "cannot write ratel-profile.db" in result.stderr
    assert "ulimit -f" in result.stderr


@pytest.mark.full
def test_ten_million_events_need_no_more_memory_than_one(run, ratel):
    def peaks(count):
        commands = [
            ["profile", "dd", "if=/dev/zero", "of=/dev/null", "bs=1", f"count={count}"],
            ["report", "--html"],
        ]
        results = [run(["time", "-f", "%M", ratel, *words], timeout=280) for words in commands]
        assert not any("were lost" in result.stderr for result in results)
        return [int(result.stderr.split()[-1]) for result in results]

    assert all(
        large < small + 16_000
        for small, large in zip(peaks(500_000), peaks(5_000_000), strict=True)
    )
