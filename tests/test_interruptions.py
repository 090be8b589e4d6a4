"""A host that interrupts the enclave where it likes, alleges faults, and takes pages away."""

import json
import os
import re
import signal
import struct

import pytest

import harness
from harness import PROGRAMS, WORKLOADS

pytestmark = pytest.mark.simulator

PAGE = 0x800000
AT_PAGE = {"flags": ["-static", f"-Wl,--section-start=.page={PAGE:#x}"]}
DECLARE_PAGE = '__attribute__((section(".page"))) long page[512] = {1};'
STOPPED = "stopped after a fault at offset|the host lied"

# Each AEX brings SIGWINCH. Every routine runs just after an entry, where the simulator steps.
CALLS = """
    void ignore(int signal) { (void)signal; }
    int main(void) {
        int ends[2], word = 0, wrong = pipe(ends), rounds = ROUNDS;
        for (int round = 0; round < rounds; round++) {
            // By now the loop is translated.
            if (round == 2) handle(SIGWINCH, ignore, SA_RESTART);
            char sent[300], received[300];
            long size = round % 2 ? 21 : sizeof sent;
            memset(sent, round, size);
            wrong += write(ends[1], sent, size) != size || read(ends[0], received, size) != size;
            int add = FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0);
            wrong += syscall(SYS_futex, &word, FUTEX_WAKE_OP_PRIVATE, 1, 1, &word, add) != 0;
            wrong += memcmp(sent, received, size) != 0;
        }
        return wrong ? 1 : word != rounds ? 2 : 0;
    }"""


@pytest.fixture(scope="session")
def instructions(ratel_test_build, runtime_symbols, tmp_path_factory):
    """Gives the text of each instruction between two symbols, by its distance from the entry."""
    runtime = tmp_path_factory.mktemp("runtime") / "runtime"
    runtime.write_bytes(harness.embedded_files(ratel_test_build)["runtime"])

    def instructions(first, end):
        bounds = [f"--start-address={runtime_symbols[first]}"]
        bounds += [f"--stop-address={runtime_symbols[end]}"]
        argv = ["objdump", "-d", "--no-show-raw-insn", *bounds, runtime]
        lines = re.findall(r"(?m)^ *(\w+):\t(.*)", harness.execute(argv, os.environ).stdout)
        return {int(address, 16) - runtime_symbols["_start"]: text for address, text in lines}

    return instructions


@pytest.fixture
def interrupt(attack):
    """Alleges a fault at each of these distances from the entry. Also gives those reached."""

    def interrupt(distances, *options, off=None, rounds=10):
        modes = f"aex=1,aex-signal=28,aex-trace,aex-each={min(distances)}:{max(distances)}"
        how = {"sim": modes, "host": "false-faults", "off": off, "flags": ["-static"]}
        result = attack(
            f"#define ROUNDS {rounds}{CALLS}", "--no-exitless", "--size", "256M", *options, **how
        )
        reached = {int(it) for it in re.findall(r"AEX at entry([+-]\d+)", result.stderr)}
        result.stderr = re.sub("ratel: simulator: .*\n", "", result.stderr)
        return result, reached

    return interrupt


@pytest.mark.parametrize("options", [[], ["--aex-notify"]], ids=["plain", "notified"])
def test_sgx2_believes_no_fault_in_a_copy_or_an_update(options, interrupt, instructions):
    routines = instructions("ratel_copy_bytes", "ratel_faulted")
    result, reached = interrupt(routines, *options)
    assert (result.status, result.stderr) == (0, "")
    assert reached == routines.keys()


@pytest.mark.parametrize("options", [[], ["--aex-notify"]], ids=["plain", "notified"])
@pytest.mark.by_default("plain")
def test_sgx2_believes_no_fault_in_the_entry_code(options, interrupt, instructions):
    whole, reached = interrupt(instructions("_start", "ratel_return_end"), *options)
    assert (whole.status, whole.stderr) == (0, "")
    # Those AEXs often end the stepping before it gets here.
    part = (
        ("ratel_resuming", "ratel_resuming_end") if options else ("ratel_gate", "ratel_interrupted")
    )
    code = instructions(*part)
    result, further = interrupt(code, *options, rounds=20)
    assert (result.status, result.stderr) == (0, "")
    missed = {text for at, text in code.items() if at not in reached | further}
    # Those run only if the program has set the direction flag, or a hint has been put off.
    assert missed <= {"push   $0x2", "popf", "ud2"}, sorted(missed)


def test_sgx2_believes_no_fault_on_the_way_back(interrupt, instructions):
    code = instructions("ratel_return", "ratel_return_end")
    result, reached = interrupt(code, rounds=60)
    assert (result.status, result.stderr) == (0, "")
    # The prefetch is that of a notification, and the test above has been through it.
    prefetch = {text.split()[0] for at, text in code.items() if at not in reached}
    assert prefetch <= {"ds", "movzbl", "lock", "lfence", "je", "lea"}


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_sgx1_gives_the_right_result_or_stops(interrupt, instructions):
    for distance, text in instructions("ratel_copy_bytes", "ratel_faulted").items():
        result, reached = interrupt([distance], "--sgx", "1")
        has_stopped = result.status == 125 and re.search(STOPPED, result.stderr)
        assert reached, text
        assert result.status == 0 or has_stopped, (text, result)


def test_an_atomic_update_is_not_repeated(interrupt, instructions):
    update = instructions("ratel_fault_site_4", "ratel_fault_site_5")
    assert "cmpxchg" in update.pop(min(update))
    after = [min(update)]
    defended, _ = interrupt(after, "--sgx", "1", rounds=60)
    assert (defended.status, bool(re.search(STOPPED, defended.stderr))) == (125, True)
    assert interrupt(after, "--sgx", "1", off="fault-sites", rounds=60)[0].status == 2


@pytest.mark.both_versions
def test_hiding_an_instruction_forges_no_fault(attack, sgx):
    # Zeros decode as a store to where RAX points.
    source = """
        volatile int ticks;
        void tick(int signal) { ticks += signal != 0; }
        int main(void) {
            handle(SIGALRM, tick, 0);
            for (int round = 0; round < 8; round++) {
                long count = 30000000;
                ualarm(2000, 0);
                __asm__ volatile("1: dec %0; jnz 1b" : "+r"(count) : "a"(8));
            }
            return !ticks;
        }"""
    how = {"host": "hide-code,false-faults", "flags": ["-static"]}
    assert attack(source, *sgx, **how).status == 0
    if sgx[1] == "1":
        assert attack(source, *sgx, off="hidden-pages", **how).status == -signal.SIGSEGV


@pytest.mark.both_versions
def test_hiding_a_buffer_forges_no_error(attack, sgx):
    source = f"""{DECLARE_PAGE}
        int main(void) {{
            return page[0] && getppid() && getcwd((char *)page, 4096) ? 0 : errno;
        }}"""
    how = {"host": f"hide-page={PAGE}", **AT_PAGE}
    defended = attack(source, *sgx, **how)
    assert (defended.status, "the host lied: it took away" in defended.stderr) == (125, True)
    assert attack(source, *sgx, off="hidden-pages", **how).status == 14


def test_the_next_instruction_is_never_the_first_to_touch_its_page(attack, runtime_symbols):
    """A host that single-steps makes that touch slow, and aims its timer there."""
    source = f"""{DECLARE_PAGE}
        int main(void) {{
            long rounds = 0;
            // The host must catch this signal, but it has no effect but the interruption.
            timer_t timer;
            signal(SIGTRAP, SIG_IGN);
            timer_create(CLOCK_MONOTONIC, &(struct sigevent){{.sigev_signo = SIGTRAP}}, &timer);
            timer_settime(timer, 0, &(struct itimerspec){{{{0, 1000000}}, {{0, 1000000}}}}, NULL);
            for (; rounds < 300000; rounds++)
                __asm__ volatile(".rept 200; lock incq (%0); .endr" : : "r"(page) : "memory");
            return page[0] != 1 + 200 * rounds;
        }}"""

    def slow_touches(off):
        how = {"host": f"evict-page={PAGE}", "sim": "aex-trace", "off": off, **AT_PAGE}
        result = attack(source, "--aex-notify", **how)
        assert result.status == 0, result.stderr[-500:]
        places = map(int, re.findall(f"fault on {PAGE:#x} at entry(.*)", result.stderr))
        entry_code = range(runtime_symbols["ratel_return_end"] - runtime_symbols["_start"])
        return ["prefetch" if place in entry_code else "program" for place in places]

    defended, undefended = slow_touches(None), slow_touches("prefetch")
    assert set(undefended) == {"program"}
    # The loop's own few instructions touch no page, so the one after them may be the first.
    assert defended.count("prefetch") > 2 * defended.count("program"), defended


@pytest.mark.parametrize(
    "source",
    [WORKLOADS / "contested_pages.c", *sorted(PROGRAMS.glob("s[it][ga][nt]*.c"))],
    ids=lambda path: path.stem,
)
@pytest.mark.by_default("contested_pages", "signal_faults", "signal_state")
def test_notifications_change_nothing_for_the_program(source, compile_c, run, run_ratel):
    native = run([compile_c(source)])
    if native.status == harness.SKIP_STATUS:
        pytest.skip(native.stderr)
    inside = run_ratel([compile_c(source)], ["--aex-notify"], env={"RATEL_SIM": "aex=3"})
    assert (inside.status, inside.stdout) == (native.status, native.stdout)


def test_a_signed_image_cannot_run_without_the_notifications_that_it_asks_for(project):
    script = """
        import subprocess
        write("data/file", "secret"), subprocess.run(["cp", "data/file", "data/copy"], check=True)
        open("data/quote", "wb").write(open("/dev/attestation/quote", "rb").read())
        print(read("data/copy"), open("data/quote", "rb").read()[97] & 4)
    """
    _, manifest = project.init(script, "--encrypt", "data", "--aex-notify")
    assert manifest["aex_notify"] is True
    assert "single-step" not in project.sign_as_is().stderr
    assert project.signed_output() == "secret 4\n"
    assert json.loads(project.succeed("measure", "--json", "app.img"))["aex_notify"] is True
    refused = project.command("run", "app.img", env={"RATEL_SIM": "no-aex-notify"})
    assert (refused.status, "AEX-Notify" in refused.stderr) == (125, True)

    image = (project / "app.img").read_bytes()
    sigstruct = image.index(bytes.fromhex("06000000e100000000000100"))
    attributes, _, mask = struct.unpack_from("<3Q", image, sigstruct + 928)
    assert attributes & mask & 1 << 10


def test_ratel_reaches_host_memory_only_in_aligned_words(compile_c, run_ratel):
    """INTEL-SA-00615. The program's own store shows that the simulator would tell."""
    source = """
        #include <linux/futex.h>
        #include <signal.h>
        #include <sys/mman.h>
        #include <sys/random.h>
        #include <sys/syscall.h>
        #include <time.h>
        #include <unistd.h>
        int main(void) {
            char *public = mmap(0, 4096, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
            int ends[2], wrong = pipe(ends), add = FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0);
            for (int at = 0; at < 12; at++) {
                // The simulator steps from here on.
                if (at == 2) signal(SIGWINCH, _exit);
                wrong += write(ends[1], "abcdefghijklmnopqrstu", at + 1) <= 0;
                wrong += read(ends[0], public + at, 99) != at + 1;
                wrong += write(ends[1], public + at, 3) + read(ends[0], public + 99, 3) != 6;
                wrong += getrandom(public + 201 + at, 5, 0) != 5 || !getppid();
                wrong += syscall(SYS_futex, public + 300, FUTEX_WAKE_OP, 1, 1, public + 308, add);
                wrong += clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0});
                getppid();
                __asm__ volatile("movb $1, 0x123(%0)" : : "r"(public) : "memory");
            }
            return wrong;
        }"""
    how = {"test_build": True, "env": {"RATEL_SIM": "host-words,aex=1,aex-each=1:1,aex-signal=28"}}
    result = run_ratel([compile_c(source, "-static")], ["--no-exitless"], **how)
    assert result.status == 0, result
    assert set(re.findall(r"reaches (\d+) bytes of the host's at \w+(...)", result.stderr)) == {
        ("1", "123")
    }


def test_a_call_keeps_the_neighbours_of_its_bytes_in_public_memory(attack):
    source = """
        unsigned char *public;
        volatile int done;
        void *count(void *unused) {
            long lost = 0;
            for (unsigned char next = 1; !done; next++)
                lost += __atomic_add_fetch(public, 1, __ATOMIC_SEQ_CST) != next;
            return lost ? public : unused;
        }
        int main(void) {
            public = mmap(0, 4096, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
            pthread_t thread = start(count, 0);
            for (int round = 0; round < 300000; round++) syscall(SYS_getrandom, public + 1, 3, 0);
            done = 1;
            return join(thread) != 0;
        }"""
    assert attack(source).status == 0
