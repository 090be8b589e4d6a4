"""Programs behave under `--jail` and `--confine` as they do natively, and the jail is as bare as it
should be. `test_hostile_enclave.py` attacks both."""

import os
import re
import signal
from pathlib import Path

import pytest

import harness
from harness import PROGRAMS

SAMPLE = [
    *["calls_descriptors", "calls_unix_sockets", "memory_files", "process_cpu_time"],
    *["process_exec", "process_fork_threads", "process_vfork", "process_waiting"],
    *["self_descriptors", "signal_restart", "thread_changed_code", "thread_signals"],
    "thread_identity",
]
# It counts the attachments of a System V segment, and the broker has one too.
COUNTS_ATTACHMENTS = "process_sharing"
OTHERS = sorted({path.stem for path in PROGRAMS.glob("*.c")} - {*SAMPLE, COUNTS_ATTACHMENTS})
SPIN = "echo; while :; do :; done"


@pytest.mark.parametrize("sgx", [["--sgx", "2"]], ids=["sgx2"])
@pytest.mark.parametrize("defence", ["--jail", "--confine"])
@pytest.mark.parametrize(
    "name", [*SAMPLE, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]
)
def test_matches_linux(name, defence, compile_c, compare, require):
    require([defence])
    compare([compile_c(PROGRAMS / f"{name}.c")], [defence])


def test_threads_share_few_tcs_in_a_jail(compile_c, compare):
    compare([compile_c(PROGRAMS / "thread_many.c")], ["--jail", "--tcs", "2"])


@pytest.mark.parametrize("defence", ["--jail", "--confine", "--confine --jail"])
def test_memory_is_shared(defence, compile_c, run, run_ratel, require):
    require(defence.split())
    program = compile_c(PROGRAMS / f"{COUNTS_ATTACHMENTS}.c")
    result = run_ratel([program], defence.split())
    assert result.status == 0, result
    native, inside = run([program]).stdout, result.stdout
    if "--jail" in defence:
        native, inside = (re.sub(r".*shm_nattch.*\n", "", text) for text in (native, inside))
    assert inside == native


@pytest.mark.simulator
def test_a_machine_without_keys_refuses_to_confine(run_ratel):
    result = run_ratel(["echo", "ran"], ["--confine"], env={"RATEL_SIM": "no-pkeys"})
    assert (result.status, result.stdout) == (125, "")
    assert re.match(r"ratel: cannot confine.*\n.*protection keys.*\n.*help: ", result.stderr)


def test_a_machine_without_seccomp_refuses_the_jail(compile_c, run, ratel):
    source = """
        #include <errno.h>
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            struct sock_filter rules[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_seccomp, 0, 1),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
            return argc + execv(argv[1], argv + 1);
        }"""
    result = run([compile_c(source), ratel, "run", "--jail", "echo", "ran"])
    assert (result.status, result.stdout) == (125, "")
    assert re.match(r"ratel: cannot lock the jail: .*\n.*help: .*seccomp", result.stderr)


def field(process, name):
    return re.search(rf"^{name}:\s*(\S+)", (process / "status").read_text(), re.M)[1]


def has_ended(process):
    try:
        return field(process, "State") == "Z"
    except OSError:
        return True


@pytest.fixture
def jailed(start_ratel):
    def jailed(argv):
        """Gives the broker and its jail's folder in /proc, once the program has printed a line."""
        broker = start_ratel(argv, ["--jail"])
        assert broker.stdout.readline() == b"\n"
        # After a change of user, the process that opens the device follows it.
        jail, *_ = Path(f"/proc/{broker.pid}/task/{broker.pid}/children").read_text().split()
        return broker, Path("/proc", jail)

    return jailed


def test_the_jail_has_no_files_and_no_privilege(jailed):
    _, jail = jailed(["sh", "-c", "exec 5</etc/passwd; " + SPIN])
    *sockets, device = (os.readlink(link) for link in (jail / "fd").iterdir())
    assert [link[:7] for link in sockets] == ["socket:"] * 2
    assert device in ("/dev/sgx_enclave", "/dev/null"), "the latter is the simulator's"
    for thread in (jail / "task").iterdir():
        assert [field(thread, name) for name in ("Seccomp", "NoNewPrivs")] == ["2", "1"]
        assert int(field(thread, "CapPrm"), 16) == 0


def test_only_the_jail_maps_the_enclave(jailed):
    broker, jail = jailed(["sh", "-c", SPIN])
    assert (jail / "maps").read_text().startswith("00010000-")
    assert not Path(f"/proc/{broker.pid}/maps").read_text().startswith("00010000-")


@pytest.mark.parametrize("user", ["same", "changed"])
def test_the_jail_dies_with_its_broker(user, jailed):
    if user == "changed" and os.geteuid() != 0:
        pytest.skip("only root can change its user")
    change = ["setpriv", "--reuid", "65534"] if user == "changed" else []
    broker, jail = jailed([*change, "sh", "-c", SPIN])
    broker.kill()
    harness.wait_until(lambda: has_ended(jail))


def test_the_broker_dies_with_its_jail(jailed):
    broker, jail = jailed(["sh", "-c", "echo; read line"])
    os.kill(int(jail.name), signal.SIGKILL)
    assert broker.wait(harness.TIMEOUT_SECONDS) == -signal.SIGKILL


def test_a_computing_program_stops_goes_on_and_ends_by_signals_to_the_broker(jailed):
    broker, jail = jailed(["sh", "-c", "trap 'exit 7' TERM; " + SPIN])

    def is_running():
        return any(field(thread, "State") == "R" for thread in (jail / "task").iterdir())

    broker.send_signal(signal.SIGSTOP)
    harness.wait_until(lambda: not is_running())
    broker.send_signal(signal.SIGCONT)
    harness.wait_until(is_running)
    broker.terminate()
    assert broker.wait(harness.TIMEOUT_SECONDS) == 7
    assert not jail.exists()


def test_the_jail_follows_the_brokers_niceness_and_processors(jailed):
    first = str(min(os.sched_getaffinity(0)))
    _, jail = jailed(["nice", "-n", "19", "taskset", "--cpu-list", first, "sh", "-c", SPIN])

    def follows(thread):
        niceness = os.getpriority(os.PRIO_PROCESS, int(thread.name))
        return (niceness, field(thread, "Cpus_allowed_list")) == (19, first)

    harness.wait_until(lambda: any(map(follows, (jail / "task").iterdir())))


def test_a_descriptor_that_is_in_use_can_be_closed_and_replaced(compile_c, compare):
    source = """
        #include <fcntl.h>
        #include <unistd.h>
        #include "threads.h"
        void *take(void *fd) { char byte; return (void *)read((long)fd, &byte, 1); }
        int main(void) {
            for (int way = 0; way < 3; way++) {
                int ends[2], zeros = open("/dev/zero", O_RDONLY);
                SHOW(pipe(ends));
                pthread_t reader = start(take, ends[0]);
                usleep(500000);
                SHOW(way == 2 ? close_range(ends[0], ends[0], 0) : close(ends[0]));
                SHOW(fcntl(ends[0], F_GETFD));
                if (way == 1) CHECK(dup2(zeros, ends[0]) == ends[0]);
                SHOW(write(ends[1], "x", 1));
                SHOW(join(reader));
                SHOW(fcntl(ends[0], F_GETFD));
                CHECK(dup(zeros) == ends[0]);
            }
            return 0;
        }"""
    compare([compile_c(source)], ["--jail"])


def test_the_statistics_count_the_jails_exits(run_ratel):
    plain, jailed = (run_ratel(["/bin/true"], options).stats for options in ([], ["--jail"]))
    assert jailed["mrenclave"] == plain["mrenclave"]
    assert jailed["exits"] > jailed["ocalls"] > plain["ocalls"] / 2
