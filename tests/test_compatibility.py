"""Debian's programs behave under Ratel as they do natively. `compatibility/` has the table."""

import dataclasses
import hashlib
import re
import shutil
from pathlib import Path

import pytest

import harness
import signed_failures
from compatibility import inputs, page
from compatibility.runner import NOT_AT_ALL, PATH, BrokenLine, Runner, Unavailable
from compatibility.table import CASES, EXCEPTIONS, SIGNED_FAILURES

BY_PROGRAM = {case.program: case for case in CASES}

# Each profiler flag, with a value and with the flags that it needs to have an effect.
PROFILER_FLAGS = {
    "-logdir": "-tracedump_text",
    "-loglevel": "-loglevel 1",
    "-logmask": "-logmask 0x8",
    "-tracedump_text": "-tracedump_text",
    "-tracedump_binary": "-tracedump_binary",
    "-tracedump_origins": "-tracedump_origins",
    "-syntax_intel": "-syntax_intel -tracedump_text",
    "-prof_pcs": "-prof_pcs",
    "-disable_traces": "-disable_traces",
    "-max_bb_instrs": "-max_bb_instrs 4",
    "-max_trace_bbs": "-max_trace_bbs 3",
    "-thread_private": "-thread_private",
    "-cache_bb_max": "-cache_bb_max 64K -thread_private",
    "-cache_trace_max": "-cache_trace_max 32K -thread_private",
    "-opt_memory": "-opt_memory",
    "-enable_full_api": "-opt_memory -enable_full_api",
    "-stack_size": "-stack_size 1M",
    "-signal_stack_size": "-signal_stack_size 64K",
    "-reachable_heap": "-reachable_heap",
    "-synch_at_exit": "-synch_at_exit",
    "-multi_thread_exit": "-multi_thread_exit",
    "-debug": "-debug",
    "-ignore_assert_list": "-ignore_assert_list * -debug",
    "-stderr_mask": "-stderr_mask 0",
    "-msgbox_mask": "-msgbox_mask 0xc",
    "-pause_on_error": "-pause_on_error",
}
# Among them are programs with threads, children, an exec, timers and a fatal signal.
PROFILED_PROGRAMS = [
    *["bc", "bzip2", "cat", "cp", "dash", "date", "dd", "diff", "env", "find", "grep", "gzip"],
    *["ls", "mawk", "objdump", "pigz", "ps", "sed", "sha256sum", "sort", "tar", "timeout"],
    *["xargs", "yes"],
]
# What runs without `--full`: those, and the first program of each package.
SAMPLE = {*PROFILED_PROGRAMS, *{case.package: case.program for case in reversed(CASES)}.values()}
# Between them they make, link, rename, map, list, lock and run files, in threads and children.
SIGNED_SAMPLE = {
    *["cp", "dash", "find", "flock", "install", "ld.gold", "ln", "mv", "pigz", "rm", "sed"],
    *["sort", "sqlite3", "tar"],
}


@pytest.fixture(scope="session")
def files(compile_c):
    return inputs.FILES | {
        "hello": compile_c(inputs.HELLO, "-g").read_bytes(),
        "hello.o": compile_c(inputs.HELLO, "-c").read_bytes(),
    }


@pytest.fixture
def runner(run, tmp_path, files):
    return Runner(run, tmp_path, files)


@pytest.fixture
def natively(runner, pytestconfig):
    def natively(case):
        try:
            outcome = runner.natively(case)
        except Unavailable as reason:
            if pytestconfig.getoption("--no-missing-features"):
                raise
            pytest.skip(str(reason).strip())
        as_listed = len(outcome.statuses) == len(case.statuses) and all(
            listed in (None, status)
            for listed, status in zip(case.statuses, outcome.statuses, strict=True)
        )
        if outcome.line_status != 0 or not as_listed:
            raise BrokenLine(outcome.line_status, outcome.statuses, outcome.stderr, outcome.stdout)
        return outcome

    return natively


def assert_same_outcome(native, inside):
    for field in dataclasses.fields(native):
        assert getattr(inside, field.name) == getattr(native, field.name), field.name


def assert_same(case, native, inside, stats):
    assert_same_outcome(native, inside)
    assert [each["stray_illegal_instructions"] for each in stats] == [0] * len(case.statuses)


def expecting_its_result(case, *, sampled=True):
    cause = EXCEPTIONS.get(case.program)
    marks = [pytest.mark.xfail(reason=cause, raises=AssertionError)] if cause else []
    if not sampled:
        marks.append(pytest.mark.full)
    return pytest.param(case, id=case.program, marks=marks)


@pytest.mark.parametrize(
    "case", [expecting_its_result(case, sampled=case.program in SAMPLE) for case in CASES]
)
@pytest.mark.parametrize(
    "version", [pytest.param("2", id="sgx2"), pytest.param("1", id="sgx1", marks=pytest.mark.full)]
)
def test_program(case, version, natively, runner, ratel, added_options):
    native = natively(case)
    assert_same(case, native, *runner.under_ratel(case, ratel, ["--sgx", version, *added_options]))


def expecting_its_signed_result(case):
    marks = signed_failures.marks(SIGNED_FAILURES.get(case.program, []))
    if case.program not in SIGNED_SAMPLE:
        marks.append(pytest.mark.full)
    return pytest.param(case, id=case.program, marks=marks)


@pytest.mark.parametrize("case", [expecting_its_signed_result(case) for case in CASES])
def test_signed_program(case, natively, runner, signed_command, added_options):
    # An image's arguments are fixed. A pid among them repeats only in a new pid namespace.
    case = dataclasses.replace(case, private=case.private or "$SLEEPER" in case.script)
    native = natively(case)
    assert_same_outcome(native, runner.signed(case, signed_command, added_options))


@pytest.mark.full
@pytest.mark.parametrize("case", [expecting_its_result(case) for case in CASES])
@pytest.mark.parametrize("defences", ["--jail --isolate", "--jail --isolate --confine"])
def test_program_under_defences(defences, case, natively, runner, ratel, require):
    require(defences.split())
    assert_same(case, natively(case), *runner.under_ratel(case, ratel, defences.split()))


@pytest.mark.full
@pytest.mark.parametrize("program", PROFILED_PROGRAMS)
@pytest.mark.parametrize("flag", PROFILER_FLAGS)
def test_profiler_flag(flag, program, natively, runner, ratel, tmp_path):
    case, logs = BY_PROGRAM[program], tmp_path / "logs"
    options = PROFILER_FLAGS[flag].split()
    writes_logs = re.search("-log|-tracedump|-prof", PROFILER_FLAGS[flag])
    if writes_logs:
        options += ["-logdir", logs]

    native = natively(case)
    inside, stats = runner.under_ratel(case, ratel, options)
    inside.stderr = inside.stderr.replace(f"ratel: DynamoRIO's logs go to {logs}\n", "")
    assert_same(case, native, inside, stats)
    if writes_logs:
        assert any(logs.glob("*/*"))
        shutil.rmtree(logs)


# The table itself.


@pytest.mark.full
@pytest.mark.parametrize("program", [program for program in BY_PROGRAM if program != "true"])
def test_the_line_is_repeatable_and_notices_a_program_that_does_nothing(program, natively, runner):
    case = BY_PROGRAM[program]
    native = natively(case)
    assert natively(case) == native
    assert runner.launch(case, NOT_AT_ALL) != native


def executable(program):
    return Path(shutil.which(program, path=PATH) or pytest.fail(f"{program} is missing")).resolve()


def executables_of(package, run):
    listing = run(["dpkg", "--listfiles", package]).stdout
    return {Path(path).resolve() for path in re.findall(r"^(?:/usr)?/s?bin/.+", listing, re.M)}


def test_no_program_is_counted_twice():
    first_with = {}
    for case in CASES:
        contents = hashlib.sha256(executable(case.program).read_bytes()).digest()
        assert first_with.setdefault(contents, case) is case


def test_all_of_coreutils_is_there(run):
    listed = {executable(case.program) for case in CASES if case.package == "coreutils"}
    assert listed == executables_of("coreutils", run)


def test_each_program_stands_under_its_package_and_that_is_installed_for_the_tests(run):
    wanted = (harness.ROOT / "tests/packages/default.txt").read_text().splitlines()
    for package in {case.package for case in CASES}:
        listed = {executable(case.program) for case in CASES if case.package == package}
        assert listed <= executables_of(package, run), package
        assert package in wanted


def test_every_documented_profiler_flag_is_tried():
    section = (harness.ROOT / "docs/reference/run.md").read_text().split("## Profiler flags")[1]
    first_column = "".join(re.findall(r"^\| `-[^|]*", section, re.MULTILINE))
    assert sorted(re.findall(r"`(-\w+)", first_column)) == sorted(PROFILER_FLAGS)


def test_the_readme_gives_the_tables_counts():
    lines = (harness.ROOT / "README.md").read_text().splitlines()
    [line] = [it for it in lines if "`scripts/test --compatibility`" in it]
    counts = {len(CASES) - len(failures) for failures in ({}, EXCEPTIONS, SIGNED_FAILURES)}
    assert set(map(int, re.findall(r"\d+", line))) == counts


def test_the_page_is_current():
    assert page.PAGE.read_text() == page.current_page(), "run scripts/test --compatibility"
