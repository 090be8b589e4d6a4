"""Each profiler flag leaves the program's behaviour alone, and has the effect that it names."""

import itertools
import re
import struct
import subprocess

import pytest

from harness import PROGRAMS, WORKLOADS

# A hot loop of many blocks, so that there are traces to look at.
HOT = r"""
#include <stdio.h>
#include <stdlib.h>

#define STEP(n) if (value >> (n) & 1) value += 0x5eed00 + (n); else value = value * 33 + round;
#define STEPS(n) STEP(n) STEP(n + 1) STEP(n + 2) STEP(n + 3)

int main(int argc, char **argv)
{
    volatile unsigned value = 1;
    unsigned rounds = argc > 1 ? atoi(argv[1]) : 20000;
    for (unsigned round = 0; round < rounds; round++) {
        STEPS(0) STEPS(4) STEPS(8) STEPS(12)
    }
    printf("%u\n", value);
}
"""

# The release build raises this limit to a page. The debug build fails two assertions over it.
BAD_LIMIT = ["-thread_private", "-cache_trace_max", "1B"]


@pytest.fixture
def hot(compile_c):
    return compile_c(HOT, "-no-pie")


@pytest.fixture
def logs(hot, run, run_ratel, tmp_path):
    """Runs a program with a line of flags, and returns what went to the files of some name."""
    counter = itertools.count()

    def logs(flags, name, argv=(hot,)):
        directory = tmp_path / f"logs {next(counter)}"
        result = run_ratel(argv, [*flags.split(), "-logdir", directory.name])
        assert result.stderr == f"ratel: DynamoRIO's logs go to {directory}\n"
        assert (result.status, result.stdout) == (0, run(argv).stdout)
        files = sorted(directory.glob(f"*/{name}"))
        return "".join(path.read_bytes().decode("latin-1") for path in files)

    return logs


@pytest.fixture
def statistic(logs):
    """A counter from the end of the debug build's log, which leaves out those that are zero."""

    def statistic(flags, name, **how):
        log = logs(f"-logmask 0x3 {flags}", "*.0.*", **how)
        assert "Basic block fragments generated" in log
        values = re.findall(rf"^ *{re.escape(name)} *: *(\d+)", log, re.MULTILINE)
        return int(values[-1]) if values else 0

    return statistic


@pytest.mark.parametrize(
    "flags",
    [
        "-cache_bb_max 64K -cache_trace_max 64K -thread_private",
        "-debug",
        "-disable_traces",
        "-enable_full_api",
        "-ignore_assert_list *",
        "-max_bb_instrs 1",
        "-max_trace_bbs 2",
        "-msgbox_mask 0xc -pause_on_error -stderr_mask 0 -syntax_intel",
        "-multi_thread_exit",
        "-opt_memory",
        "-reachable_heap",
        "-signal_stack_size 64K -stack_size 1M",
        "-synch_at_exit",
    ],
)
def test_the_program_is_unaffected(flags, compare):
    files = {"numbers": "".join(f"{number * 7919 % 10007}\n" for number in range(5000))}
    compare(["sort", "--parallel=1", "-n", "numbers"], flags.split(), files)


@pytest.mark.parametrize("flag", ["-synch_at_exit", "-multi_thread_exit"])
def test_flags_that_need_threads_to_show_reach_dynamorio(flag, logs):
    assert flag in re.search("Initial options = (.*)", logs(f"-loglevel 1 {flag}", "*"))[1]


@pytest.mark.parametrize("flag", ["-synch_at_exit", "-multi_thread_exit", "-debug"])
@pytest.mark.parametrize("name", ["thread_exit_group", "process_exec"])
def test_dynamorios_own_exit_copes_with_threads(name, flag, compile_c, compare):
    compare([compile_c(PROGRAMS / f"{name}.c")], [flag])


def test_a_failed_clone_is_not_waited_for(compile_c, run_ratel):
    command = [compile_c(WORKLOADS / "many_threads.c"), "live", 5000]
    result = run_ratel(command, ["--size", "256M", "-synch_at_exit"])
    assert (result.status, "EAGAIN" in result.stdout) == (0, True)


# Logs and dumps.


def test_default_log_directory(hot, run_ratel, sgx, tmp_path):
    result = run_ratel([hot], [*sgx, "-loglevel", "1"])
    assert result.stderr == f"ratel: DynamoRIO's logs go to {tmp_path}/ratel-logs\n"
    assert any(path.stat().st_size for path in tmp_path.glob("ratel-logs/*/log.*"))


def test_loglevel(logs):
    assert 0 < 2 * len(logs("-loglevel 1", "log.*")) < len(logs("-loglevel 2", "log.*"))


def test_logmask(logs):
    calls, blocks = (logs(f"-loglevel 2 -logmask {mask}", "log.*") for mask in ("0x8", "0x20"))
    assert ("system call 12\n" in calls, "d_r_dispatch: target" in calls) == (True, False)
    assert ("system call 12\n" in blocks, "d_r_dispatch: target" in blocks) == (False, True)


def test_tracedump_text_and_syntax_intel(logs):
    assert re.search(r"add +\$0x0*5eed00 %e", logs("-tracedump_text", "traces*"))
    assert re.search(r"add +e\w\w, 0x0*5eed00", logs("-tracedump_text -syntax_intel", "traces*"))


def test_tracedump_binary(logs):
    dump = logs("-tracedump_binary", "traces-shared*").encode("latin-1")
    assert struct.unpack_from("<i?", dump) == (1190, True), "the API version, and 64-bit"
    assert struct.pack("<I", 0x5EED00) in dump
    assert b"TRACE #" not in dump


def test_tracedump_origins(logs):
    assert re.search(r"bb 0 = 0x0*40[0-9a-f]{4}\n", logs("-tracedump_origins", "traces*"))
    assert "ORIGINAL CODE" in logs("-tracedump_origins -tracedump_text", "traces*")
    assert "ORIGINAL CODE" not in logs("-tracedump_text", "traces*")


def test_prof_pcs(hot, logs):
    profile = logs("-prof_pcs", "pcsamples.*", [hot, "10000000"])
    assert "of time in FRAGMENT CACHE" in profile
    assert re.search(r"in trace @0x0*40[0-9a-f]{4} ", profile), "samples name the program's code"


# Translation.


def test_disable_traces(statistic):
    name = "Trace fragments generated"
    assert statistic("-disable_traces", name) == 0 < statistic("", name)


def test_max_bb_instrs(statistic):
    name = "Maximum instrs in a bb"
    assert 0 < statistic("-max_bb_instrs 4", name) <= 5 < statistic("", name)


def test_max_trace_bbs(logs):
    def longest_trace(flags):
        dump = logs(f"-tracedump_origins {flags}", "traces*")
        return 1 + max(int(index) for index in re.findall(r"bb (\d+) =", dump))

    assert longest_trace("-max_trace_bbs 3") == 3 < longest_trace("")


def test_thread_private(statistic):
    name = "Shared bbs generated"
    assert statistic("-thread_private", name) == 0 < statistic("", name)


@pytest.mark.parametrize("cache", ["bb", "trace"])
def test_cache_limit(cache, statistic):
    def capacity(flags):
        perl = ["perl", "-e", '$h{$_ * 7919} = sprintf "%x", $_ for 1..3000; @a = sort values %h']
        name = f"Fcache {cache} peak capacity (bytes)"
        return statistic(f"-thread_private {flags}", name, argv=perl)

    assert 0 < capacity(f"-cache_{cache}_max 32K") <= 32 << 10 < capacity("")


def test_opt_memory_and_enable_full_api(statistic):
    name = "Coarse-grain fragments generated"
    assert statistic("-opt_memory", name) > 0
    assert statistic("-opt_memory -enable_full_api", name) == 0


# DynamoRIO's memory.


@pytest.mark.parametrize("flag", ["-stack_size", "-signal_stack_size"])
def test_stack_size(flag, statistic):
    name = "Peak stack capacity (bytes)"
    assert statistic(f"{flag} 2M", name) - statistic(f"{flag} 1M", name) >= 1 << 20


def test_reachable_heap(logs):
    def reservations(flags):
        return set(re.findall(r"(\w+) reservation:", logs(f"-logmask 0x1000 {flags}", "*.0.*")))

    assert reservations("") == {"vmcode", "vmheap"}
    assert reservations("-reachable_heap") == {"vmcode"}


# Debugging DynamoRIO.


def test_stderr_mask(run_ratel):
    assert "ratel: <Starting application" in run_ratel(["true"], ["-stderr_mask", "1"]).stderr
    assert run_ratel(["true"], ["-stderr_mask", "0xe"]).stderr == ""


def test_msgbox_mask(run_ratel):
    result = run_ratel(["cat"], ["-msgbox_mask", "1"], stdin="\n" * 100)
    assert "<press enter to continue>" in result.stderr
    assert 0 < len(result.stdout) < 100, "each prompt takes one key from the program's input"


def test_debug_and_ignore_assert_list(run_ratel):
    def echo(*flags):
        return run_ratel(["echo", "hello"], [*BAD_LIMIT, *flags])

    def failed_at(ignored):
        result = echo("-debug", "-ignore_assert_list", ignored)
        assert (result.status, result.stdout) == (125, "")
        return re.search(r"debug check failure: (\S+:\d+)", result.stderr)[1]

    assert echo().stdout == "hello\n"
    first = failed_at("elsewhere.c:1")
    assert failed_at(f"elsewhere.c:1;{first}") != first
    assert echo("-debug", "-ignore_assert_list", "*").stdout == "hello\n"


def test_pause_on_error(ratel, environment):
    command = [ratel, "run", "-debug", "-pause_on_error", *BAD_LIMIT, "true"]
    env = {name: value for name, value in environment.items() if value}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(f"attach to pid {process.pid}" in line for line in process.stderr)
        finally:
            process.kill()
