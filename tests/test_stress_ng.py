"""stress-ng's stressors, verifying: one that passes natively must pass under Ratel.

Left out are those that exhaust memory or pids, sweep /dev, /proc or /sys, or act on the whole
machine, and those of whole interfaces that Ratel refuses, such as io_uring and ptrace.
`zombie` is left out too: on a busy machine it fails natively, by a race with its own children.
"""

import contextlib
import re
import subprocess

import pytest

from job_runner import job_runners
from third_party_suites import PASSED, compare_outcomes, passing

SECONDS = 60
# These may go on until the timeout, the first three even natively, so theirs is short.
ENDLESS = {"sem": 5, "sigio": 5, "yield": 5, "sigpipe": 5}

# Each is a stressor, its number of operations, and its options without their `--STRESSOR-`.
GROUPS = {
    "memory": """
        bigheap 100 growth=64K
        brk 500
        context 100
        madvise 2
        malloc 2000 bytes=16K max=256
        membarrier 20
        memcpy 2
        memfd 4 bytes=2M fds=8
        mincore 50
        misaligned 2
        mlock 20
        mmap 4 bytes=1M
        mmap 4 bytes=1M file
        mmap 4 bytes=1M file mprotect
        mmapaddr 100
        mmapfixed 5
        mprotect 200
        mremap 4 bytes=1M
        msync 50 bytes=1M
        munmap 20
        pagemove 2 bytes=256K
        shm 2 bytes=1M objs=4
        shm-sysv 2 bytes=1M segs=4
        stackmmap 2
        vm 2000 bytes=4M
        vm-addr 2
        vm-rw 4 bytes=1M
        vm-splice 50 bytes=64K
    """,
    "file": """
        access 20
        chdir 2 dirs=64
        chmod 20
        chown 20
        copy-file 20 bytes=128M
        dentry 200
        dir 200 dirs=64
        dirdeep 50 inodes=100
        dirmany 200
        dnotify 2
        dup 50
        epoll 50 domain=unix
        eventfd 200
        fallocate 2 bytes=4M
        fcntl 50
        fifo 500 readers=2
        file-ioctl 20
        filename 50
        flock 200
        fsize 5
        fstat 20 dir=project
        hdd 100 bytes=4M
        inotify 1
        lease 20
        link 1
        locka 200
        lockf 200
        lockofd 200
        pipe 500
        poll 50
        readahead 50 bytes=4M
        rename 200
        revio 100 bytes=4M
        seal 20
        seek 200 size=4M
        sendfile 20 size=1M
        sockpair 200
        splice 50
        symlink 1
        sync-file 2 bytes=4M
        tee 50
        touch 100
        utime 50
        xattr 1
    """,
    "signal": """
        alarm 10
        bad-altstack 10
        fault 50
        itimer 20 freq=1000
        kill 100
        sigabrt 10
        sigchld 10
        sigfd 200
        sigfpe 200
        sigio 50
        signal 200
        signest 50
        sigpending 200
        sigpipe 10
        sigq 200
        sigrt 100
        sigsegv 200
        sigsuspend 100
        sigtrap 200
        timer 200 freq=1000
        timerfd 200 freq=1000
    """,
    "futex": """
        dekker 200
        futex 200
        mq 200
        msg 200
        mutex 200
        nanosleep 100 threads=4
        peterson 200
        sem 200 procs=2
        sem-sysv 200 procs=2
        sleep 20 max=4
        switch 200
    """,
    "process": """
        daemon 5
        exec 10 max=2
        exit-group 4
        fork 20
        pidfd 5
        pthread 50 max=8
        pty 4 max=8
        rlimit 5
        session 5
        spawn 10
        vfork 20
        wait 50
        yield 200
    """,
}


def cases(group):
    return [line.strip() for line in GROUPS[group].strip().splitlines()]


def stress(runner, case):
    name, operations, *options = case.split()
    timeout = ENDLESS.get(name, SECONDS)
    command = ["stress-ng", "--verify", "--metrics-brief", "--temp-path=.", f"--timeout={timeout}"]
    # Without this, a stressor that dies of SIGKILL or SIGSEGV is quietly started again.
    command += ["--oomable", f"--{name}=1", f"--{name}-ops={operations}"]
    command += [f"--{name}-{option}" for option in options]
    process = runner.start(command, env={"LD_PRELOAD": str(runner.directory / "no_syslog.so")})
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS + 20)
    status = process.returncode
    runner.end_processes()

    # stress-ng also succeeds if it skips the stressor, or stops it at the timeout.
    output = process.output()
    done = re.search(rf"\] {name} +(\d+) +([\d.]+) ", output)
    complained = re.search(r"^stress-ng: (fail|error):", output, re.MULTILINE)
    finished = done and int(done[1]) >= int(operations) and float(done[2]) < SECONDS - 1
    if status == 0 and finished and not complained:
        return PASSED
    return f"status {status}\n{output[-2000:]}"


def stress_each(runner, chosen):
    runner.run(["gcc", "-shared", "-fPIC", "-o", "no_syslog.so", "no_syslog.c"], native=True)
    return {case: stress(runner, case) for case in chosen}


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("group", GROUPS)
def test_stressors(group, ratel, environment, record_property):
    # Some stressors refuse to run as root, and others could do harm.
    with job_runners(ratel, environment, ordinary_user=True) as runners:
        with runners.native() as runner:
            native = stress_each(runner, cases(group))
        with runners.under_ratel() as runner:
            inside = stress_each(runner, passing(native))
    # A few depend on the kernel and the file system.
    compare_outcomes(f"stress-ng {group}", native, inside, 0.9 * len(native), record_property)
