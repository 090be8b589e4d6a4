"""Child processes, beyond what the programs in programs/ compare with Linux: what a hostile host
can do to the transfer to a child, and what private shared memory cannot give."""

import re
import resource
import signal

import pytest

from harness import PROGRAMS

HEADERS = """
    #include <fcntl.h>
    #include <spawn.h>
    #include <sys/mman.h>
    #include <sys/shm.h>
    #include "children.h"
    #include "threads.h"
    #define MAP(prot, flags, fd) mmap(NULL, 4096, prot, flags, fd, 0)
"""
PRIVATE = ["--shared-memory", "private"]
HINT = "--shared-memory public"


@pytest.fixture
def program(compile_c):
    return lambda body: compile_c(f"{HEADERS} int main(void) {{ {body}; return 0; }}")


@pytest.fixture
def attack(program, run_ratel):
    """Runs C statements under a test build, whose host does `host`, without the defence `off`."""

    def attack(body, *options, host=None, off=None):
        env = {"RATEL_TEST_HOST": host, "RATEL_TEST_DISABLE": off}
        return run_ratel([program(body)], options, test_build=True, env=env)

    return attack


# The secret is in no file: it exists only at run time. Most of the pages sent are those of `data`.
SECRET = bytes(range(64, 96))
WITH_DATA = """
    static char data[8 << 20];
    for (unsigned long i = !getpid(); i < sizeof data; i++) data[i] = 64 + i % 32;
    #define CHANGED (memcmp(data, data + 32, sizeof data - 32) != 0)
"""
FORK = WITH_DATA + "IN_FORK(_exit(CHANGED)); SHOW(wait(NULL))"
SPAWN = WITH_DATA + 'data[32] = 0; IN_VFORK(execl("/bin/true", data, NULL)); SHOW(wait(NULL))'
FAILED = "fork: -1012\nwait(NULL) = ECHILD\n"
IN_THE_DATA = 40


@pytest.mark.parametrize("body", [FORK, SPAWN], ids=["fork", "spawn"])
def test_no_secret_is_on_the_wire(body, attack, tmp_path):
    assert "fork: 0\n" in attack(body, host="wiretap=sealed").stdout
    assert "fork: 0\n" in attack(body, host="wiretap=open", off="channel-cipher").stdout
    assert SECRET not in (tmp_path / "sealed").read_bytes()
    assert SECRET in (tmp_path / "open").read_bytes()


@pytest.mark.both_versions
def test_only_touched_pages_are_sent(attack, sgx, tmp_path):
    def bytes_sent(touched):
        body = f"""
            char *space = mmap(NULL, 64 << 20, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            for (int i = 0; i < {touched}; i++) space[i << 16] = 1;
            IN_FORK()"""
        assert attack(body, *sgx, host=f"wiretap={touched}").stdout == "fork: 0\n"
        return (tmp_path / str(touched)).stat().st_size

    few, many = bytes_sent(1), bytes_sent(1001)
    assert few < 4 << 20
    assert (many - few) / 4096 == pytest.approx(1000, abs=50)


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        # The greeting, the proof, the description of the process, and pages.
        ("alter=1", "failed attestation"),
        ("alter=2", "was altered"),
        (f"alter={IN_THE_DATA}", "was altered"),
        ("alter-answer=0", "this version of the handshake"),
        ("alter-answer=1", "failed attestation"),
        ("alter-answer=2", "was altered"),
        (f"drop={IN_THE_DATA}", "out of place"),
        (f"repeat={IN_THE_DATA}", "out of place"),
        (f"swap={IN_THE_DATA}", "out of place"),
        ("other-enclave", "failed attestation"),
    ],
)
def test_tampering_fails_the_fork(behaviour, cause, attack):
    result = attack(FORK, host=behaviour)
    assert (result.status, result.stdout) == (0, FAILED)
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("behaviour", "defence", "ending"),
    [
        (f"alter={IN_THE_DATA}", "channel-cipher", 1),
        (f"drop={IN_THE_DATA}", "channel-cipher", 1),
        (f"swap={IN_THE_DATA}", "channel-cipher", 0),
        ("other-enclave", "peer-check", 0),
    ],
)
def test_tampering_works_without_the_defence(behaviour, defence, ending, attack):
    assert attack(FORK, host=behaviour, off=defence).stdout.startswith(f"fork: {ending}\n")


@pytest.mark.parametrize("first", [0, 1, 2, IN_THE_DATA])
def test_an_earlier_transfer_cannot_be_replayed(first, attack):
    body = WITH_DATA + "for (int i = 1; i < 3; i++) { IN_FORK(_exit(i + CHANGED)); }"
    assert attack(body, host=f"replay-from={first}").stdout == "fork: 1\nfork: -1012\n"
    if first == 2:
        twice = attack(body, host="replay-from=2", off="channel-cipher")
        assert twice.stdout == "fork: 1\nfork: 1\n"


@pytest.mark.parametrize("behaviour", ["alter=2", "other-enclave"])
def test_tampering_fails_the_spawn(behaviour, attack):
    assert attack(SPAWN, host=behaviour).stdout == "v" + FAILED


@pytest.mark.parametrize("name", ["fork", "fork_threads", "vfork", "exec"])
@pytest.mark.parametrize(
    ("options", "modes"),
    [(["--sgx", "1", "--tcs", "1", "--size", "128M"], "garbage"), ([], "aex=5,flaky-ioctls")],
    ids=["one-tcs", "aex"],
)
@pytest.mark.simulator
@pytest.mark.by_default("one-tcs-fork", "aex-vfork")
def test_in_the_simulators_stress_modes(name, options, modes, compile_c, run, run_ratel):
    program = compile_c(PROGRAMS / f"process_{name}.c")
    result = run_ratel([program], options, env={"RATEL_SIM": modes})
    assert (result.status, result.stdout, result.stderr) == (0, run([program]).stdout, "")


def test_every_child_runs_in_an_enclave(compile_c, run_ratel):
    # Only in an enclave is the stack this low.
    inside = compile_c("""
        #include <stdio.h>
        int main(void) { char local; return printf("%d", (long)&local < 1L << 45) < 0; }""")
    script = f"""
import os, subprocess
subprocess.run(["{inside}"])
os.waitpid(os.posix_spawn("{inside}", ["a"], {{}}), 0)
os.system("({inside}) | cat")
os.fork() or os.execve(os.open("{inside}", os.O_RDONLY), ["a"], {{}})
os.wait()"""
    assert run_ratel(["/usr/bin/python3", "-c", script]).stdout == "1111"


def test_a_daemon_lets_go_of_stderr(program, start_ratel):
    body = "START_CHILD(fork, close(1), close(2), _exit(getchar()))"
    process = start_ratel([program(body)])
    assert (process.stderr.read(), process.wait(60)) == (b"", 0)


def test_a_vfork_child_does_not_outlive_its_parents_enclave(program, start_ratel):
    process = start_ratel([program('IN_VFORK(dprintf(1, "%d\\n", getpid()), pause())')])
    assert int(process.stdout.readline()) != process.pid
    process.kill()
    # End of file: the child has closed its descriptors.
    assert process.stdout.read() == b""


def test_a_long_chain_of_forks(program, run_ratel):
    body = """
        for (int i = 0; i < 150; i++) if (fork()) _exit(0);
        SHOW(dup(0))"""
    assert run_ratel([program(body)]).stdout == "dup(0) = 3\n"


def test_more_threads_vfork_at_once_than_ratel_has_descriptors(compile_c, run_ratel):
    program = compile_c(
        HEADERS
        + """
        void *have_child(void *unused) {
            return unused = (void *)(long)ending_of(START_CHILD(vfork, usleep(300000)));
        }
        int main(void) { return run_together(40, have_child) != 0; }"""
    )
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    assert run_ratel([program], **few).status == 0


def test_fork_fails_as_on_linux_at_the_limit_of_processes(compile_c, compare):
    source = """
        #include <sys/resource.h>
        #include "children.h"
        int main(void) {
            if (!getuid() && setuid(65534)) return 1;
            setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0});
            IN_FORK();
            IN_VFORK();
            return 0;
        }"""
    assert compare([compile_c(source)]).stdout == "fork: -1011\nvfork: -1011\n"


def test_strace_follows_children(run_ratel):
    result = run_ratel(["sh", "-c", "(/bin/echo a); /bin/echo b; exit"], ["--strace"])
    children = re.findall(r'^ratel: \[(\d+)\] execve\("/bin/echo", .* = 0$', result.stderr, re.M)
    assert len(set(children)) == 2
    assert f"ratel: vfork() = {children[1]}\n" in result.stderr
    assert f'ratel: [{children[1]}] write(1, "b\\n", 2) = 2\n' in result.stderr


def test_statistics_are_the_first_processs(program, run_ratel):
    stats = run_ratel([program("IN_FORK(getpgrp()); IN_VFORK(getpgrp())")]).stats
    assert (stats["syscalls"]["wait4"], stats["syscalls"].get("getpgrp")) == (2, None)


# Private shared memory.


@pytest.mark.parametrize(
    "mapping",
    ["MAP(3, MAP_SHARED | MAP_ANONYMOUS, -1)", 'MAP(3, MAP_SHARED, open("file", O_RDWR))'],
)
def test_a_child_is_told_that_it_cannot_share(mapping, program, run_ratel, sgx, tmp_path):
    (tmp_path / "file").write_text("old")
    options = ["--sgx", "1"] if "ANONYMOUS" in mapping else sgx
    body = f"""
        volatile char *shared = {mapping};
        *shared = 1;
        IN_FORK(munmap((void *)shared, 4096));
        IN_FORK(execl("/bin/true", "true", NULL));
        dprintf(2, "so far so good\\n");
        IN_FORK(_exit(*shared));
        SHOW(*shared)"""
    result = run_ratel([program(body)], [*options, *PRIVATE])
    assert result.stdout == f"fork: 0\nfork: 0\nfork: -{signal.SIGBUS}\n*shared = 1\n"
    assert result.stderr.startswith("so far so good\nratel: a child process cannot use")
    assert HINT in result.stderr


def test_a_child_has_a_read_only_shared_mapping(program, compare):
    body = 'char *text = MAP(1, MAP_SHARED, open("file", 0)); IN_FORK(SHOW(*text))'
    compare([program(body)], PRIVATE, files={"file": "text"})


@pytest.mark.parametrize(("first", "second"), [(3, 3), (3, 1), (1, 3)])
def test_a_second_process_cannot_map_the_same_file(
    first, second, program, start_ratel, run_ratel, tmp_path
):
    (tmp_path / "file").write_text("old")

    def mapper(prot):
        mode = "O_RDWR" if prot == 3 else "O_RDONLY"
        mapping = f'MAP({prot}, MAP_SHARED, open("file", {mode}))'
        return program(f'if ({mapping} == MAP_FAILED) return errno; dprintf(1, "\\n"); getchar()')

    holder = start_ratel([mapper(first)], PRIVATE)
    holder.stdout.readline()
    result = run_ratel([mapper(second)], PRIVATE)
    assert (result.status, HINT in result.stderr) == (16, True)
    holder.communicate()
    assert run_ratel([mapper(second)], PRIVATE).status == 0
