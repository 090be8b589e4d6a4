"""The benchmark's own logic. Nothing here depends on how long anything takes."""

import re
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

pytest.importorskip("tomllib", reason="the benchmark needs Python 3.11")

import aims
import compare
import figures
import page
import results
from groups import cpu, servers, user_programs
from measuring import Launcher, Program, repeated, run_once, whole_run
from results import (
    DYNAMORIO,
    NATIVE,
    RATEL,
    SIGNED,
    BenchError,
    Costs,
    Counts,
    Result,
    Sample,
    Setting,
)
from rounds import Row, take_turns
from scratch import RunFailed, Scratch

ENTRY = 'version = 1\n[[program]]\nname = "a"\ncommand = ["true"]\n'


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return Scratch(tmp_path_factory.mktemp("bench"), 0.01)


def entries(tmp_path, text):
    path = tmp_path / "programs.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return user_programs.read(path)


def result(name="xz", native=(10,), dynamorio=(20,), ratel=(15,), group="cpu", unit="s"):
    times = {NATIVE: native, DYNAMORIO: dynamorio, RATEL: ratel}
    samples = {who: [Sample(time) for time in series] for who, series in times.items() if series}
    failures = {who: "status 1" for who, series in times.items() if not series}
    return Result(group, name, unit, Setting("A machine."), samples, failures)


def launchers_with(word):
    """Launchers under which a shell sees `$WORD` as right, as `word`, and as right."""
    words = {NATIVE: "right", DYNAMORIO: word, RATEL: "right"}
    return [Launcher(name, ("env", f"WORD={value}")) for name, value in words.items()]


def test_a_file_saved_on_windows_is_read(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "tool").touch(0o755)
    text = ENTRY.replace('["true"]', "\"./tool 'two words'\"") + '\ndirectory = "run"\n'
    [entry] = entries(tmp_path, "\ufeff" + text.replace("\n", "\r\n"))
    assert entry.program.command == [str(tmp_path / "run" / "tool"), "two words"]
    assert entry.program.directory == tmp_path / "run"


def test_the_example_of_the_page_is_read(tmp_path):
    (tmp_path / "505.mcf_r/run").mkdir(parents=True)
    for name in "505.mcf_r/run/mcf_r", "lat_syscall":
        (tmp_path / name).touch(0o755)
    guide = (compare.ROOT / "docs/how-to/benchmark.md").read_text()
    [example] = re.findall(r"```toml\n(.*?)```", guide, re.DOTALL)
    assert [user_programs.row(entry).unit for entry in entries(tmp_path, example)] == ["s", "µs"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must start with `version = 1`"),
        (ENTRY.replace("1", "2"), "it has 2"),
        (ENTRY.replace("1", "true"), "it has True"),
        (ENTRY.encode("utf-16"), "is not UTF-8"),
        (ENTRY + "oops\n", "is not valid TOML: .*line 5"),
        ("version = 1", "lists no programs"),
        (ENTRY.replace("[[program]]", "[program]"), r"start each with \[\[program\]\]"),
        (ENTRY.replace("program", "programs"), "unknown key `programs`"),
        (ENTRY + "comand = 1", "program 1: unknown key `comand`; the keys are name, command"),
        (ENTRY.replace('name = "a"', ""), "`name` is missing"),
        (ENTRY.replace('"true"', '"true", 1'), "`command` must be a string or a list of strings"),
        (ENTRY.replace('"true"', ""), "`command` is empty"),
        (ENTRY.replace('["true"]', '"true \'"'), "cannot be split"),
        (ENTRY.replace("true", "./absent"), "`./absent` is no executable"),
        (ENTRY + 'directory = "absent"', "absent is not a directory"),
        (ENTRY + 'stdin = "absent"', "absent is not a file"),
        (ENTRY + "environment = { A = 1 }", "must be a table of strings"),
        (ENTRY + "timeout = 0", "must be a whole number"),
        (ENTRY + 'ignore = "("', "`ignore` is not a regular expression"),
        (ENTRY + 'microseconds = "us"', "needs one group"),
        (ENTRY + ENTRY.partition("\n")[2], "program 2: an earlier one is named `a`"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(BenchError, match=message):
        entries(tmp_path, text)


@pytest.mark.parametrize(
    ("script", "keys", "failure"),
    [
        ("echo same", "", None),
        ("echo $WORD", "", "wrong output at byte 0"),
        ("[ $WORD = right ] || { echo sorry >&2; exit 3; }", "", "status 3: sorry"),
        ("[ $WORD = right ] || kill -TERM $$", "", "Terminated"),
        ("echo took $WORD; echo same", "ignore = '^took'", None),
        ("echo took 1; echo $WORD", "ignore = '^took'", "wrong output"),
        ("echo $WORD >out", "outputs = ['out']", "wrong output"),
        ("[ $WORD = wrong ] || echo same >out", "outputs = ['out']", "it did not write out"),
    ],
)
def test_a_run_that_goes_wrong_fails_and_the_others_go_on(scratch, tmp_path, script, keys, failure):
    [entry] = entries(tmp_path, ENTRY.replace('"true"', f'"sh", "-c", "{script}"') + keys)
    samples, failures = take_turns(
        user_programs.row(entry).prepare(scratch), launchers_with("wrong"), 1
    )
    assert len(samples[NATIVE]) == len(samples[RATEL]) == 1
    if failure:
        assert failure in failures[DYNAMORIO]
        assert DYNAMORIO not in samples
    else:
        assert not failures


def test_an_output_that_changes_natively_gives_no_figure(scratch):
    measure = whole_run(scratch, Program(["sh", "-c", "echo $$"]))
    samples, failures = take_turns(measure, [Launcher(NATIVE)], 2)
    assert not samples
    assert "wrong output" in failures[NATIVE]


def test_only_dynamorio_is_stopped_at_the_final_message(scratch):
    script = "echo $WORD; echo done >&2; exec sleep 100"
    program = Program(["sh", "-c", script], timeout_seconds=30, final_message=b"done")
    assert run_once(scratch, program, launchers_with("hung")[1]).output == b"hung\n"
    with pytest.raises(RunFailed, match="stopped after 1 s"):
        run_once(scratch, replace(program, timeout_seconds=1), launchers_with("")[2])


def test_a_programs_own_figure_replaces_the_wall_time(scratch, tmp_path):
    text = ENTRY.replace('"true"', '"echo", "2.5 us"') + "microseconds = '([0-9.]+) us'"
    sample = user_programs.row(*entries(tmp_path, text)).prepare(scratch)(Launcher(NATIVE)).sample
    assert sample.seconds / sample.operations == pytest.approx(2.5e-6)


def test_counts_for_an_operation_leave_out_the_start(scratch, ratel, environment):
    variables = (f"{name}={value}" for name, value in environment.items() if value)
    launcher = Launcher(RATEL, ("env", *variables, str(ratel), "run"), has_stats=True)
    sample = repeated(scratch, [scratch.compiled("calls"), "null"], 20)(launcher).sample
    start = whole_run(scratch, Program([scratch.compiled("calls"), "0", "null"]))(launcher).sample
    # The start's own count varies a little, with the addresses.
    assert sample.counts.ocalls == pytest.approx(sample.operations, abs=start.counts.ocalls * 0.75)


@pytest.mark.parametrize(("reply", "status"), [(b"pong\n", 0), (b"pang\n", 1)])
def test_the_load_client_checks_replies(scratch, reply, status):
    def answer(connection):
        with connection, connection.makefile("rb") as requests:
            try:
                for _ in requests:
                    connection.sendall(reply)
            except ConnectionError:
                pass

    script = scratch.file("script", b"ping\n\0pong\n\0\0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        command = [scratch.compiled("load", libraries="-lssl"), str(server.getsockname()[1])]
        command += [script, "1", "1", "16", "0", "0", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            for _ in range(16):
                threading.Thread(target=answer, args=[server.accept()[0]]).start()
            assert client.wait() == status


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    row = result(native=(1, 1, 1), dynamorio=(1, 2, 10), ratel=(3, 1, 20))
    assert figures.ratio(row, RATEL, DYNAMORIO) == figures.Spread(2, 0.5, 3)
    assert figures.ratio(replace(row, unit="MiB/s"), RATEL, DYNAMORIO).middle == pytest.approx(0.5)


def test_the_mean_is_geometric_and_leaves_out_what_did_not_run():
    rows = [result(ratel=(10,)), result(ratel=(160,)), result(dynamorio=())]
    assert figures.geometric_mean(rows, RATEL, DYNAMORIO).middle == pytest.approx(2)


@pytest.mark.parametrize(
    ("costs", "seconds"), [(Costs(9, 3), (10 + 7 - 3) / 2), (Costs(9, 8), 10 / 2), (None, None)]
)
def test_the_estimate_for_hardware_stands_beside_the_measured_time(costs, seconds):
    row = replace(result(), setting=Setting("", costs=costs))
    row.samples[RATEL] = [Sample(10, 2, counts=Counts(1e6, 9e6, 2e6, seconds_on_hardware=7))]
    assert figures.estimate_for_hardware(row) == pytest.approx(seconds)
    assert figures.times(row, RATEL) == [10 / 2]


@pytest.mark.parametrize(
    ("last", "word"),
    [
        ({"ratel": (11,)}, aims.MET),
        ({"ratel": (22,)}, aims.MET),
        ({"ratel": (23,)}, aims.MISSED),
        ({"ratel": ()}, aims.MISSED),
        (None, aims.UNKNOWN),
    ],
)
def test_the_verdict_on_the_mean_follows_the_figures(last, word):
    rows = [result(row.name, ratel=(11,)) for row in cpu.ROWS[:-1]]
    rows += [result(cpu.ROWS[-1].name, **last)] if last else []
    assert next(aims.targets(rows)).word == word


@pytest.mark.parametrize(("seconds", "word"), [(14, aims.MET), (15, aims.MISSED)])
def test_a_signed_image_must_meet_the_target_too(seconds, word):
    row = result(cpu.COMPILE, ratel=(11,))
    row.samples[SIGNED] = [Sample(seconds)]
    assert next(one for one in aims.targets([row]) if one.work == cpu.COMPILE).word == word


def test_a_throughput_must_be_high():
    def verdict(seconds):
        loads = servers.FEW, servers.MANY
        rows = [result(f"nginx, {it}", group="servers", unit="requests/CPU s") for it in loads]
        for row in rows:
            row.samples[SIGNED] = [Sample(99, cpu_seconds=seconds)]
        return next(one for one in aims.server_targets(rows) if one.work.endswith("nginx")).word

    assert (verdict(15), verdict(16)) == (aims.MET, aims.MISSED)


def test_the_signed_column_runs_an_image(scratch, ratel, environment):
    variables = {name: value for name, value in environment.items() if value}
    program = Program(["/usr/bin/printenv", "WORD", "PATH"], environment=variables | {"WORD": "x"})
    plain = run_once(scratch, program, Launcher(RATEL, (str(ratel), "run")))
    assert plain.output.startswith(b"x\n")
    assert plain.sample.cpu_seconds > 0
    # An image gets no variable of the host's.
    program = replace(program, command=["/bin/sh", "-c", "echo ${WORD-unset}"])
    assert run_once(scratch, program, Launcher(SIGNED, (str(ratel), "run"))).output == b"unset\n"


def test_every_aim_names_rows_that_exist():
    sample = Sample(1, 1, 1, Counts(0, 0, 0), 1)
    samples = {name: [sample] for name in (*page.LAUNCHERS, results.WITH, results.WITHOUT)}
    defences = compare.defence_rows(Launcher(RATEL, ("true", "run")), "")
    rows = [
        Result(group, row.name, row.unit, Setting("", costs=Costs(1, 1)), samples)
        for group, members in (compare.GROUPS | {"defences": defences}).items()
        for row in members
    ]
    verdicts = [*aims.targets(rows), *aims.further_aims(rows), *aims.defence_aims(rows)]
    assert [one.work for one in verdicts if one.word == aims.UNKNOWN] == []


def test_only_takes_a_group_or_a_word():
    groups = {"files": [Row("Read", "s", None)], "calls": [Row("Stat files", "s", None)]}
    assert list(compare.choose(groups, ["files"])) == ["files"]
    assert list(compare.choose(groups, ["STAT", "read"])) == ["files", "calls"]
    with pytest.raises(BenchError, match="no row matches --only fork"):
        compare.choose(groups, ["read", "fork"])


def test_results_are_merged_saved_and_read_back(tmp_path):
    setting = Setting("Another.", ["--jail"], 2, 0.5, Costs(7, 6))
    new = Result("cpu", "xz", "s", setting, {RATEL: [Sample(1.5, 2, 3, Counts(4, 5, 6, 7))]})
    results.save(tmp_path / "r.json", results.merged([result("xz"), result("Lua")], [new]))
    assert results.load(tmp_path / "r.json") == [new, result("Lua")]
    (tmp_path / "r.json").write_text('{"version": 2}')
    with pytest.raises(BenchError, match="has version 2"):
        results.load(tmp_path / "r.json")


def test_the_page_gets_tables_and_keeps_its_prose():
    empty = page.filled(compare.PAGE.read_text(), [])
    paired = replace(result("Lua", dynamorio=()), setting=Setting("Another.", jobs=2))
    text = page.filled(empty, [result(), paired])
    assert "| xz | 10 s | 20 s | 15 s |  |  | 1.50 (1.50 to 1.50) |" in text
    assert "| Lua | 10 s | fails | 15 s |" in text
    assert "- Lua fails (DynamoRIO): status 1" in text
    assert "A machine. Rounds: 1.\n\nAnother. 2 workloads ran at a time." in text
    assert page.filled(text, []) == empty
    with pytest.raises(BenchError, match="lacks `<!-- CPU -->`"):
        page.filled("", [result()])


def test_the_page_is_that_of_the_stored_results():
    text = compare.PAGE.read_text()
    assert page.filled(text, results.load(compare.STORED)) == text, "run bench/run --render"


@pytest.mark.parametrize("arguments", [["--quick"], ["--programs", "x"], ["--", "--sgx", "1"]])
def test_only_a_standard_run_may_write(run, arguments):
    done = run([sys.executable, compare.__file__, "--write", *arguments])
    assert done.status == 2
    assert "--write goes with none of" in done.stderr
