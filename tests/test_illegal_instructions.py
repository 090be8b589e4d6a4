"""No instruction that an enclave forbids is in Ratel's own code, or in the code that it emits.

The simulator cannot trap them all, so these tests decode the bytes instead.
"""

import re
import struct
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from iced_x86 import Decoder, EncodingKind, FlowControl, Mnemonic, OpKind, RegisterExt

from harness import PROGRAMS, embedded_files, wait_until

PAGE = 4096
MNEMONICS = {value: name.lower() for name, value in vars(Mnemonic).items() if name.isupper()}

# Illegal in an enclave, or able to reach the real bases or the protection keys.
FORBIDDEN = re.compile(
    "cpuid|rdtscp?|rdpmc|getsec|vmm?call|vmfunc|xbegin|encl[suv]|sys(call|enter)|int[o1]?|iret[dq]?|retf"
    "|in|out|(in|out)s[bwd]|s[gil]dt|str|smsw|l[sfg]s|(rd|wr)([fg]sbase|pkru)"
)

# What insn_every_kind.c holds that DynamoRIO alone would copy into its cache.
ONLY_THE_CLIENT_REMOVES = {
    *("cpuid", "rdtsc", "rdtscp", "rdpmc", "getsec", "vmcall", "vmmcall", "vmfunc"),
    *("enclu", "encls", "enclv", "rdpkru", "wrpkru", "xbegin", "int", "int1"),
    *("rdfsbase", "rdgsbase", "wrfsbase", "wrgsbase", "sgdt", "sidt", "sldt", "str", "smsw"),
    *("in", "out", "insb", "outsb", "segment load", "lss", "lfs", "lgs"),
}

LEGAL_ON_SGX2 = {"rdtsc", "rdtscp"}

GATE = re.escape(bytes.fromhex("488d0d0a000000 64ff242500000000 ebef"))
PLACEMENT = rb"-vm_base (0x\w+) -vm_size (\d+)K(?:[^\0]* -run_code_size (\d+)K)?"


def forbidden_kind(instruction):
    name = MNEMONICS[instruction.mnemonic]
    if instruction.is_invalid or FORBIDDEN.fullmatch(name):
        return name
    if instruction.is_jmp_far_indirect or instruction.is_call_far_indirect:
        return "far branch"
    if name in ("mov", "pop") and RegisterExt.is_segment_register(instruction.op0_register):
        return "segment load"
    return None


def forbidden_kinds(instructions):
    return Counter(filter(None, map(forbidden_kind, instructions)))


def code_of(elf):
    """The instructions of the executable segments."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 32), struct.unpack_from("<H", elf, 56)
    instructions = []
    for header in struct.iter_unpack("<IIQQQQQQ", elf[table : table + 56 * count]):
        kind, flags, offset, address, _, size, _, _ = header
        if kind == 1 and flags & 1:
            instructions += Decoder(64, elf[offset : offset + size], ip=address)
    assert len(instructions) > 500
    return instructions


@pytest.fixture(scope="module")
def parts(ratel):
    return embedded_files(ratel)


@pytest.mark.parametrize("name", ["translator", "debug translator", "monitors"])
def test_library_is_clean(name, parts):
    assert re.search(GATE, parts[name])
    assert forbidden_kinds(code_of(parts[name])) == {}


@pytest.mark.parametrize("number", range(3))
def test_stub_is_clean(number, parts):
    assert forbidden_kinds(code_of(parts[f"stub {number}"])) == {}


def test_runtime_holds_only_what_it_needs(parts):
    found = forbidden_kinds(code_of(parts["runtime"]))
    assert found.pop("enclu")
    assert found.pop("wrgsbase")
    # Legal on SGX2, and the runtime executes it only there.
    assert found == {"rdtscp": 1}


def test_runtime_leaves_alone_what_its_gates_do_not_save(parts, tmp_path):
    """That is all of the extended state but the low halves of the first 16 vector registers."""

    def changes_the_rest(instruction):
        name = MNEMONICS[instruction.mnemonic]
        operands = map(instruction.op_register, range(instruction.op_count))
        is_arithmetic = re.fullmatch(
            "f.*|cvt.*|ldmxcsr|(add|sub|mul|div|sqrt|min|max|cmp|u?comi)[sp][sd]", name
        )
        # The program's tiles are emptied on purpose.
        is_vex = instruction.encoding != EncodingKind.LEGACY and name != "tilerelease"
        return is_arithmetic or is_vex or any(map(RegisterExt.is_mm, operands))

    # BLAKE3's feature `no_avx2` keeps this code from being chosen, but not from being linked.
    (tmp_path / "runtime").write_bytes(parts["runtime"])
    listing = subprocess.check_output(
        ["nm", "--print-size", "--demangle", tmp_path / "runtime"], text=True
    )
    places = re.findall(r"^(\w+) (\w+) . blake3::avx2::", listing, re.MULTILINE)
    unused = [range(int(start, 16), int(start, 16) + int(size, 16)) for start, size in places]
    found = filter(changes_the_rest, code_of(parts["runtime"]))
    assert [str(it) for it in found if not any(it.ip in part for part in unused)] == []
    assert any(map(changes_the_rest, code_of(parts["translator"])))


@pytest.mark.parametrize("name", ["translator", "debug translator"])
def test_translator_exports_all_that_the_monitors_import(name, parts, run, tmp_path):
    def symbols(part, which):
        (tmp_path / "part.so").write_bytes(parts[part])
        return set(run(["nm", "--dynamic", "--just-symbols", which, "part.so"]).stdout.split())

    # The private loader binds these to DynamoRIO's own. It leaves a missing symbol null.
    redirected = {"memcpy", "memmove", "memset", "memcmp", "strlen"}
    imports = symbols("monitors", "--undefined-only") - redirected
    assert "dr_register_bb_event" in imports
    assert imports - symbols(name, "--defined-only") == set()


class CodeCache:
    """DynamoRIO's code in a live process, told apart from the data that lies between."""

    def __init__(self, pid, memory):
        self.memory = memory
        self.mappings = [
            [int(address, 16) for address in match]
            for match in re.findall(r"(?m)^(\w+)-(\w+) r", Path(f"/proc/{pid}/maps").read_text())
        ]
        self.start, own_size, size_for_runs = self.placement()
        size = own_size + size_for_runs
        # After their constants.
        self.first_run = (
            size_for_runs and self.start + own_size + size_for_runs // 16 // PAGE * PAGE
        )
        self.bytes = bytearray(size)
        self.pages = []
        for start, end in self.mappings:
            for page in range(max(start, self.start), min(end, self.start + size), PAGE):
                if any(contents := self.read(page, PAGE)):
                    self.bytes[page - self.start : page - self.start + PAGE] = contents
                    self.pages.append(page)

    def read(self, address, size):
        try:
            self.memory.seek(address)
            return self.memory.read(size)
        except (OSError, OverflowError, ValueError):
            return b""

    def placement(self):
        for start, end in sorted(self.mappings, key=lambda mapping: mapping[1] - mapping[0]):
            if options := re.search(PLACEMENT, self.read(start, end - start)):
                return int(options[1], 16), int(options[2]) * 1024, int(options[3] or 0) * 1024
        raise AssertionError("DynamoRIO's options are nowhere in memory")

    def words(self, step):
        for page in self.pages:
            for address in range(page, page + PAGE, step):
                offset = address - self.start
                yield address, int.from_bytes(self.bytes[offset : offset + 8], "little")

    def decode(self, address):
        offset = address - self.start
        return Decoder(64, self.bytes[offset : offset + 15], ip=address).decode()

    def fragments(self):
        """Each way in, and flags. A slot starts with its `fragment_t *`, which points back."""
        for slot, pointer in self.words(4):
            if self.start + len(self.bytes) <= pointer < 2 * self.start and pointer % 4 == 0:
                fields = self.read(pointer, 24).ljust(24, b"\0")
                flags, prefix_size, start = struct.unpack("<8xI2xBxQ", fields)
                if slot + 8 <= start < slot + 8 + 64:
                    prefix = self.sweep(start, start + prefix_size)
                    for entry in [*(instruction.ip for instruction in prefix), start + prefix_size]:
                        yield entry, flags

    def routines(self):
        """A `generated_code_t` ends in the bounds of the code that follows it."""
        for address, start in self.words(8):
            if start == address + 24:
                end, committed = struct.unpack_from("<QQ", self.bytes, address + 8 - self.start)
                if start < end <= committed and committed % PAGE == 0:
                    yield start, end

    def sweep(self, address, end):
        """Each routine starts on a cache line, after zeros or the debug build's 0xCD."""
        while address < end:
            line_end = address - address % 64 + 64
            if set(self.bytes[address - self.start : line_end - self.start]) in ({0}, {0xCD}):
                address = line_end
                continue
            instruction = self.decode(address)
            yield instruction
            address = instruction.next_ip

    def runs(self):
        """They lie one after the other with no data between, and so do their stubs."""
        starts = [page for page in self.pages if page - PAGE not in self.pages]
        for start in (page for page in starts if 0 < self.first_run <= page):
            code = self.bytes[start - self.start :]
            # The last instruction may end in zeros.
            size = code.find(bytes(32))
            yield from (
                it for it in Decoder(64, code[: size + 15], ip=start) if it.ip < start + size
            )

    def reachable(self, entries):
        """Follows direct jumps, which leads through the exit stubs too."""
        found, pending = {}, list(entries)
        while pending:
            address = pending.pop()
            if address in found or not 0 <= address - self.start < len(self.bytes):
                continue
            instruction = found[address] = self.decode(address)
            if instruction.op0_kind == OpKind.NEAR_BRANCH64 and not instruction.is_call_near:
                pending.append(instruction.near_branch_target)
            if not instruction.is_invalid and instruction.flow_control not in (
                FlowControl.UNCONDITIONAL_BRANCH,
                FlowControl.INDIRECT_BRANCH,
                FlowControl.RETURN,
            ):
                pending.append(instruction.next_ip)
        return found.values()


def emitted_code(pid, has_traces=False):
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        cache = CodeCache(pid, memory)
        fragments = dict(cache.fragments())
    routines = list(cache.routines())

    is_trace = 4
    runs = list(cache.runs())
    assert len(fragments) > 100
    assert len(runs) > 5000 or len(fragments) > 500
    assert any(flags & is_trace for flags in fragments.values()) == has_traces
    gates = [cache.start + match.start() for match in re.finditer(GATE, cache.bytes)]
    assert any(start <= gate < end for start, end in routines for gate in gates)

    generated = [instruction for routine in routines for instruction in cache.sweep(*routine)]
    return [*generated, *runs, *cache.reachable(fragments)]


@contextmanager
def waiting(argv, env):
    """Yields the pid of a program that has said "translated", and now reads stdin."""
    env = {name: value for name, value in env.items() if value is not None}
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert b"translated\n" in process.stdout
        # Until then it still translates, and a copy of the cache would be torn.
        wait_until(lambda: Path(f"/proc/{process.pid}/syscall").read_text().startswith("0 0x0 "))
        yield process.pid
    assert process.returncode == 0


@pytest.fixture(scope="module")
def every_kind(compile_c):
    return compile_c(PROGRAMS / "insn_every_kind.c")


@pytest.mark.parametrize("options", [[], ["-debug"], ["-thread_private"]], ids=str)
@pytest.mark.by_default("[]", "['-thread_private']")
def test_emitted_code_is_clean(options, every_kind, ratel, environment):
    with waiting([ratel, "run", *options, every_kind], environment) as pid:
        code = emitted_code(pid, has_traces="-thread_private" in options)
        assert set(forbidden_kinds(code)) == LEGAL_ON_SGX2


def test_emitted_code_reads_no_counter_on_sgx1(every_kind, ratel, environment):
    with waiting([ratel, "run", "--sgx", "1", "--size", "128M", every_kind], environment) as pid:
        assert forbidden_kinds(emitted_code(pid)) == {}


def test_emitted_code_is_clean_for_python(ratel, environment):
    script = "import json, ssl, sys; print('translated', flush=True); sys.stdin.read()"
    with waiting([ratel, "run", "/usr/bin/python3", "-c", script], environment) as pid:
        assert set(forbidden_kinds(emitted_code(pid))) <= LEGAL_ON_SGX2


def test_control_build_without_rewriting_is_caught(every_kind, ratel_test_build, environment):
    control = environment | {"RATEL_TEST_DISABLE": "rewrite"}
    with waiting([ratel_test_build, "run", every_kind], control) as pid:
        assert set(forbidden_kinds(emitted_code(pid))) == ONLY_THE_CLIENT_REMOVES


@pytest.mark.parametrize(
    "options",
    [
        ["-max_bb_instrs", "1"],
        pytest.param(["-debug"], marks=pytest.mark.full),
        pytest.param(["-opt_memory"], marks=pytest.mark.full),
        pytest.param(["-max_trace_bbs", "128"], marks=pytest.mark.full),
    ],
    ids=lambda options: options[0],
)
@pytest.mark.parametrize("source", sorted(PROGRAMS.glob("insn_*.c")), ids=lambda path: path.stem)
def test_rewriting_under_other_options(source, options, compile_c, run, run_ratel):
    program = compile_c(source)
    inside = run_ratel([program], options)
    assert (inside.status, inside.stdout, inside.stderr) == (0, run([program]).stdout, "")


# Natively these depend on the CPU, the kernel's configuration or the hypervisor.
MACHINE_DEPENDENT = {
    "getsec": "SIGILL at +0",
    "nop; vmcall": "SIGILL at +1",
    "vmmcall": "SIGILL at +0",
    "sysenter": "SIGILL at +0",
    "rdpkru": "SIGILL at +0",
    "sgdt (%%rdi); mov 2(%%rdi), %%rax": "rax 0xfffffffffffe0000",
    "sidt table(%%rip); mov 2(%%rdi), %%rax": "rax 0xffffffffffff0000",
    "mov %%rax, (%%rdi); sidt (%%rdi); movzwl (%%rdi), %%eax": "rax 0",
    "nop; sgdt 0": "SIGSEGV at +1",
    "sldt %%eax": "rax 0",
    "str %%ax": "rax 0xffffffffffff0040",
    "smsw %%rax": "rax 0x80050033",
    "mov %%rax, (%%rdi); smsw (%%rdi); mov (%%rdi), %%rax": "rax 0xffffffffffff0033",
    "mov $20, %%eax; int $0x80; neg %%rax": "rax 0x26",
}


@pytest.mark.both_versions
def test_instructions_that_differ_between_machines(compile_c, run_ratel, sgx):
    probes = "".join(f'PROBE("{code}", -1, table);\n' for code in MACHINE_DEPENDENT)
    program = compile_c(f'#include "insn_probe.h"\nchar table[16];\nint main(void) {{{probes}}}')
    result = run_ratel([program], sgx)
    assert result.stdout.splitlines() == [
        f"{code}: {outcome}, rcx kept" for code, outcome in MACHINE_DEPENDENT.items()
    ]
    assert result.stats["unsupported"]["int 0x80"] == 1
    assert result.stats["stray_illegal_instructions"] == 0


def test_host_cannot_change_the_translators_options(run, run_ratel, tmp_path):
    def options_in_force(**how):
        logs = tmp_path / f"logs-{len(how)}"
        logs.mkdir()
        result = run_ratel(["/usr/bin/env"], ["-loglevel", "1", "-logdir", logs], **how)
        assert result.stdout == run(["/usr/bin/env"], **how).stdout
        (log,) = logs.glob("*/env.0.*")
        (options,) = re.findall(r"(?m)^DYNAMORIO_OPTIONS: .*", log.read_text(errors="replace"))
        return options.replace(str(logs), "LOGS")

    untouched = options_in_force()
    assert "-client_lib" in untouched

    home = tmp_path / "home"
    (home / ".dynamorio").mkdir(parents=True)
    for name in ["env.config64", "default.0config64"]:
        (home / ".dynamorio" / name).write_text("DYNAMORIO_OPTIONS=-disable_traces\n")
    variables = {
        "HOME": str(home),
        "DYNAMORIO_CONFIGDIR": str(home),
        "DYNAMORIO_OPTIONS": "-thread_private",
        "DYNAMORIO_EXE_PATH": "/bin/false",
        "DYNAMORIO_LOGDIR": str(home),
        # DynamoRIO would overwrite these two.
        "DYNAMORIO_POST_EXECVE": "12",
        "DYNAMORIO_EXECVE_LOGDIR": str(home),
    }
    assert options_in_force(env=variables) == untouched
