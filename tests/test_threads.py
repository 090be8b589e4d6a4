"""Threads and locks, beyond what the programs in programs/ compare with Linux."""

import os
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PROGRAMS, WORKLOADS, wait_until

SOAK_SECONDS = int(os.environ.get("RATEL_SOAK_SECONDS", "5"))
JAVA_RUNS = int(os.environ.get("RATEL_JAVA_RUNS", "2"))

THREADED = sorted(PROGRAMS.glob("thread_*.c"))


@pytest.mark.parametrize("source", THREADED, ids=lambda path: path.stem)
@pytest.mark.parametrize("tcs", ["1", pytest.param("4", marks=pytest.mark.full)])
def test_threads_share_few_tcs(source, tcs, compile_c, run, run_ratel):
    program = compile_c(source)
    result = run_ratel([program], ["--sgx", "1", "--tcs", tcs])
    assert (result.status, result.stdout, result.stderr) == (0, run([program]).stdout, "")


@pytest.fixture
def many_threads(compile_c):
    return compile_c(WORKLOADS / "many_threads.c")


def test_a_thousand_threads_live_at_once(many_threads, run_ratel):
    assert run_ratel([many_threads, "live", 1000]).stdout == "1000 made, no error, 1 left\n"


@pytest.mark.full
def test_clone_gives_eagain_at_the_limit(many_threads, run_ratel):
    assert run_ratel([many_threads, "live", 5000]).stdout == "4095 made, EAGAIN, 1 left\n"


@pytest.mark.both_versions
def test_clone_gives_eagain_when_a_small_enclave_is_full(many_threads, run_ratel, sgx):
    result = run_ratel([many_threads, "live", 5000], [*sgx, "--size", "256M"])
    made, outcome = result.stdout.split(" made, ")
    assert (outcome, result.stderr) == ("EAGAIN, 1 left\n", "")
    assert int(made) > 50


def test_ended_threads_leave_nothing_behind(many_threads, run_ratel):
    few, many = (run_ratel([many_threads, "serial", count]) for count in (100, 10_000))
    assert many.stdout == "10000 made, no error, 1 left\n"
    # A TCS for each would be 240 MB. Some threads overlap, which is worth a few stacks.
    assert many.stats["committed_bytes"] < few.stats["committed_bytes"] + (2 << 20)


def exits_for(body, count, compile_c, run_ratel):
    source = f"""
        #include <linux/futex.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        #include "signals.h"
        #include "threads.h"
        pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        int word;
        void on_signal(int signal) {{ word = signal; }}
        int main(int argc, char **argv) {{
            long count = atol(argv[argc - 1]);
            {body}
            return 0;
        }}"""
    result = run_ratel([compile_c(source), count])
    assert result.status == 0
    return result.stats["exits"] + result.stats["exitless"]


@pytest.mark.parametrize(
    "statement",
    [
        "pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex)",
        "syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1)",
        "syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 1, NULL)",
        "handle(SIGUSR1, on_signal, 0), raise(SIGUSR1)",
        "change_mask(SIG_BLOCK, SIGINT), change_mask(SIG_UNBLOCK, SIGINT)",
        "getpid(), gettid(), syscall(SYS_getrandom, &word, sizeof word, 0)",
        "syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &(struct timespec){0})",
    ],
)
def test_no_exit(statement, compile_c, run_ratel):
    body = f"while (count--) {statement};"
    once, often = (exits_for(body, count, compile_c, run_ratel) for count in (1, 20_000))
    assert often < once + 50


def test_threads_that_wait_for_a_lock_sleep(compile_c, run_ratel):
    """One thread holds the lock of the address space while it adds many pages."""
    program = compile_c("""
        #include <sys/mman.h>
        #include <unistd.h>
        #include "threads.h"
        void *change_map(void *unused) {
            for (int count = 0; count < 20; count++) usleep(1000), munmap((void *)0x10000, 4096);
            return unused;
        }
        int main(void) {
            pthread_t all[16];
            for (int at = 0; at < 16; at++) all[at] = start(change_map, 0);
            mmap(0, 256 << 20, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
            for (int at = 0; at < 16; at++) join(all[at]);
        }""")
    assert run_ratel([program]).stats["ocalls"] < 3000


def test_one_exit_wakes_many_threads(compile_c, run_ratel):
    program = compile_c("""
        #include <pthread.h>
        #include <unistd.h>
        pthread_barrier_t all;
        void *meet(void *unused) { pthread_barrier_wait(&all); return unused; }
        int main(void) {
            pthread_t threads[8];
            pthread_barrier_init(&all, NULL, 9);
            for (int i = 0; i < 8; i++) pthread_create(&threads[i], NULL, meet, NULL);
            usleep(100000);
            meet(NULL);
            for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
        }""")
    result = run_ratel([program], test_build=True, env={"RATEL_TEST_HOST": "log-requests"})
    assert result.status == 0
    # A thread that is still spinning needs no word from the host.
    assert re.search(r"Some\(Wake\) \[\w+, [1-7],", result.stderr)


def test_waiting_threads_sleep(compile_c, start_ratel):
    program = compile_c("""
        #include <unistd.h>
        #include "threads.h"
        pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        void *wait_for_ever(void *unused) { pthread_mutex_lock(&mutex); return unused; }
        int main(void) { pthread_mutex_lock(&mutex); return run_together(8, wait_for_ever); }""")
    process = start_ratel([program], ["--sgx", "1", "--tcs", "2"])
    tasks = f"/proc/{process.pid}/task"

    def switches():
        counts = []
        for task in os.listdir(tasks):
            with open(f"{tasks}/{task}/status") as status:
                counts += [line for line in status if "ctxt_switches" in line or "State" in line]
        return counts

    def all_asleep():
        before = switches()
        time.sleep(0.3)
        return before == switches() and sum("sleeping" in line for line in before) == 9

    wait_until(all_asleep)


@pytest.mark.timeout(SOAK_SECONDS + 240)
@pytest.mark.parametrize("options", [["--sgx", "2"], ["--sgx", "1", "--tcs", "3"]], ids=["2", "1"])
@pytest.mark.by_default("1")
def test_soak(options, compile_c, run_ratel):
    soak = compile_c(WORKLOADS / "soak.c")
    # Each AEX brings a SIGWINCH, and so the primary handler.
    injected = {"RATEL_SIM": "aex=3,aex-signal=28,dirty-entry"}
    result = run_ratel([soak, SOAK_SECONDS], options, env=injected, timeout=SOAK_SECONDS + 180)
    assert (result.status, result.stderr) == (0, "")
    assert result.stdout.count(": yes") == 3
    assert result.stdout.startswith("wrong = 0\n")


# Stock programs.


@pytest.fixture(scope="module")
def lines():
    generator = random.Random(1)
    return "".join(f"{generator.getrandbits(40):x} line\n" for _ in range(300_000))


@pytest.mark.parametrize(
    "command",
    [
        "xz -T4 -1 --block-size=500K --keep input",
        "zstd -T4 -B600K --quiet input",
        "sort --parallel=4 -S 64M -o sorted input",
    ],
)
def test_parallel_tool(command, lines, compare):
    assert compare(command.split(), files={"input": lines}).stats["syscalls"]["clone3"] >= 2


def test_openmp(compile_c, compare):
    assert compare([compile_c(WORKLOADS / "openmp.c", "-fopenmp")]).stats["syscalls"]["clone3"] == 3


def test_python_threading_and_asyncio(compare):
    assert compare(["/usr/bin/python3", WORKLOADS / "concurrency.py"]).stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return tmp_path_factory.mktemp("build")


@pytest.mark.full
def test_go(build, run, compare, tool):
    settings = {"CGO_ENABLED": "0", "GOCACHE": str(build / "cache"), "PATH": os.environ["PATH"]}
    built = run([tool("go"), "build", "-o", build, WORKLOADS / "collector.go"], env=settings)
    assert built.status == 0, built.stderr
    # Go reserves more address space than the default SGX1 enclave has.
    assert "nil pointer" in compare([build / "collector"], ["--size", "4G"]).stdout


def test_node(compare, tool):
    assert "later" in compare([tool("node"), WORKLOADS / "jit.js"], ["--size", "8G"]).stdout


@pytest.mark.parametrize("attempt", range(JAVA_RUNS))
@pytest.mark.full
def test_java(attempt, build, run, run_ratel, tool):
    if attempt == 0 or not (build / "Jit.class").exists():
        assert run([tool("javac"), "-d", build, WORKLOADS / "Jit.java"]).status == 0
    command = [tool("java"), "-cp", build, "Jit"]
    result = run_ratel(command)
    assert (result.status, result.stdout, result.stderr) == (0, run(command).stdout, "")
    assert result.stats["stray_illegal_instructions"] == 0


def test_memcached(sgx, start_ratel):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = ["memcached", "-t", "4", "-l", address[0], "-p", address[1], "-U", "0"]
    server = start_ratel([*command, "-u", "nobody"], sgx)

    def is_listening():
        assert server.poll() is None, server.communicate()
        with socket.socket() as attempt:
            return attempt.connect_ex(address) == 0

    def client(number):
        generator = random.Random(number)
        values = {b"%d:%d" % (number, key): generator.randbytes(key * 7) for key in range(300)}
        with (
            socket.create_connection(address, 60) as connection,
            connection.makefile("rwb") as link,
        ):
            for key, value in values.items():
                link.write(b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value))
                link.flush()
                assert link.readline() == b"STORED\r\n"
            for key, value in values.items():
                link.write(b"get %s\r\n" % key)
                link.flush()
                reply = b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)
                assert link.read(len(reply)) == reply

    wait_until(is_listening)
    with ThreadPoolExecutor(8) as clients:
        list(clients.map(client, range(8)))
    server.terminate()
    assert server.wait(60) == 0


MODES = {
    "runs": [],
    "traces": ["-max_trace_bbs", "128"],
    "blocks": ["-max_trace_bbs", "128", "-disable_traces"],
}


@pytest.mark.parametrize("mode", MODES)
def test_a_flush_spares_a_thread_in_a_lookup(mode, compile_c, run, run_ratel):
    program = compile_c(WORKLOADS / "patch_a_callee.c")
    result = run_ratel([program], MODES[mode])
    assert (result.status, result.stdout, result.stderr) == (0, run([program]).stdout, "")


@pytest.mark.parametrize("mode", ["runs", pytest.param("traces", marks=pytest.mark.full)])
def test_a_full_code_cache_is_emptied(mode, compile_c, run, run_ratel):
    # 9 MiB of code, for a cache of 8 MiB.
    command = [compile_c(WORKLOADS / "much_code.c"), 2304]
    result = run_ratel(command, ["--size", "128M", *MODES[mode]])
    assert (result.status, result.stdout, result.stderr) == (0, run(command).stdout, "")
