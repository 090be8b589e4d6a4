"""The `ratel` command as a user meets it: its errors, its reports, and what a program inherits."""

import json
import os
import re
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import pytest

from harness import ROOT

TRUE = Path("/bin/true").read_bytes()
NOBODY = 65534


def assert_failed(result, status, *phrases):
    assert (result.status, result.stdout) == (status, ""), result
    assert all(line.startswith("ratel:") for line in result.stderr.splitlines()), result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def patched(offset, replacement):
    return TRUE[:offset] + replacement + TRUE[offset + len(replacement) :]


# Programs that cannot be run.

NO_LOADER = TRUE.replace(b"/ld-linux-x86-64.so.2\0", b"/ld-lost--x86-64.so.2\0", 1)
BAD_FILES = {
    "empty": (b"", 126, "neither an ELF program nor a script"),
    "text": (b"echo hello\n", 126, "neither an ELF program nor a script"),
    "cut-in-header": (TRUE[:40], 126, "truncated"),
    "cut-in-segment": (TRUE[: len(TRUE) // 2], 126, "truncated"),
    "32-bit": (patched(4, b"\1"), 126, "32-bit"),
    "aarch64": (patched(18, b"\xb7\0"), 126, "foreign architecture"),
    "no-dynamic-loader": (NO_LOADER, 127, "ld-lost--x86-64.so.2"),
    "no-script-interpreter": (b"#!/no/such/shell\n", 127, "/no/such/shell"),
    "crlf": (b"#!/bin/sh\r\necho\r\n", 127, "dos2unix"),
    "cr": (b"#!/bin/sh\recho\r", 127, "mac2unix"),
    "byte-order-mark": (b"\xef\xbb\xbf#!/bin/sh\n", 126, "byte order mark"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file(name, run_ratel, tmp_path):
    contents, status, phrase = BAD_FILES[name]
    (tmp_path / "program").write_bytes(contents)
    (tmp_path / "program").chmod(0o755)
    assert_failed(run_ratel(["./program"]), status, "./program", phrase)


@pytest.mark.parametrize("name", ["missing", "./missing", ""])
def test_missing_program(name, run_ratel):
    result = run_ratel([name])
    assert_failed(result, 127, name)
    assert "no such" in result.stderr.lower()


@pytest.mark.parametrize("name", ["plain", "./plain", "folder", "./folder"])
def test_program_that_may_not_be_executed(name, run_ratel, tmp_path):
    (tmp_path / "plain").write_bytes(TRUE)
    (tmp_path / "folder").mkdir()
    assert_failed(run_ratel([name], env={"PATH": str(tmp_path)}), 126, name, "help:")


def test_path_is_searched_and_the_name_is_kept(compare):
    files = {"first/sh": "not executable"}
    result = compare(["sh", "-c", "echo $0"], files=files, env={"PATH": "first:/bin"})
    assert result.stdout == "sh\n"


# Options.


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("", ["Usage"]),
        ("walk", ["walk"]),
        ("run", ["PROGRAM"]),
        ("run --fast true", ["--fast"]),
        ("run -fast true", ["-fast", "--help"]),
        ("run --backend tdx true", ["tdx", "sim"]),
        ("run --sgx 3 true", ["--sgx", "1, 2"]),
        ("run --size 3G true", ["power of two", "4G"]),
        ("run --size 1024T true", ["too large", "the maximum is"]),
        ("run --tcs 0 true", ["--tcs"]),
        ("run --shared-memory both true", ["public, private"]),
        ("run --stats missing/stats.json true", ["missing/stats.json"]),
        ("run -loglevel high true", ["-loglevel", "a number"]),
        ("run -loglevel 1 -logdir /dev/null/logs true", ["/dev/null/logs", "-logdir"]),
    ],
)
def test_bad_option(line, phrases, run, ratel):
    assert_failed(run([ratel, *line.split()]), 125, *phrases)


def test_options_end_at_the_program(run_ratel):
    words = ["--strace", "-debug", "--", "--help"]
    result = run_ratel(["echo", *words])
    assert (result.stdout.split(), result.stderr) == (words, "")


@pytest.mark.both_versions
def test_too_small_an_enclave_names_a_size_that_works(run_ratel, sgx):
    result = run_ratel(["echo", "fits"], [*sgx, "--size", "1M"])
    assert_failed(result, 125, "too small")
    minimum = re.search(r"the minimum is --size (\w+)", result.stderr)[1]
    assert run_ratel(["echo", "fits"], [*sgx, "--size", minimum]).stdout == "fits\n"


@pytest.mark.both_versions
def test_program_too_large_for_the_enclave(run_ratel, compile_c, sgx):
    program = compile_c("char huge[200 << 20]; int main(int argc, char **) { return huge[argc]; }")
    assert_failed(run_ratel([program], [*sgx, "--size", "128M"]), 125, "--size")
    assert run_ratel([program], [*sgx, "--size", "512M"]).status == 0


def test_only_a_test_build_reads_the_test_variable(run_ratel):
    env = {"RATEL_TEST_DISABLE": "nonsense"}
    assert run_ratel(["true"], env=env).status == 0
    assert_failed(run_ratel(["true"], env=env, test_build=True), 125, "nonsense", "rewrite")


# Backends.


@pytest.fixture
def no_hardware():
    if Path("/dev/sgx_enclave").exists():
        pytest.skip("this machine has SGX")


@pytest.mark.usefixtures("no_hardware")
@pytest.mark.simulator
def test_falling_back_to_the_simulator_gives_one_warning(run_ratel):
    result = run_ratel(["echo", "hello"], env={"RATEL_BACKEND": None})
    assert (result.status, result.stdout) == (0, "hello\n")
    assert re.fullmatch(r"ratel: warning: .*simulator.*\n", result.stderr)


@pytest.mark.usefixtures("no_hardware")
def test_named_hardware_never_falls_back(run_ratel):
    assert_failed(run_ratel(["true"], ["--backend", "sgx"]), 125, "cause:", "help:")


@pytest.mark.simulator
def test_simulator_without_protection_keys(compare):
    compare(["/usr/bin/python3", "-c", "print(6*7)"], env={"RATEL_SIM": "no-pkeys"})


def test_ordinary_user(run, ratel, sgx):
    """With a home, the key is made once. pytest's directories are closed to other users."""
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o777)
        argv = [shutil.copy(ratel, home), "run", *sgx, "id", "-u"]
        how = {"cwd": home, "env": {"HOME": home, "XDG_STATE_HOME": None}, **user}
        key = Path(home, ".local/state/ratel/debug-key.pem")
        keys = set()
        for _ in range(2):
            result = run(argv, **how)
            assert (result.stdout, result.stderr) == (f"{user.get('user', os.geteuid())}\n", "")
            keys.add(key.read_text())
        assert len(keys) == 1
        assert stat.S_IMODE(key.stat().st_mode) == 0o600


def test_user_without_a_home(run_ratel):
    result = run_ratel(["echo", "hello"], env={"HOME": "/dev/null", "XDG_STATE_HOME": None})
    assert (result.stdout, result.stderr) == ("hello\n", "")


def test_damaged_debug_key(run_ratel, tmp_path):
    key = tmp_path / "ratel/debug-key.pem"
    key.parent.mkdir()
    key.write_text("damaged")
    result = run_ratel(["true"], env={"XDG_STATE_HOME": str(tmp_path)})
    assert_failed(result, 125, str(key), "delete")


def test_signatures_are_kept_and_a_damaged_one_is_replaced(run_ratel, environment, tmp_path):
    assert run_ratel(["true"]).status == 0
    (tmp_path / "ratel").mkdir()
    shutil.copy(Path(environment["XDG_STATE_HOME"], "ratel/debug-key.pem"), tmp_path / "ratel")

    def kept_after_a_run():
        assert run_ratel(["true"], env={"XDG_STATE_HOME": str(tmp_path)}).status == 0
        (path,) = (tmp_path / "ratel/debug-signatures").iterdir()
        return path, path.read_bytes(), path.stat().st_ino

    path, good, _ = first = kept_after_a_run()
    assert kept_after_a_run() == first
    for damaged in [b"", good[:600] + bytes([good[600] ^ 1]) + good[601:]]:
        path.write_bytes(damaged)
        assert kept_after_a_run()[1] == good


# The process is the program's.


def test_environment_and_arguments_are_untouched(compare):
    compare(["env"], env={"EMPTY": "", "BYTES": "\udcff\n", "DYNAMORIO_OPTIONS": "-nonsense"})
    compare(["printf", "[%s]", "", b"\xff\xfe", "x" * 100_000])


INHERITED = r"""
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>

int main(void)
{
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            printf("ignored %d\n", number);
        if (sigismember(&blocked, number))
            printf("blocked %d\n", number);
    }
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        if (fcntl(descriptor, F_GETFD) != -1)
            printf("open %d\n", descriptor);
}
"""


def test_signals_and_descriptors_are_inherited(compile_c, compare):
    def unusual_parent():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.dup2(1, 7)
        os.close(0)
        os.close(2)

    result = compare([compile_c(INHERITED)], preexec_fn=unusual_parent, close_fds=False)
    lines = set(result.stdout.splitlines())
    assert lines >= {"ignored 1", "blocked 10", "open 7"}
    assert not lines & {"ignored 13", "open 0", "open 2"}


@pytest.mark.parametrize("status", [1, 125, 255])
def test_exit_status(status, compare):
    compare(["sh", "-c", f"exit {status}"], status=status)


@pytest.mark.parametrize(
    ("statement", "number"),
    [
        ("*(volatile int *)8 = 0", signal.SIGSEGV),
        ("__builtin_trap()", signal.SIGILL),
        ("__builtin_abort()", signal.SIGABRT),
    ],
)
@pytest.mark.both_versions
def test_fatal_signal(statement, number, compile_c, compare):
    compare([compile_c(f"int main(void) {{ {statement}; }}", "-w")], status=-number)


def test_closed_pipe_kills_the_writer(run_ratel):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_ratel(["yes"], stdout=writer)
    os.close(writer)
    assert (result.status, result.stderr) == (-signal.SIGPIPE, "")


GREEDY = r"""
#include <stdlib.h>
#include "report.h"

static long take_all(void)
{
    static void *blocks[1000];
    long count = 0;
    while (count < 1000 && (blocks[count] = malloc(1 << 20)))
        memset(blocks[count++], 1, 4096);
    CHECK(count < 128 && errno == ENOMEM);
    for (long index = 0; index < count; index++)
        free(blocks[index]);
    return count;
}

int main(void)
{
    for (int round = 0; round < 2; round++)
        CHECK(take_all() > 32);
}
"""


@pytest.mark.both_versions
def test_running_out_of_memory_gives_enomem(compile_c, run_ratel, sgx):
    result = run_ratel([compile_c(GREEDY)], [*sgx, "--size", "128M"])
    assert (result.status, result.stderr) == (0, "")
    assert result.stdout.count(": yes\n") == 4, result.stdout


# Diagnostics.

CALLS = r"""
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int, char **argv)
{
    for (int round = 0; round < 25; round++)
        syscall(SYS_getppid);
    syscall(SYS_io_uring_setup, 1, NULL);
    open("/no/such/file", O_RDONLY);
    return write(1, "hello\n", 6) == 6 && chdir("/") == 0 ? atoi(argv[1]) : 99;
}
"""


@pytest.mark.both_versions
def test_stats(compile_c, run, ratel, sgx, tmp_path, environment):
    options = [*sgx, "--size", "256M", "--stats", "relative.json"]
    assert run([ratel, "run", *options, compile_c(CALLS), "0"]).status == 0
    stats = json.loads((tmp_path / "relative.json").read_text())

    assert "version" in stats
    assert stats["backend"] == environment["RATEL_BACKEND"]
    assert re.fullmatch("[0-9a-f]{64}", stats["mrenclave"])
    assert (stats["enclave_base"], stats["enclave_size"]) == (0, 256 << 20)
    assert 0 < stats["committed_bytes"] <= stats["enclave_size"]
    assert 0 < stats["ocalls"] <= stats["exits"] + stats["exitless"]
    assert stats["aex"] >= 0
    assert (stats["pages_accepted"] > 0) == (sgx == ["--sgx", "2"])
    assert stats["stray_illegal_instructions"] == 0
    assert (stats["syscalls"]["getppid"], stats["syscalls"]["write"]) == (25, 1)
    assert "gettid" not in stats["syscalls"], "DynamoRIO's calls are not the program's"
    assert stats["unsupported"]["io_uring_setup"] == 1


def test_settings_are_measured_and_the_program_is_not(run_ratel):
    def mrenclave(argv, *options):
        return run_ratel(argv, options).stats["mrenclave"]

    plain = mrenclave(["true"])
    assert mrenclave(["echo", "other"], "--strace") == plain
    settings = ["--size 4G", "--tcs 2", "--shared-memory private", "--sgx 1", "-disable_traces"]
    assert len({plain, *(mrenclave(["true"], *line.split()) for line in settings)}) == 6


def test_strace(compile_c, run_ratel):
    result = run_ratel([compile_c(CALLS), "0"], ["--strace"])
    assert (result.status, result.stdout) == (0, "hello\n")
    assert all(line.startswith("ratel:") for line in result.stderr.splitlines())
    assert re.search(r'openat\(AT_FDCWD, "/no/such/file", .*= -1 ENOENT', result.stderr)
    assert re.search(r'write\(1, "hello\\n", 6\) += 6\n', result.stderr)
    assert re.search(r"io_uring_setup\(.*= -1 ENOSYS", result.stderr)
    assert len(re.findall(rf"getppid\(\) += {os.getpid()}\n", result.stderr)) == 25


def test_a_refused_call_is_named_only_if_the_program_fails(compile_c, run_ratel):
    program = compile_c(CALLS)
    assert run_ratel([program, "0"]).stderr == ""
    failed = run_ratel([program, "3"])
    assert failed.status == 3
    assert re.search(r"^ratel: .*io_uring_setup", failed.stderr, re.MULTILINE)


# Reports.


def test_version_and_help(run, ratel):
    assert re.fullmatch(r"ratel [\d.]+ \(DynamoRIO 11\.90\S*\)\n", run([ratel, "--version"]).stdout)
    result = run([ratel, "run", "--help"])
    assert (result.status, result.stderr) == (0, "")
    options = re.findall(r"^ +(--?[a-z_-]{3,})", result.stdout, re.MULTILINE)
    assert {"--stats", "-loglevel"} <= set(options)
    manual = (ROOT / "docs/reference/run.md").read_text()
    assert [option for option in options if f"`{option}" not in manual] == []


def test_syscalls_has_a_row_for_each_call_that_linux_has(run, ratel):
    macros = run(["gcc", "-E", "-dM", "-"], stdin="#include <asm/unistd.h>").stdout
    linux = {int(number): name for name, number in re.findall(r"__NR_(\w+) (\d+)", macros)}
    rows = json.loads(run([ratel, "syscalls", "--json"]).stdout)
    assert linux[0] == "read"
    assert linux.items() <= {row["number"]: row["name"] for row in rows}.items()
    assert all(row.keys() == {"number", "name", "status", "note"} for row in rows)
    assert {row["status"] for row in rows} == {"forwarded", "emulated", "refused"}
    assert all(row["note"] for row in rows if row["status"] == "refused")
    table = [line.split()[:3] for line in run([ratel, "syscalls"]).stdout.splitlines()]
    assert table == [[str(row["number"]), row["name"], row["status"]] for row in rows]


def test_the_syscalls_page_is_current(run, ratel):
    page = run([ratel, "syscalls", "--markdown"]).stdout
    stored = (ROOT / "docs/reference/syscalls.md").read_text()
    assert stored == page, "regenerate it as its first line says"
