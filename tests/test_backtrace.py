"""`--backtrace`."""

import re
import signal

import pytest

CRASHER = r"""
    #include <pthread.h>
    #include <signal.h>
    #include <stdlib.h>
    #include <string.h>
    #define SEEN __attribute__((noinline, noclone))
    static const char *how;
    SEEN static void inner(void) {
        void (*volatile nowhere)(void) = 0;
        if (!strcmp(how, "abort"))
            abort();
        if (!strcmp(how, "null-call"))
            nowhere();
        *(volatile int *)nowhere = 1;
    }
    SEEN static void handler(int number) { inner(); exit(number); }
    SEEN static void *outer(void *unused) {
        if (!strcmp(how, "handler"))
            signal(SIGUSR1, handler), raise(SIGUSR1);
        inner();
        return unused;
    }
    int main(int count, char **words) {
        pthread_t thread;
        how = words[count - 1];
        if (!strcmp(how, "thread"))
            pthread_create(&thread, 0, outer, 0), pthread_join(thread, 0);
        return !outer(0);
    }
"""
STACKS = {
    "store": ["inner", "outer", "main"],
    "abort": ["inner", "outer", "main"],
    "null-call": ["inner", "outer", "main"],
    "handler": ["inner", "handler", "outer", "main"],
    "thread": ["inner", "outer"],
}


@pytest.mark.parametrize("how", STACKS)
@pytest.mark.parametrize(
    "options", [[], ["--jail", "--isolate"], ["--sgx", "1"]], ids=["plain", "confined", "sgx1"]
)
def test_a_crash_shows_the_programs_own_stack(run_ratel, compile_c, how, options):
    program = compile_c(CRASHER, "-g")
    result = run_ratel([program, how], ["--backtrace", *options])
    number = signal.SIGABRT if how == "abort" else signal.SIGSEGV
    assert (result.status, result.stderr.split()[1]) == (-number, number.name)
    frames = re.findall(
        r"^ratel:   #\d+ (\S+)(?: \((\w+)\+\w+\))?(.*)", result.stderr, re.MULTILINE
    )
    own = [(name, line) for _, name, line in frames if "program.c:" in line]
    assert [name for name, _ in own] == STACKS[how]
    assert all(re.match(rf"{program}\+|\S*/libc.so.6\+|0x0$", place) for place, _, _ in frames)
    assert how != "store" or own[0][1].endswith("program.c:14")


def test_nothing_is_printed_without_a_crash_or_without_the_option(run_ratel, compile_c):
    killed = run_ratel(["sh", "-c", "kill $$"], ["--backtrace"])
    assert (killed.status, killed.stderr) == (-signal.SIGTERM, "")
    crashed = run_ratel([compile_c(CRASHER, "-g"), "store"])
    assert (crashed.status, crashed.stderr) == (-signal.SIGSEGV, "")


def test_only_a_debug_image_shows_its_stack(project, compile_c):
    project.write({"crasher": compile_c(CRASHER, "-g").read_bytes()})
    (project / "crasher").chmod(0o755)
    project.sign(program="./crasher")
    refused = project.command("run", "--backtrace", "app.img", "store")
    assert refused.status == 125
    assert "a release image refuses --backtrace" in refused.stderr
    project.sign(program="./crasher", debug=True)
    assert "(inner+" in project.command("run", "--backtrace", "app.img", "store").stderr
