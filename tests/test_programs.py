"""Linux is the oracle: each program in programs/ must behave under Ratel as it does natively.
Together they must make every call that Ratel forwards or emulates."""

import json
import os
import re

import pytest

from harness import PROGRAMS, SKIP_STATUS, SOURCES

# On a kernel that lacks their calls, these have nothing to be compared with. See newer.h.
WITH_NEWER_CALLS = [source for source in SOURCES if "exists(" in source.read_text()]


# What runs on SGX1 without `--full`: those whose subject is memory, faults, TCS or time.
DEPENDS_ON_VERSION = re.compile(
    "memory_.*|(calls|self)_memory|(insn|signal)_faults|calls_(bad_pointers|clocks|time)"
    "|insn_(cpuid|rdtsc)|process_(cpu_time|fork)|thread_(many|timeouts)"
)


def each(sources):
    def case(source):
        marks = [pytest.mark.both_versions] if DEPENDS_ON_VERSION.fullmatch(source.stem) else []
        return pytest.param(source, id=source.stem, marks=marks)

    return pytest.mark.parametrize("source", [case(source) for source in sources])


@pytest.fixture(scope="session")
def measured(shared_directory):
    """The statistics of each program that has been compared, so that it need not run again."""
    with shared_directory("statistics") as directory:
        return directory


@each(SOURCES)
def test_matches_linux(source, compile_c, compare, measured):
    result = compare([compile_c(source)])
    assert result.stdout, "the program printed nothing to compare"
    draft = measured / f"draft-{os.getpid()}"
    draft.write_text(json.dumps(result.stats))
    draft.replace(measured / source.name)


@each(WITH_NEWER_CALLS)
def test_emulated_calls_exist_on_any_kernel(source, compile_c, run_ratel):
    result = run_ratel([compile_c(source)], env={"EVERY_CALL_EXISTS": "1"})
    assert (result.status, result.stdout) == (0, "as expected\n")


def test_memory_calls_with_private_shared_memory(compile_c, compare):
    compare([compile_c(PROGRAMS / "calls_memory.c"), "private"], ["--shared-memory", "private"])


@each([PROGRAMS / f"process_{name}.c" for name in ("shared_memory", "shared_locks", "ordering")])
def test_processes_share_private_memory(source, compile_c, run, run_ratel):
    argv = [compile_c(source), *["kills"] * source.stem.endswith("locks")]
    result = run_ratel(argv, ["--shared-memory", "private"])
    assert (result.status, result.stdout, result.stderr) == (0, run(argv).stdout, "")


def test_every_call_that_works_is_made(measured, compile_c, run, run_ratel, ratel, tmp_path):
    def stats_of(source):
        if (measured / source.name).exists():
            return json.loads((measured / source.name).read_text())
        directory = tmp_path / source.name
        directory.mkdir()
        result = run_ratel([compile_c(source)], cwd=directory)
        assert result.status in (0, SKIP_STATUS), source.name
        return result.stats

    rows = json.loads(run([ratel, "syscalls", "--json"]).stdout)
    working = {row["name"] for row in rows if row["status"] != "refused"}
    made = {name for source in SOURCES for name in stats_of(source)["syscalls"]}
    assert sorted(working - made) == [], "no program's first process makes these calls"
    assert len(working) >= 300
