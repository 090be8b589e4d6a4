"""Users' own clients: `--client`, `--client-args`, `--output` and `ratel client-kit`."""

import os
import re
import shlex
import shutil
import signal
import struct

import pytest

import harness
from harness import CLIENTS

EMPTY_MAIN = """
DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) { %s }
"""


def source(body="", before=""):
    return f'#include "ratel.h"\n{before}\n{EMPTY_MAIN % body}'


def said(result):
    lines = result.stderr.splitlines()
    assert all(line.startswith("ratel: ") for line in lines), result.stderr
    return [line.removeprefix("ratel: ") for line in lines]


def test_the_clients_compile_without_warnings(kit, run):
    sources = [*(harness.ROOT / "dynamorio-sgx/clients").rglob("*.c"), *CLIENTS.glob("*.c")]
    clients = [path for path in sources if not path.stem.endswith("_target")]
    warnings = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
    # The kit's own headers come first, since gcc does not warn of a system directory's.
    headers = [
        "-I",
        harness.ROOT / "dynamorio-sgx/clients/kit/include",
        "-isystem",
        kit / "include",
    ]
    result = run(["gcc", *warnings, *headers, f"@{kit}/compile_flags.txt", *clients])
    assert (result.status, result.stderr) == (0, "")


def test_the_kit_overwrites_nothing(ratel, run, tmp_path):
    assert run([ratel, "client-kit", "a/b"]).status == 0
    kit = tmp_path / "a" / "b"
    (kit / "template.c").write_text("mine")
    (kit / "Makefile").unlink()
    again = run([ratel, "client-kit", "a/b"])
    assert (again.status, re.findall(r"Kept (\S+),", again.stdout)) == (0, ["a/b/template.c"])
    assert (kit / "template.c").read_text() == "mine"
    assert (kit / "Makefile").exists()

    blocked = run([ratel, "client-kit", "a/b/template.c"])
    assert blocked.status == 125
    assert "cannot write a/b/template.c/" in blocked.stderr


def test_the_template_counts_and_stops(kit, run, run_ratel, compile_c):
    assert run(["make", "template.so"], cwd=kit).stderr == ""
    program = compile_c("#include <stdlib.h>\nint main(void) { return !malloc(5000); }", "-O0")
    options = ["--client", kit / "template.so", "--client-args"]
    allowed = run_ratel([program], [*options, "5000"])
    assert (allowed.status, said(allowed)) == (0, ["program called malloc 1 times"])
    stopped = run_ratel([program], [*options, "4999"])
    assert stopped.status == -signal.SIGSYS
    assert re.search(r"template stopped `a large malloc` at .*\(main\+", stopped.stderr)


def test_bytes_and_arguments_are_measured_but_no_path(client, run_ratel, tmp_path):
    def measure(*options):
        return run_ratel(["true"], options).stats["mrenclave"]

    one = client(source())
    shutil.copy(one, tmp_path / "copy.so")
    first = measure("--client", one)
    assert first == measure("--client", "copy.so", "--output", "elsewhere")
    others = [
        measure(),
        measure("--client", client(source("dr_get_process_id();"))),
        measure("--client", one, "--client-args", "a"),
        measure("--client", one, "--client-args", "b"),
        measure("--client", one, "--tool", "coverage"),
    ]
    assert len({first, *others}) == 6


def test_arguments_arrive_intact(client, run_ratel):
    words = [
        b"",
        b"two words",
        b"-debug",
        b'" -loglevel 4 "',
        b"a;/b.so;9;c",
        b"it's `so`",
        b"%41%",
    ]
    words += [bytes(range(1, 256)), b"--", b"\\"]
    quoted = os.fsencode(shlex.join(map(os.fsdecode, words)))
    options = ["--client", client("events"), "--client-args", quoted]
    result = run_ratel(["true"], [*options, "--client", client("events"), "--client-args=last"])
    assert result.status == 0
    assert said(result)[:-2] == [f"argument <{word.hex()}>" for word in [*words, b"last"]]


def test_the_longest_arguments_arrive_and_longer_ones_are_refused(client, run_ratel):
    def attempt(length):
        return run_ratel(["true"], ["--client", client("events"), "--client-args", "x" * length])

    refused = attempt(3000)
    assert refused.status == 125
    most = 3000 - int(re.search(r"--client-args are (\d+) bytes too long", refused.stderr)[1])
    assert most > 1400
    assert said(attempt(most))[0] == f"argument <{'78' * most}>"
    assert attempt(most + 1).status == 125


def test_the_most_clients_with_every_extension(client, run_ratel, compile_c):
    program = compile_c(CLIENTS / "stores_target.c", "-rdynamic")
    options = ["--client", client("stores"), *["--client", client("events")] * 7]
    assert len(said(run_ratel([program], options))) == 8
    refused = run_ratel([program], [*options, "--tool", "icount"])
    assert (refused.status, said(refused)[1]) == (125, "  help: give at most 8")


@pytest.mark.parametrize(
    "options", [[], ["--sgx", "1", "--size", "128M"], ["-debug"], ["--isolate"]], ids=str
)
def test_the_extensions_work(options, client, run_ratel, compile_c):
    program = compile_c(CLIENTS / "stores_target.c", "-rdynamic")
    result = run_ratel([program], [*options, "--client", client("stores")])
    assert said(result) == ["4000 stores, 4 answers, some blocks"]
    assert (result.status, result.stdout) == (0, "42 42 42 42 ")
    assert result.stats["stray_illegal_instructions"] == 0


def test_drreg_keeps_the_registers_of_code_that_patches_itself(client, run, run_ratel, compile_c):
    program = compile_c(harness.PROGRAMS / "insn_generated_code.c")
    result = run_ratel([program], ["--client", client("stores")])
    assert (result.status, result.stdout) == (0, run([program]).stdout)


FORBIDDEN_PROGRAM = r"""
#include <stdio.h>
int main(void) {
    int a = 0, b, c = 0, d;
    __asm__ volatile("cpuid" : "+a"(a), "=b"(b), "+c"(c), "=d"(d));
    printf("%x\n", b);
    fflush(stdout);
    __asm__ volatile("rdtsc; rdfsbase %%rax; wrpkru" ::: "rax", "rdx");
}
"""


def test_a_client_sees_the_original_instructions(client, run_ratel, compile_c):
    program, names = compile_c(FORBIDDEN_PROGRAM), ["cpuid", "rdtsc", "rdfsbase", "wrpkru"]
    arguments = [f"--client-args={name}" for name in names]
    plain = run_ratel([program])
    result = run_ratel([program], ["--client", client("opcodes"), *arguments])
    assert re.findall(r"monitor opcodes saw `(\w+)` at \S+ \(main\+", result.stderr) == names
    # The monitors still have the last word.
    assert (result.status, result.stdout) == (plain.status, plain.stdout)
    assert result.status == -signal.SIGSYS
    assert result.stats["stray_illegal_instructions"] == 0


def test_a_client_stops_the_program(client, run_ratel, compile_c, sgx):
    options = [*sgx, "--client", client("opcodes"), "--client-args=stop", "--client-args=cpuid"]
    result = run_ratel([compile_c(FORBIDDEN_PROGRAM)], options)
    assert (result.status, result.stdout) == (-signal.SIGSYS, "")
    (line,) = said(result)
    assert re.fullmatch(r"monitor opcodes stopped `cpuid` at \S+program\+0x\w+ \(main\+\w+\)", line)


def test_a_client_that_meddles_with_calls_leaves_the_runtime_in_charge(
    client, run_ratel, compile_c
):
    result = run_ratel([compile_c(CLIENTS / "calls_target.c")], ["--client", client("calls")])
    assert result.stdout.splitlines() == [
        "skipped -1",
        "skipped exit -1",
        "replaced -22",
        "new result 77",
        "refused -38",
        "signal 14",
    ]
    # That one is the last, `exit_group`.
    assert (result.status, said(result)) == (0, ["calls without a post event: 1"])
    counts = result.stats["syscalls"]
    assert counts["exit_group"] == counts["getgid"] == counts["io_uring_setup"] == 1
    assert not {"getppid", "getuid"} & counts.keys()


PARENT = "exit endings_target: started 3, ended 3, forks 0"
GREP = "exit grep: started 1, ended 1, forks 0"


@pytest.mark.parametrize(
    ("way", "exits"),
    [
        ("exit", [PARENT]),
        ("fork", ["exit endings_target: started 1, ended 1, forks 1", PARENT]),
        ("spawn", [GREP, PARENT]),
        ("fault", [PARENT]),
        ("abort", [PARENT]),
        ("alarm", [PARENT]),
        ("exec", [PARENT, GREP]),
        ("exec-in-thread", [PARENT, GREP]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_exit_events_run(way, exits, client, run, run_ratel, compile_c, sgx):
    argv = [compile_c(CLIENTS / "endings_target.c"), way]
    native, result = run(argv), run_ratel(argv, [*sgx, "--client", client("events")])
    assert (result.status, result.stdout) == (native.status, native.stdout)
    assert said(result) == exits


def test_a_client_may_end_the_process(client, run_ratel):
    result = run_ratel(["echo", "ran"], ["--client", client(source("dr_abort_with_code(7);"))])
    assert (result.status, result.stdout, result.stderr) == (7, "", "")


def test_a_client_may_end_all_threads_with_exit_events(client, run_ratel, compile_c):
    before = """
        #include <sys/syscall.h>
        static bool on_call(void *context, int number) {
            if (number == SYS_wait4)
                dr_exit_process(9);
            return true;
        }"""
    quitter = client(source("dr_register_pre_syscall_event(on_call);", before))
    argv = [compile_c(CLIENTS / "endings_target.c"), "fork"]
    result = run_ratel(argv, ["--client", quitter, "--client", client("events")])
    assert result.status == 9
    assert PARENT in said(result)


def test_a_crash_in_a_client_is_ratels_failure(client, run_ratel):
    result = run_ratel(["true"], ["--client", client(source("*(volatile int *)8 = 0;"))])
    assert result.status == 125
    assert "internal crash" in result.stderr


FILES = """
    char directory[MAXIMUM_PATH], text[8] = "";
    dr_get_current_directory(directory, sizeof directory);
    dr_read_file(dr_open_file("input", DR_FILE_READ), text, 7);
    dr_create_dir("new");
    dr_fprintf(dr_open_file("partial", DR_FILE_WRITE_OVERWRITE), "%s in %s", text, directory);
    dr_rename_file("partial", "new/report", true);
    dr_delete_file("input");
    for (int i = 1; i < argc; i++)
        dr_printf("%d\\n", dr_open_file(argv[i], DR_FILE_WRITE_OVERWRITE) != INVALID_FILE);
"""


@pytest.mark.parametrize("options", [[], ["--output", "."], ["-logdir", "."]], ids=str)
def test_files_lie_in_the_output_directory(options, client, run_ratel, tmp_path):
    out = tmp_path / "out"
    harness.populate(out, {"input": "hello"})
    outside = [f"--client-args={path}" for path in ["../up", f"{out}side", f"{out}/../up"]]
    options = [options[0], "out"] if options else []
    result = run_ratel(
        ["true"],
        [*options, "--client", client(source(FILES)), *outside],
        cwd=tmp_path if options else out,
    )
    assert (result.status, said(result)) == (0, ["0", "0", "0"])
    assert sorted(harness.snapshot(tmp_path)) == ["out", "out/new", "out/new/report"]
    assert (out / "new" / "report").read_text() == f"hello in {out}"


WEAK = "extern void maybe(void) __attribute__((weak)); extern int rare __attribute__((weak));"

UNFIT = {
    "import": (source("lacking();", "void lacking(void);"), [], "imports `lacking`, which"),
    "libc function": (source('puts("x");'), [], "imports `puts`"),
    "libc": (source('puts("x");'), ["-lc"], "needs `libc.so.6` and imports `puts`"),
    "library": (source(), ["-Wl,--no-as-needed", "-lm"], "needs `libm.so.6`"),
    "weak call": (source("maybe();", WEAK), [], "imports `maybe`"),
    "weak call by GOT": (source("maybe();", WEAK), ["-fno-plt"], "imports `maybe`"),
    "weak variable": (source("rare = 1;", WEAK), [], "imports `rare`"),
    "thread-local": (source("mine++;", "__thread int mine;"), [], "variables: `mine`"),
    "stack protector": (source(), ["-fstack-protector-all"], "`__stack_chk_fail`"),
    "fs": (source('__asm__("mov %fs:16, %rax");'), [], "fs:[0x10]` at"),
    "syscall": (source('__asm__("syscall");'), [], "`syscall` at 0x1000 (dr_client_main+0x0)"),
    "cpuid": (source('__asm__("cpuid");'), [], "`cpuid` at"),
    "rdtsc": (source('__asm__("rdtsc");'), ["-s"], "`rdtsc` at"),
    "wrpkru": (source('__asm__("wrpkru");'), [], "`wrpkru` at"),
    "no entry": ('#include "ratel.h"\n', [], "does not export `dr_client_main`"),
    "no version": ("void dr_client_main(void) {}\n", [], "does not export `_USES_DR_VERSION_`"),
    "old version": ("void dr_client_main(void) {}\nint _USES_DR_VERSION_ = 800;", [], "is 800"),
    "32 bits": ("void dr_client_main(void) {}\n", ["-m32"], "32-bit"),
    "object": (source(), ["-c"], "an object file"),
    "code relocation": (source('__asm__("movabs $dr_printf, %rax");'), [], "code has relocations"),
    "signal event": (source("dr_register_signal_event(0);"), [], "`dr_register_signal_event`"),
    "own thread": (source("dr_create_client_thread(0, 0);"), [], "`dr_create_client_thread`"),
    "huge array": (source("", "char big[1 << 30];"), [], "more than 256M"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_an_unfit_client_is_refused(case, client, run_ratel):
    code, flags, message = UNFIT[case]
    library = client(code, *flags)
    result = run_ratel(["echo", "ran"], ["--client", library])
    assert (result.status, result.stdout) == (125, "")
    what, remedy = said(result)
    assert what.startswith(f"cannot load the client {library}: ")
    assert message in what
    assert remedy.startswith("  help: ")


def test_what_is_no_client_is_refused(client, run_ratel, tmp_path):
    good = client(source()).read_bytes()
    files = {
        "arm": (good[:18] + struct.pack("<H", 183) + good[20:], "another processor"),
        "short": (good[:5000], "cut short"),
        "large": (good + bytes(16 << 20), "larger than 16M"),
        "text": (source().encode(), "not an ELF file"),
    }
    for name, (contents, _) in files.items():
        (tmp_path / name).write_bytes(contents)
    messages = {name: message for name, (_, message) in files.items()}
    messages |= {"/bin/true": "a program", "absent": "No such file", ".": "Is a directory"}
    for name, message in (messages | {"/dev/zero": "not an ELF file"}).items():
        result = run_ratel(["true"], ["--client", name])
        assert result.status == 125
        assert message in result.stderr


def test_only_one_client_gets_the_thread_field(client, run_ratel):
    options = ["--client", client(source("dr_set_tls_field(dr_get_current_drcontext(), 0);"))]
    assert run_ratel(["true"], options).status == 0
    result = run_ratel(["true"], [*options, "--tool", "icount"])
    assert result.status == 125
    assert "`dr_set_tls_field`, whose one field libdrmgr.so uses" in result.stderr


def test_a_client_may_name_the_libraries_that_it_needs(client, run_ratel):
    """As one from DynamoRIO's own build does. The stubs only lend the linker their names."""
    stubs = [client("\n", f"-Wl,-soname,lib{name}.so") for name in ["dynamorio", "drmgr", "drx"]]
    code = source('dr_printf("%d\\n", drmgr_init());', '#include "drmgr.h"')
    library = client(code, "-xnone", "-Wl,--no-as-needed,-rpath,/nowhere", *stubs)
    assert b"libdrx.so" in library.read_bytes()
    result = run_ratel(["true"], ["--client", library])
    assert (result.status, said(result)) == (0, ["1"])


def test_a_client_must_leave_room_for_the_code_cache(client, run_ratel):
    options = ["--client", client(source("big[sizeof big - 1]++;", "char big[8 << 20];"))]
    assert run_ratel(["true"], options).status == 0
    assert "raise --size" in run_ratel(["true"], ["--size", "64M", *options]).stderr


def test_what_does_no_harm_is_accepted(client, run_ratel):
    body = 'if (maybe) maybe(); if (&rare) rare++; dr_printf("%s\\n", strdup("fit"));'
    code = source(body, f"#include <string.h>\n{WEAK}")
    # The compiler's start files bring weak imports of their own.
    for library in [client(code, "-O0"), client(code, link=("-shared", "-nodefaultlibs"))]:
        result = run_ratel(["true"], ["--client", library])
        assert (result.status, said(result)) == (0, ["fit"])


HIDES_WRPKRU = source('__asm__ volatile("mov $0x90ef010f, %%eax" ::: "eax");')


def test_confine_refuses_hidden_wrpkru(client, run_ratel):
    library = client(HIDES_WRPKRU)
    assert run_ratel(["true"], ["--client", library]).status == 0
    result = run_ratel(["echo", "ran"], ["--confine", "--client", library])
    assert (result.status, result.stdout) == (125, "")
    offset = library.read_bytes().index(b"\x0f\x01\xef")
    place = f"{library} holds the bytes of WRPKRU at offset {offset:#x} (dr_client_main+0x1)"
    assert place in result.stderr


@pytest.mark.parametrize("options", [[], ["-debug"]], ids=str)
def test_confine_finds_nothing_in_the_shipped_parts(options, client, run_ratel):
    """The last file is refused, so all before it have passed, with or without protection keys."""
    clean = ["--client", client("stores"), "--client", client(HIDES_WRPKRU)]
    result = run_ratel(["true"], [*options, "--confine", *clean])
    assert f"the client {client(HIDES_WRPKRU)} holds" in result.stderr
