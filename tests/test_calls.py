"""What system calls do under Ratel that no native run can show."""

import re
from pathlib import Path

HEADERS = """
    #include <fcntl.h>
    #include <signal.h>
    #include <sys/mman.h>
    #include <sys/prctl.h>
    #include <sys/sem.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <sys/uio.h>
    #include "children.h"
"""


def test_an_outsiders_memory_and_a_childs_descriptors_are_out_of_reach(compile_c, run_ratel):
    source = """
        int main(void) {
            char byte;
            struct iovec piece = {&byte, 1};
            pid_t child = START_CHILD(fork, pause());
            int pidfd = syscall(SYS_pidfd_open, child, 0);
            SHOW(process_vm_readv(getppid(), &piece, 1, &piece, 1, 0));
            SHOW(process_vm_writev(getppid(), &piece, 1, &piece, 1, 0));
            SHOW(syscall(SYS_process_madvise, pidfd, &piece, 1L, MADV_COLD, 0));
            SHOW(syscall(SYS_pidfd_getfd, pidfd, 1, 0));
            kill(child, SIGKILL);
            return ending_of(child) != -SIGKILL;
        }"""
    result = run_ratel([compile_c(HEADERS + source)])
    assert (result.status, re.findall(r"= (\w+)\n", result.stdout)) == (0, ["EPERM"] * 4)
    names = ["process_madvise", "pidfd_getfd"]
    assert {f"{name} on another process" for name in names} <= result.stats["unsupported"].keys()


def test_the_host_does_not_decide_which_way_a_buffer_goes(compile_c, run_ratel):
    source = """
        int main(void) {
            int ends[2];
            struct iovec piece = {"out\\n", 4};
            if (mkfifo("fifo", 0600) || pipe(ends) || close(ends[0]) || close(ends[1])) abort();
            SHOW(vmsplice(open("fifo", O_RDONLY | O_NONBLOCK), &piece, 1, 0));
            SHOW(vmsplice(open("fifo", O_WRONLY), &piece, 1, 0));
            vmsplice(1, &piece, 1, 0);
            return 0;
        }"""
    result = run_ratel([compile_c(HEADERS + source)])
    assert (result.status, re.findall(r"= (\w+)\n", result.stdout)) == (0, ["ENOSYS"] * 2)
    refusal = "vmsplice on a pipe whose direction only the host knows"
    assert result.stats["unsupported"][refusal] == 2, "stdout is for writing"


def test_the_host_does_not_decide_how_long_an_array_is(compile_c, run_ratel):
    source = """
        int main(void) {
            unsigned short values[2];
            key_t key = ftok(".", 1);
            int flags = IPC_CREAT | IPC_EXCL | 0600;
            if (ending_of(START_CHILD(fork, _exit(semget(key, 2, flags) < 0)))) abort();
            SHOW(semctl(semget(key, 0, 0), 0, GETALL, values));
            SHOW(semctl(semget(key, 2, 0), 0, GETALL, values));
            SHOW(semctl(semget(key, 1, 0), 0, SETALL, values));
            return semctl(semget(key, 0, 0), 0, IPC_RMID);
        }"""
    result = run_ratel([compile_c(HEADERS + source)])
    assert (result.status, re.findall(r"= (\w+)\n", result.stdout)) == (
        0,
        ["EINVAL", "0", "EINVAL"],
    )


def test_naming_a_mapping_is_counted_but_not_blamed(compile_c, run_ratel):
    source = "int main(void) { return prctl(PR_SET_VMA, 0L, 0L, 0L, 0L) ? errno : 0; }"
    result = run_ratel([compile_c(HEADERS + source)])
    assert (result.status, result.stderr) == (22, "")
    assert result.stats["unsupported"]["prctl 0x53564d41"] == 1


def test_a_large_transfer_does_not_keep_its_memory(compile_c, start_ratel):
    source = """
        static void be_measured(void) {
            char byte;
            if (write(1, "\\n", 1) != 1 || read(0, &byte, 1) != 1) abort();
        }
        int main(void) {
            static char much[32 << 20];
            if (write(open("/dev/null", O_WRONLY), much, sizeof much) != sizeof much) abort();
            be_measured();
            for (int i = 0; i < 50; i++) getppid();
            be_measured();
            return 0;
        }"""
    process = start_ratel([compile_c(HEADERS + source)], bufsize=0)

    def resident_mib():
        assert process.stdout.read(1) == b"\n"
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.stdin.write(b"\n")
        return int(re.search(r"RssAnon:\s*(\d+) kB", status)[1]) / 1024

    assert resident_mib() - resident_mib() > 28
    assert process.wait() == 0
