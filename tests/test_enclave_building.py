"""The two ways in which Ratel builds less enclave: unmeasured parts, and reuse."""

import json
import re
import socket
from bisect import bisect
from pathlib import Path

import pytest

import harness
from attack_addresses import Process

NOTHING = "int main(void) { return 0; }"
END = 8 << 20
FORKS = """
    #include <sys/wait.h>
    int main(void) {
        int status = 0;
        for (int count = 0; count < 2 && status == 0; count++)
            fork() ? wait(&status) : (END, 0);
        return status >> 8;
    }"""


@pytest.mark.both_versions
def test_each_unmeasured_part_is_checked(attack, sgx):
    results = [attack(NOTHING, *sgx, host=f"alter-part={part}") for part in range(5)]
    assert [result.status for result in results] == [125] * 5
    assert all("its pages are not those that were signed" in it.stderr for it in results)
    undefended = attack(NOTHING, *sgx, host="alter-part=0", off="page-check")
    assert (undefended.status, undefended.stderr) == (0, "")


@pytest.mark.parametrize(
    ("end", "options", "is_reused"),
    [
        ("_exit(0)", [], True),
        ('execl("/bin/true", "true", NULL)', [], True),
        ("raise(SIGKILL)", [], False),
        ("_exit(0)", ["--tcs", "2"], False),
        ("_exit(0)", ["--sgx", "1", "--size", "128M"], False),
        ("_exit(0)", ["--jail"], False),
        ("memset(mmap(0, 40 << 20, 3, 0x22, -1, 0), 1, 40 << 20), _exit(0)", [], False),
    ],
    ids=["exit", "exec", "kill", "two-tcs", "sgx1", "jail", "large"],
)
def test_only_a_small_child_that_exits_with_one_tcs_is_reused(end, options, is_reused, attack):
    result = attack(FORKS.replace("&& status == 0", "").replace("END", end), *options)
    assert (result.status, result.stderr) == (0, "")
    assert (result.stats["run"]["pages_kept"] > 0) == is_reused


def places_of_secret(start_ratel, compile_c, **how):
    """Where the second child's enclave holds what only the first one knew."""
    program = compile_c(harness.WORKLOADS / "two_children.c")
    running = start_ratel([program], test_build=True, **how)
    pid, secret = int(running.stdout.readline()), bytes(byte ^ 0x55 for byte in b"a secret")
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        process = Process(pid, memory)
        listing = re.findall(r"(?m)^(\w+)-(\w+)", Path(f"/proc/{pid}/maps").read_text())
        inside = [(int(a, 16), int(b, 16)) for a, b in listing if int(b, 16) <= process.size]
        # Closed pages too. They lie at the ends of the address space that was never used.
        ends = [(at, min(b - a, END)) for a, b in inside for at in {a, max(a, b - END)}]
        parts = [(at, process.read(at, size)) for at, size in ends]
    assert running.communicate(timeout=harness.TIMEOUT_SECONDS) == (b"", b"")
    names, bounds = ["program", "cache", "rest"], [process.cache_start, process.cache_end]
    return {names[bisect(bounds, start)] for start, contents in parts if secret in contents}


@pytest.mark.simulator
def test_nothing_of_the_old_child_is_left(start_ratel, compile_c, tmp_path):
    assert places_of_secret(start_ratel, compile_c, options=["--stats", "stats.json"]) == set()
    assert json.loads((tmp_path / "stats.json").read_text())["run"]["pages_kept"] > 0
    undefended = places_of_secret(start_ratel, compile_c, env={"RATEL_TEST_DISABLE": "wipe"})
    assert undefended == {"program", "cache", "rest"}


@pytest.mark.parametrize("off", [None, "same-run"])
def test_an_enclave_serves_no_other_run(off, compile_c, run_ratel):
    program = compile_c("#include <unistd.h>\n" + FORKS.replace("END", "_exit(0)"))
    sender, receiver = socket.socketpair()
    with sender, receiver:
        numbers = sender.fileno(), receiver.fileno()
        env = {
            "RATEL_TEST_HOST": "share-enclaves={}:{}".format(*numbers),
            "RATEL_TEST_DISABLE": off,
        }
        first, second = (
            run_ratel([program], test_build=True, env=env, pass_fds=numbers) for _ in range(2)
        )
    assert (first.status, first.stderr) == (0, "")
    if off:
        assert (second.status, second.stderr) == (0, "")
        assert second.stats["run"]["pages_added"] < first.stats["run"]["pages_added"]
    else:
        assert "it reused an enclave outside the run that had it" in second.stderr
