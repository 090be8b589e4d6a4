"""Time on SGX2 comes from the runtime's vDSO. programs/calls_clocks.c compares it with Linux."""

import itertools
import os
import time

import pytest

READER = """
    #include <stdio.h>
    #include <sys/time.h>
    #include <time.h>
    int main(void) {
        struct timespec now;
        struct timeval day;
        for (int round = 0; round < 100000; round++) {
            clock_gettime(CLOCK_MONOTONIC, &now);
            gettimeofday(&day, NULL);
            time(NULL);
        }
        return printf("%ld%09ld", now.tv_sec, now.tv_nsec) < 0;
    }"""

GO_READER = """
    package main
    import "time"
    func main() {
        var now time.Time
        for round := 0; round < 100000; round++ { now = time.Now() }
        print(now.UnixNano())
    }"""


def assert_few_calls(stats):
    calls = sum(stats["syscalls"].get(it, 0) for it in ["clock_gettime", "gettimeofday", "time"])
    assert 0 < calls < 500
    assert stats["ocalls"] < 2000


@pytest.mark.parametrize("command", ["gcc", "gcc -static", "musl-gcc", "musl-gcc -static"])
def test_each_libc_reads_the_hosts_time_without_calls(command, compile_c, run_ratel):
    compiler, *flags = command.split()
    program = compile_c(READER, *flags, compiler=compiler)
    before = time.monotonic_ns()
    result = run_ratel([program])
    assert before < int(result.stdout) < time.monotonic_ns()
    assert_few_calls(result.stats)


@pytest.mark.full
def test_go_does_so_too(run, run_ratel, tool, tmp_path):
    (tmp_path / "reader.go").write_text(GO_READER)
    settings = {"CGO_ENABLED": "0", "GOCACHE": str(tmp_path / "cache"), "PATH": os.environ["PATH"]}
    built = run([tool("go"), "build", "reader.go"], env=settings)
    assert built.status == 0, built.stderr
    before = time.time_ns()
    result = run_ratel([tmp_path / "reader"])
    assert before < int(result.stderr) < time.time_ns()
    assert_few_calls(result.stats)


def test_it_keeps_in_step_with_another_process(compile_c, start_ratel):
    program = compile_c("""
        #include <time.h>
        #include <unistd.h>
        int main(void) {
            struct timespec now;
            for (char byte; read(0, &byte, 1) == 1;)
                if (clock_gettime(CLOCK_MONOTONIC, &now) || write(1, &now, sizeof now) < 0)
                    return 1;
        }""")
    process = start_ratel([program], bufsize=0)
    process.stdin.write(b".")
    process.stdout.read(16)
    end = time.monotonic() + 0.4
    for rounds in itertools.count():
        if rounds >= 100 and time.monotonic() > end:
            break
        before = time.monotonic_ns()
        process.stdin.write(b".")
        seconds, rest = memoryview(process.stdout.read(16)).cast("q")
        # The host may be changing its clock's rate.
        slack = 100_000
        assert before - slack < seconds * 10**9 + rest < time.monotonic_ns() + slack


def test_a_backtrace_leads_out_of_it(compile_c, run_ratel):
    program = compile_c("""
        #include <execinfo.h>
        #include <signal.h>
        #include <time.h>
        #include <unistd.h>
        void *outermost;
        void on_fault(int signal) {
            void *frames[32];
            _exit(signal && frames[backtrace(frames, 32) - 1] != outermost);
        }
        int main(void) {
            void *frames[32];
            struct timespec now, *volatile nowhere = (void *)8;
            outermost = frames[backtrace(frames, 32) - 1];
            signal(SIGSEGV, on_fault);
            // A call gives EFAULT, and the vDSO faults.
            for (int round = 0; round < 100; round++)
                clock_gettime(CLOCK_MONOTONIC, &now), clock_gettime(CLOCK_MONOTONIC, nowhere);
            return 2;
        }""")
    assert run_ratel([program]).status == 0


def test_the_runtime_leaves_alone_what_has_replaced_it(compile_c, run_ratel):
    program = compile_c("""
        #include <string.h>
        #include <sys/auxv.h>
        #include <sys/mman.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(void) {
            static char zeros[4096];
            char *data = (char *)getauxval(AT_SYSINFO_EHDR) - 4096;
            if (mmap(data, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != data)
                return 2;
            return syscall(SYS_time, NULL) <= 0 || memcmp(data, zeros, 4096);
        }""")
    assert run_ratel([program]).status == 0
