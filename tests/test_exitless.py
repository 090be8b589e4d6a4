"""Exitless calls. Whether a helper gets a core depends on the machine's load, so most of these use
the test build's eager helpers, which make every call that a helper may."""

import os
import time
from pathlib import Path

import pytest

from harness import PROGRAMS, wait_until

CALLS = 20_000

# Writes numbers to a file and reads them back, a call for each. With a second argument, then waits.
COUNTS = """
    #include <fcntl.h>
    #include <stdlib.h>
    #include <unistd.h>
    int main(int argc, char **argv) {
        int file = open("numbers", O_RDWR | O_CREAT | O_TRUNC, 0600), count = atoi(argv[1]) / 2;
        for (int i = 0; i < count; i++)
            if (write(file, &i, sizeof i) != sizeof i) return 1;
        lseek(file, 0, SEEK_SET);
        for (int i = 0, number; i < count; i++)
            if (read(file, &number, sizeof number) != sizeof number || number != i) return 2;
        if (argc > 2 && write(1, "idle\\n", 5) == 5) pause();
        return read(file, &count, 1) == 0 ? 0 : 3;
    }"""


def eager(*behaviours):
    return {
        "test_build": True,
        "env": {"RATEL_TEST_HOST": ",".join(["eager-helpers", *behaviours])},
    }


@pytest.fixture(autouse=True)
def _needs_helpers(added_options):
    if {"--jail", "--confine", "--no-exitless"} & set(added_options):
        pytest.skip("these options rule out exitless calls")


def test_a_burst_of_calls_saves_exits(compile_c, run_ratel, sgx):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is no core for a helper")

    def saves_exits():
        result = run_ratel([compile_c(COUNTS), CALLS], sgx)
        stats = result.stats
        assert result.status == 0
        assert CALLS < stats["ocalls"] < CALLS + 500
        assert stats["ocalls"] <= stats["exits"] + stats["exitless"]
        return stats["exitless"] > 0

    wait_until(saves_exits)


@pytest.mark.parametrize("option", ["--no-exitless", "--jail", "--confine"])
def test_options_that_leave_every_call_to_an_exit(option, compile_c, run_ratel):
    result = run_ratel([compile_c(COUNTS), 1000], [option], **eager("log-help", "without-keys"))
    assert (result.status, result.stderr) == (0, "")
    assert result.stats["exitless"] == 0
    assert result.stats["exits"] > result.stats["ocalls"] > 1000


def test_one_core_has_no_helper(compile_c, run_ratel):
    core = min(os.sched_getaffinity(0))
    result = run_ratel(["taskset", "-c", core, compile_c(COUNTS), CALLS])
    # A few calls of the dynamic loader's go in a batch.
    assert result.status == 0
    assert result.stats["exitless"] < 10 < CALLS


def test_helpers_change_nothing_that_the_program_sees(compile_c, run, run_ratel, sgx):
    program = compile_c(PROGRAMS / "calls_bursts.c")
    result = run_ratel([program], sgx, **eager("log-help"))
    assert (result.status, result.stdout) == (0, run([program]).stdout)
    helped = {line.removeprefix("ratel: helper: ") for line in result.stderr.splitlines()}
    assert helped >= {"read", "write", "recvfrom", "recvmsg", "close"}
    assert helped & {"fstat", "newfstatat"}


def test_an_idle_program_has_no_helper_and_never_runs(compile_c, start_ratel):
    process = start_ratel([compile_c(COUNTS), 1000, "wait"], **eager())
    assert process.stdout.readline() == b"idle\n"
    tasks = Path(f"/proc/{process.pid}/task")
    wait_until(lambda: len(os.listdir(tasks)) == 1)

    def is_still():
        before = (tasks / f"{process.pid}/status").read_text()
        time.sleep(0.1)
        return "sleeping" in before and before == (tasks / f"{process.pid}/status").read_text()

    wait_until(is_still)


@pytest.mark.parametrize(
    ("behaviour", "is_helped"), [("stalling-helper", False), ("slow-helper", True)]
)
def test_a_late_helper_costs_an_exit_and_each_call_is_made_once(
    behaviour, is_helped, compile_c, run_ratel
):
    result = run_ratel([compile_c(COUNTS), 200], **eager(behaviour, "log-help"))
    assert result.status == 0
    assert ("helper: write" in result.stderr) == is_helped
    assert result.stats["exitless"] < 100


@pytest.mark.parametrize(
    ("behaviour", "lie"),
    [
        ("helpers-long-read", "a result that the call cannot return"),
        ("bad-helper-turn", "an unknown turn of an exitless call"),
    ],
)
def test_a_helpers_lie_stops_the_enclave(behaviour, lie, compile_c, run_ratel):
    def is_caught():
        result = run_ratel([compile_c(COUNTS), 2000], **eager(behaviour))
        # The enclave does not look at the turn of an offer that it has given up on.
        if (behaviour, result.status) == ("bad-helper-turn", 0):
            return False
        assert result.stderr == f"ratel: the enclave stopped because the host lied: {lie}\n"
        return result.status == 125

    wait_until(is_caught)
