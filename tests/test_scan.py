"""`ratel scan`. The loader's own tests have the odd and the damaged layouts."""

import json
import re
import struct
from collections import Counter
from pathlib import Path

import pytest

LIBRARIES = Path("/lib/x86_64-linux-gnu")
BARE = ("-nostdlib", "-static", "-Wl,--build-id=none")


@pytest.fixture
def scan(ratel, run):
    def scan(path):
        result = run([ratel, "scan", "--json", path])
        report = json.loads(result.stdout)
        (file,) = report["files"]
        assert (report["version"], result.status) == (1, int(bool(file["findings"])))
        return file

    return scan


@pytest.fixture
def assemble(compile_c):
    def assemble(text, *flags):
        return compile_c(f"__asm__({json.dumps('.globl _start; _start: ' + text)});", *BARE, *flags)

    return assemble


def summary(file):
    return [
        (found["kind"], found["symbol"], found["intended"] or found["inside"] or "data")
        for found in file["findings"]
    ]


@pytest.mark.parametrize("name", ["libc.so.6", "ld-linux-x86-64.so.2"])
def test_glibc_agrees_with_objdump(name, scan, run):
    listing = run(["objdump", "-d", "--no-show-raw-insn", LIBRARIES / name]).stdout
    listed = re.findall(r"(?m)^ +(\w+):\t(wrpkru|xrstor|syscall|cpuid|rdtscp?|rdpkru)\b", listing)
    file = scan(LIBRARIES / name)
    intended = {(f["address"], f["kind"]) for f in file["findings"] if f["intended"]}
    assert intended == {(int(at, 16), op) for at, op in listed if op in ("wrpkru", "xrstor")}
    assert intended
    assert file["rewritten_by_kind"] == Counter(op for _, op in listed)


def test_each_role_is_told_apart(scan, assemble):
    program = assemble("""
        wrpkru; xrstor64 (%rax); enclu; lfence; xsave (%rax); rdpkru
        hidden: mov $0xef010f, %eax; xrstor 0x28ae0f(%rbx)
        split: mov $0x0f, %al; add %edx, %edi
        .type table, @object; table: .byte 0x0f, 0x01, 0xef, 0x0f, 0x05; .size table, 5
        stray: .byte 0xb8
        after_stray: wrpkru
        .section .rodata; .byte 0x0f, 0x01, 0xef
    """)
    file = scan(program)
    assert summary(file) == [
        ("wrpkru", "_start+0x0", True),
        ("xrstor", "_start+0x4", True),
        ("enclu", "_start+0x7", True),
        ("wrpkru", "hidden+0x1", "mov eax, 0xef010f"),
        ("xrstor", "hidden+0x5", True),
        ("xrstor", "hidden+0x8", "xrstor [rbx+0x28ae0f]"),
        ("enclu", "split+0x1", "mov al, 0xf"),
        ("wrpkru", "table+0x0", "data"),
        ("wrpkru", "after_stray+0x0", True),
    ]
    assert file["rewritten_by_kind"] == {"wrpkru": 2, "xrstor": 2, "enclu": 1, "rdpkru": 1}


def test_data_that_shares_an_executable_page_counts(scan, assemble):
    text = "ret; .data; secret: .byte 0x0f, 0x01, 0xef"
    assert summary(scan(assemble(text))) == []
    shared = assemble(text, "-Wl,-z,noseparate-code")
    assert summary(scan(shared)) == [("wrpkru", "secret+0x0", "data")]


def test_a_pattern_across_two_segments(scan, assemble, tmp_path):
    """The two pages are far apart in the file, and in the other order."""
    header = bytearray(assemble("ret").read_bytes()[:64])
    struct.pack_into("<QQQ", header, 24, 0x400FFE, 64, 0)
    struct.pack_into("<HHHH", header, 56, 2, 0, 0, 0)

    def file_with(second_address):
        loads = [(0x3000, 0x400000), (0x1000, second_address)]
        table = b"".join(struct.pack("<II6Q", 1, 5, *load, 0, 4096, 4096, 4096) for load in loads)
        path = tmp_path / "program"
        path.write_bytes(
            (header + table).ljust(0x1000, b"\0") + b"\xef".ljust(0x2FFE, b"\x90") + b"\x0f\x01"
        )
        return path

    (found,) = scan(file_with(0x401000))["findings"]
    assert (found["kind"], found["address"], found["offset"]) == ("wrpkru", 0x400FFE, 0x3FFE)
    assert found["intended"]
    assert scan(file_with(0x402000))["findings"] == []


def test_every_rewritten_instruction_is_counted(scan, assemble):
    rewritten = """syscall; cpuid; rdtsc; rdtscp; rdfsbase %rax; wrfsbase %rax; rdgsbase %eax;
        wrgsbase %rax; mov %ax, %ds; pop %fs; lss (%rax), %eax; lfs (%rax), %eax; lgs (%rax), %eax;
        sgdt (%rax); sidt (%rax); sldt %ax; str %ax; smsw %ax; in $1, %al; out %al, $1; rep insb;
        outsl; rdpmc; sysretq; sysexitl; int $0x80; int1; enclu; encls; enclv; getsec; sysenter;
        vmcall; vmmcall; vmfunc; rdpkru; wrpkru; xrstor (%rax); iretq;
        lretq; ljmp *(%rax); lcall *(%rax)"""
    others = "mov %ds, %ax; push %fs; mov %fs:0, %rax; int3; hlt; jmp *(%rax); call *%rax; ret"
    assert scan(assemble(f"{rewritten}; {others}"))["rewritten"] == rewritten.count(";") + 1


def test_a_bad_file_does_not_hide_the_others(ratel, run, assemble, compile_c, tmp_path):
    clean, with_wrpkru = assemble("syscall"), assemble("nop; wrpkru")
    (tmp_path / "short").write_bytes(with_wrpkru.read_bytes()[:4097])
    (tmp_path / "empty").touch()
    bad = {
        "absent": "No such file",
        "short": "cut short",
        "empty": "not an ELF file",
        ".": "Is a directory",
        "/dev/zero": "not an ELF file",
        str(compile_c("void _start(void) {}", "-m32", *BARE)): "32-bit",
        str(compile_c("int x;", "-c")): "an object file",
    }
    result = run([ratel, "scan", clean, *bad, with_wrpkru])
    assert result.status == 125
    assert result.stdout.splitlines() == [
        f"{clean}: 0 findings; Ratel would rewrite 1 instruction (1 syscall)",
        f"{with_wrpkru}: wrpkru at 0x401001 (_start+0x1): an intended instruction",
        f"{with_wrpkru}: 1 finding; Ratel would rewrite 1 instruction (1 wrpkru)",
    ]
    for name, why in bad.items():
        assert re.search(f"(?m)^ratel: cannot scan {re.escape(name)}: .*{why}", result.stderr)
    files = json.loads(run([ratel, "scan", "--json", clean, *bad, with_wrpkru]).stdout)["files"]
    assert ["error" in file for file in files] == [False, *[True] * len(bad), False]
    assert [run([ratel, "scan", *f]).status for f in [[clean], [with_wrpkru, clean]]] == [0, 1]


def test_names_stay_text(ratel, run, assemble, tmp_path):
    program = (
        assemble("nop; innocent: wrpkru").read_bytes().replace(b"innocent", b"\x1b[2J\n\xffab")
    )
    (tmp_path / "a\nb").write_bytes(program)
    result = run([ratel, "scan", "a\nb"])
    assert result.stdout.startswith(r"a\nb: wrpkru at 0x401001 (\u{1b}[2J\n\xffab+0x0)")
