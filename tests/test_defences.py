"""The runtime against a hostile host or program. Where a defence can be turned off in the test
build, the same attack is shown to succeed without it."""

import re
import signal

import pytest

from harness import PROGRAMS

NOTHING = "int main(void) { return getppid() == 0; }"


@pytest.mark.parametrize(
    ("behaviour", "lie"),
    [
        ("long-read", "a result that the call cannot return"),
        ("reused-descriptor", "a new descriptor that is open already"),
        ("bad-errno", "an errno that the call cannot give"),
        ("long-page-in", "the length of a mapped file's pages"),
        ("keep-rights", "the pages are not as it was asked to make them"),
    ],
)
def test_a_lie_stops_the_enclave(behaviour, lie, attack):
    assert attack(NOTHING).status == 0
    result = attack(NOTHING, host=behaviour)
    assert result.status == 125
    assert result.stderr.startswith(f"ratel: the enclave stopped because the host lied: {lie}")


def test_entries_out_of_turn_are_refused(attack):
    result = attack(NOTHING, host="stray-entries")
    assert (result.status, result.stderr) == (0, "ratel: host: entry refused\n" * 3)


@pytest.mark.both_versions
def test_the_hosts_flags_do_not_reach_the_runtime(attack, sgx):
    assert attack(NOTHING, *sgx, sim="dirty-entry").status == 0
    assert attack(NOTHING, *sgx, off="entry-hygiene").status == 0
    undefended = attack(NOTHING, *sgx, sim="dirty-entry", off="entry-hygiene")
    assert undefended.status == 125
    assert re.search(r"stopped after a fault at offset \w+ of its runtime", undefended.stderr)


def test_no_register_leaves_with_an_exit(attack):
    defended = attack(NOTHING, host="read-registers")
    assert (defended.status, defended.stderr) == (0, "")
    assert "in registers" in attack(NOTHING, host="read-registers", off="exit-hygiene").stderr


@pytest.mark.simulator
def test_unmeasured_pages_are_zeroed(attack):
    # Static, since a dynamic loader would not survive the control run.
    source = """
        void _start(void) {
            static volatile long untouched[4096];
            __asm__ volatile("syscall" : : "a"(SYS_exit_group), "D"(untouched[2048] != 0));
        }"""
    how = {"sim": "garbage", "flags": ["-static", "-nostdlib"]}
    options = ["--sgx", "1", "--size", "128M"]
    assert attack(source, *options, **how).status == 0
    assert attack(source, *options, off="zero-unmeasured", **how).status == 1


def test_the_host_cannot_shrink_the_xsave_area(attack):
    source = """
        int main(void) { unsigned a, b, c, d; __cpuid_count(13, 0, a, b, c, d); return b < 576; }"""
    how = {"host": "small-xsave", "flags": ["-static"]}
    assert attack(source, **how).status == 0
    assert attack(source, off="cpuid-check", **how).status == 1


def test_a_pointer_into_the_translator_gives_efault(attack):
    # The program's stack is just below the code cache, which starts with DynamoRIO's own data.
    source = """
        int main(void) {
            int ends[2], readable = pipe(ends);
            char *page = (char *)((long)ends & -4096) + (1 << 17);
            for (; page < (char *)(1 << 28); page += 4096)
                readable += write(ends[1], page, 1) == 1 && read(ends[0], ends + 1, 0) == 0;
            return readable != 0;
        }"""
    assert attack(source, "--size", "256M").status == 0
    assert attack(source, "--size", "256M", off="program-pointers").status == 1


def test_the_program_cannot_remap_the_translator(attack):
    source = """
        int main(void) {
            char *top = (char *)(1L << 28) - (1 << 25);
            SHOW(munmap(top, 1 << 25));
            SHOW(mprotect(top, 4096, PROT_READ));
            SHOW(mmap(top, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
            SHOW(mremap(top, 4096, 8192, MREMAP_MAYMOVE));
            SHOW(madvise(top, 4096, MADV_DONTNEED));
            SHOW(syscall(0x52410001, "DYNAMORIO_OPTIONS"));
            return 0;
        }"""
    errnos = re.findall(r"= (\w+)\n", attack(source, "--size", "256M").stdout)
    assert errnos == ["EINVAL", "ENOMEM", "ENOMEM", "EFAULT", "ENOMEM", "ENOSYS"]


@pytest.mark.both_versions
def test_the_host_cannot_forge_a_fault(attack, sgx):
    source = """
        volatile int ticks;
        void tick(int signal) { ticks += signal != 0; }
        int main(void) {
            handle(SIGALRM, tick, 0);
            // Hot enough to leave DynamoRIO's own code before the first tick.
            for (volatile long i = 0; ticks < 1; i++)
                if (i == 1000000) ualarm(50000, 0);
            return 0;
        }"""
    assert attack(source, *sgx, host="false-faults").status == 0
    assert attack(source, *sgx, host="false-faults", off="fault-check").status == -signal.SIGSEGV


def test_a_signal_from_the_host_is_never_a_fault_nor_the_translators(attack):
    source = """
        void show(int signal, siginfo_t *info, void *context) {
            printf("%d: code %d\\n", signal, context ? info->si_code : 0);
        }
        int main(void) {
            struct sigaction action = {.sa_sigaction = show, .sa_flags = SA_SIGINFO};
            sigaction(SIGSEGV, &action, NULL);
            sigaction(SIGILL, &action, NULL);
            return getppid() == 0;
        }"""
    # Both reach the program, as sent by some process; DynamoRIO sees neither.
    assert attack(source, host="forged-signals").stdout == "11: code 0\n4: code -1\n"
    assert "11: code 1\n" in attack(source, host="forged-signals", off="signal-check").stdout


def test_the_host_cannot_grant_a_lock(attack, run, compile_c):
    # A priority-inheriting mutex takes the kernel's word that it is now held.
    source = PROGRAMS / "thread_locks.c"
    expected = run([compile_c(source)]).stdout
    assert attack(source, host="wrong-wakes").stdout == expected

    source = """
        int word;
        void *take(void *unused) {
            if (syscall(SYS_futex, &word, FUTEX_LOCK_PI_PRIVATE, 0, NULL) == 0) _exit(1);
            return unused;
        }
        int main(void) {
            word = gettid();
            start(take, 0);
            return usleep(300000);
        }"""
    assert attack(source, host="wrong-wakes").status == 0
    assert attack(source, host="wrong-wakes", off="wake-check").status == 1


def test_the_host_never_sees_a_futex(attack):
    source = """
        int word = 0x5ec2e7;
        void *sleep_on_it(void *unused) {
            return syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, word, NULL) ? NULL : unused;
        }
        int main(void) {
            pthread_t thread = start(sleep_on_it, 0);
            while (usleep(50000) || syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1) != 1) continue;
            return join(thread) + (printf("%lx", (long)&word) < 0);
        }"""
    result = attack(source, host="log-requests")
    assert "Some(Sleep)" in result.stderr
    assert "Some(Wake)" in result.stderr
    for secret in (result.stdout, "5ec2e7", "Syscall) [ca,"):
        assert secret not in result.stderr


# Every AEX brings SIGUSR1, and the host's stack pointer aims at the middle of `canary`.
INTERRUPTED_CALLS = """
    __attribute__((section(".canary"))) volatile char canary[1 << 14] = {0};
    volatile int signals;
    void count(int signal) { signals += signal != 0; }
    int main(void) {
        long wrong = 0;
        handle(SIGWINCH, count, 0);
        for (unsigned i = 0; i < sizeof canary; i++) canary[i] = 7;
        for (long round = 0; round < 60; round++) {
            // The program's stack pointer is no better.
            long pid = SYS_getpid, parent = SYS_getppid;
            sigset_t set = set_of(SIGWINCH);
            sigprocmask(SIG_BLOCK, &set, NULL);
            __asm__ volatile("xchg %%rsp, %%rdx; syscall; xchg %0, %1; syscall; xchg %%rsp, %%rdx"
                             : "+a"(pid), "+b"(parent) : "d"(canary + 8192) : "rcx", "r11");
            sigprocmask(SIG_UNBLOCK, &set, NULL);
            wrong += parent != getpid() || pid != getppid();
        }
        for (unsigned i = 0; i < sizeof canary; i++) wrong += canary[i] != 7;
        return wrong ? 1 : signals ? 0 : 2;
    }"""
CANARY = 0x800000
FIXED_CANARY = {"flags": ["-static", f"-Wl,--section-start=.canary={CANARY:#x}"]}


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.by_default("sgx2-1")
def test_an_aex_anywhere_in_the_entry_code_does_no_harm(seed, attack, runtime_symbols, sgx):
    start = runtime_symbols["_start"]
    labels = ["_start", "ratel_primary", "ratel_park", "ratel_gate", "ratel_return"]
    edges = [runtime_symbols[label] - start for label in [*labels, "ratel_return_end"]]
    modes = f"aex={seed},aex-signal=28,aex-focus={edges[-1]},aex-trace,dirty-entry"
    result = attack(
        INTERRUPTED_CALLS, *sgx, sim=f"{modes},entry-stack={CANARY + 8192}", **FIXED_CANARY
    )
    assert result.status == 0, result.stderr[-500:]

    interrupted = {int(offset) for offset in re.findall(r"AEX at entry\+(\d+)", result.stderr)}
    for label, first, end in zip(labels, edges, edges[1:], strict=False):
        assert sum(first <= offset < end for offset in interrupted) >= 10, label


@pytest.mark.simulator
def test_the_primary_handler_keeps_off_the_hosts_stack(attack):
    source = """
        __attribute__((section(".canary"))) volatile long canary[2048] = {0};
        int main(void) {
            for (int i = 0; i < 2048; i++) canary[i] = 7;
            catch_faults();
            TRY(PEEK(mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), 0);
            return canary[1021] != 7;
        }"""
    how = {"sim": f"entry-stack={CANARY + 8192}", **FIXED_CANARY}
    assert attack(source, "--sgx", "1", **how).status == 0
    assert attack(source, "--sgx", "1", off="handler-stack", **how).status == 1
