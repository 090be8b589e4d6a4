"""Signals from outside act on `ratel` as they would on the program."""

import fcntl
import os
import pty
import signal
import struct
import termios
from pathlib import Path

import pytest

from harness import wait_until

# Says when it is ready, then computes or reads until its handler has run or stdin has a byte.
WAITER = """
    #include <stdlib.h>
    #include <unistd.h>
    #include "report.h"
    #include "signals.h"
    volatile int caught;
    void note(int signal) { caught = signal; }
    int main(int argc, char **argv) {
        char byte;
        for (int i = 2; i < argc; i++)
            handle(atoi(argv[i]), note, SA_RESTART * (atoi(argv[i]) == SIGCONT));
        puts("ready"), fflush(stdout);
        while (!caught && (argv[1][0] == 'c' || read(0, &byte, 1) != 1))
            continue;
        printf("caught %d\\n", caught);
        return 0;
    }"""

either_way = pytest.mark.parametrize("activity", ["computes", "blocks"])


def state_of(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0]


@pytest.fixture
def waiter(compile_c, start_ratel, sgx):
    def waiter(activity, *handled, **how):
        process = start_ratel([compile_c(WAITER), activity, *map(int, handled)], sgx, **how)
        assert process.stdout.readline() == b"ready\n"
        wait_until(lambda: state_of(process) == ("R" if activity == "computes" else "S"))
        return process

    return waiter


@pytest.fixture
def terminal():
    """The master, and the arguments that make the slave a new session's terminal and stdin."""
    master, slave = pty.openpty()
    yield (
        master,
        {
            "stdin": slave,
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        },
    )
    os.close(master)
    os.close(slave)


@either_way
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSEGV, signal.SIGRTMIN + 3])
def test_fatal_by_default(number, activity, waiter):
    process = waiter(activity)
    process.send_signal(number)
    assert process.wait(60) == -number
    assert process.communicate() == (b"", b"")


@either_way
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE, signal.SIGILL, signal.SIGSYS])
def test_handled(number, activity, waiter):
    process = waiter(activity, number)
    process.send_signal(number)
    assert process.wait(60) == 0
    assert process.communicate() == (b"caught %d\n" % number, b"")


@either_way
def test_control_c(activity, waiter, terminal):
    master, how = terminal
    process = waiter(activity, **how)
    os.write(master, b"\x03")
    assert process.wait(60) == -signal.SIGINT


@either_way
def test_window_change(activity, waiter, terminal):
    master, how = terminal
    process = waiter(activity, signal.SIGWINCH, **how)
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 50, 100, 0, 0))
    assert process.communicate(timeout=60) == (b"caught %d\n" % signal.SIGWINCH, b"")


@either_way
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTSTP])
def test_stop_and_continue(number, activity, waiter):
    # A process group with its parent outside it, or SIGTSTP would be dropped.
    process = waiter(activity, signal.SIGCONT, process_group=0)
    process.send_signal(signal.SIGWINCH)
    process.send_signal(number)
    assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == number
    process.send_signal(signal.SIGCONT)
    assert process.communicate(b"x", timeout=60) == (b"caught %d\n" % signal.SIGCONT, b"")


def test_a_burst_of_real_time_signals_arrives_whole_and_in_order(compile_c, start_ratel, run, sgx):
    receiver = compile_c("""
        #include "report.h"
        #include "signals.h"
        volatile int next, out_of_order;
        void take(int signal, siginfo_t *info, void *context) {
            out_of_order += !signal || !context || info->si_int != next++;
        }
        int main(void) {
            struct sigaction action = {.sa_sigaction = take, .sa_flags = SA_SIGINFO};
            sigaction(SIGRTMIN, &action, NULL);
            puts("ready"), fflush(stdout);
            while (next < 2000) continue;
            return out_of_order != 0;
        }""")
    sender = compile_c("""
        #include <signal.h>
        #include <stdlib.h>
        int main(int argc, char **argv) {
            for (int i = 0; i < 2000;)
                i += !sigqueue(atoi(argv[argc - 1]), SIGRTMIN, (union sigval){.sival_int = i});
            return 0;
        }""")
    process = start_ratel([receiver], sgx)
    assert process.stdout.readline() == b"ready\n"
    assert run([sender, process.pid]).status == 0
    assert process.wait(60) == 0


def test_a_fatal_signal_writes_shared_copies_back(compile_c, start_ratel, sgx, tmp_path):
    (tmp_path / "file").write_text("old")
    program = compile_c("""
        #include <fcntl.h>
        #include <string.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(void) {
            memcpy(mmap(0, 3, PROT_WRITE, MAP_SHARED, open("file", O_RDWR), 0), "new", 3);
            return write(1, "\\n", 1) + pause();
        }""")
    process = start_ratel([program], [*sgx, "--shared-memory", "private"])
    process.stdout.readline()
    assert (tmp_path / "file").read_text() == "old"
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
    assert (tmp_path / "file").read_text() == "new"
