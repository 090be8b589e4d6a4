"""CPUID announces only what the translator can run. iced-x86's tables say what that is, so the
first tests need no CPU that has those instructions."""

import collections
import signal

import pytest
from iced_x86 import CpuidFeature, EncodingKind, Mnemonic, OpKind

import instruction_samples as samples
from harness import WORKLOADS

FEATURES, MNEMONICS = samples.names(CpuidFeature), samples.names(Mnemonic)

# iced-x86's name for each bit of the words in which CPUID announces instructions, from bit 0 up.
# A dash is a feature with no instruction for programs. A dot, or no name, must never be announced.
WORDS = {
    (1, 0, "ecx"): """SSE3 PCLMULQDQ - MONITOR - VMX SMX - - SSSE3 - - FMA CMPXCHG16B - -
        . - - SSE4_1 SSE4_2 - MOVBE POPCNT - AES XSAVE - AVX F16C RDRAND -""",
    (1, 0, "edx"): """FPU - - - TSC - - - CX8 - . SEP - - - CMOV
        - - - CLFSH . - - MMX FXSR SSE SSE2 - - - . -""",
    (7, 0, "ebx"): """FSGSBASE - SGX1 BMI1 HLE AVX2 - - BMI2 - - RTM - - MPX -
        AVX512F AVX512DQ RDSEED ADX - AVX512_IFMA . CLFLUSHOPT CLWB - AVX512PF AVX512ER AVX512CD SHA
        AVX512BW AVX512VL""",
    (7, 0, "ecx"): """PREFETCHWT1 AVX512_VBMI - PKU PKU WAITPKG AVX512_VBMI2 CET_SS GFNI VAES
        VPCLMULQDQ AVX512_VNNI AVX512_BITALG - AVX512_VPOPCNTDQ . - . . . . . RDPID KL - CLDEMOTE .
        MOVDIRI MOVDIR64B ENQCMD""",
    (7, 0, "edx"): """. . AVX512_4VNNIW AVX512_4FMAPS - UINTR . . AVX512_VP2INTERSECT - - - . -
        SERIALIZE - TSXLDTRK . - - CET_IBT . AMX_BF16 AVX512_FP16 AMX_TILE AMX_INT8 - - - - - -""",
    (7, 1, "eax"): """SHA512 SM3 SM4 RAO_INT AVX_VNNI AVX512_BF16 - CMPCCXADD - . - - - . . .
        . - - - . AMX_FP16 - AVX_IFMA""",
    (7, 1, "ebx"): "",
    (7, 1, "ecx"): "",
    (7, 1, "edx"): """. . . . AVX_VNNI_INT8 AVX_NE_CONVERT . . AMX_COMPLEX . AVX_VNNI_INT16 . . .
        PREFETCHITI""",
    (0xD, 1, "eax"): "XSAVEOPT XSAVEC -",
    (0x12, 0, "eax"): "SGX1 SGX1",
    (0x14, 0, "ebx"): "- - - - PTWRITE",
    (0x19, 0, "ebx"): "AESKLE . WIDE_KL",
    (0x1E, 1, "eax"): "",
    (0x24, 0, "ebx"): "",
    (0x29, 0, "ebx"): "",
    (0x8000_0001, 0, "ecx"): """- - SVM - - LZCNT SSE4A - PREFETCHW - - XOP - - . LWP
        FMA4 - . - . TBM - - - . - - - MONITORX -""",
    (0x8000_0001, 0, "edx"): """FPU - - - TSC - - - CX8 - . SYSCALL - - - CMOV
        - - . . - . SSE MMX FXSR - - RDTSCP . X64 D3NOWEXT D3NOW""",
    (0x8000_0008, 0, "ebx"): "CLZERO - - - RDPRU . - . MCOMMIT",
    (0x8000_001F, 0, "eax"): "",
    (0x8000_0021, 0, "eax"): "",
    (0xC000_0001, 0, "edx"): "",
}
# The monitors stop or refuse an instruction of each, or `--isolate` does.
REFUSED = "MONITOR MONITORX WAITPKG VMX SMX SVM SEP SGX1 RTM PKU LWP ENQCMD UINTR CET_SS MPX"
# Opcodes that are kept for later use, or that no CPU with a 64-bit mode has given a meaning.
UNUSED = ("RESERVEDNOP", "PREFETCHRESERVED", "UD0", "FNENI", "FNDISI", "FNSETPM")
# The monitors turn these into near branches, and SAL is another name for SHL.
ENCODED_OTHERWISE = ("JMP_M16", "CALL_M16", "SAL_")


def is_same(instruction, encoded):
    has_memory = OpKind.MEMORY in map(instruction.op_kind, range(instruction.op_count))
    # The translator finds no access in a hint or in LEA.
    if not has_memory or encoded == "-":
        name = MNEMONICS[instruction.mnemonic]
        return not has_memory or name in ("LEA", "NOP") or "PREFETCHIT" in name or "PF" in name
    is_changed = samples.CODES[instruction.code].startswith(ENCODED_OTHERWISE)
    return is_changed or str(samples.decode(bytes.fromhex(encoded))) == str(instruction)


@pytest.fixture
def mistranslated(client, run_ratel, tmp_path):
    """The instructions that the translator decodes or encodes wrongly."""
    codes = [it for it in samples.every_code() if not samples.CODES[it].startswith(UNUSED)]
    tried = [data for code in codes for data in samples.of_code(code)]
    rows = ",".join("{" + ",".join(map(str, data)) + "}" for data in tried)
    source = tmp_path / "samples.c"
    source.write_text(f"const char samples[][16] = {{{rows}}}; int sample_count = {len(tried)};")
    result = run_ratel(["/bin/true"], ["--client", client("recode", "-w", str(source))])
    assert result.status == 0
    assert len(tried) > 17_000
    wrong = []
    for data, line in zip(tried, result.stderr.splitlines(), strict=True):
        (*lengths, encoded), instruction = line.split()[1:], samples.decode(data)
        if lengths != [str(len(data))] * 2 or not is_same(instruction, encoded):
            wrong.append(instruction)
    return wrong


def announced(attack, **how):
    """The names of the bits that a program sees if the host sets all of them."""
    lines = (
        f'__cpuid_count({leaf}, {subleaf}, eax, ebx, ecx, edx); printf("%u\\n", {register});'
        for leaf, subleaf, register in WORDS
    )
    source = f"int main(void) {{ unsigned eax, ebx, ecx, edx; {''.join(lines)} }}"
    result = attack(source, host="every-feature", flags=["-static"], **how)
    assert result.status == 0, result
    found = set()
    for (word, text), value in zip(WORDS.items(), map(int, result.stdout.split()), strict=True):
        names = text.split() + ["."] * 32
        shown = (bit for bit in range(32) if value >> bit & 1)
        found |= {f"{word} bit {bit}" if names[bit] == "." else names[bit] for bit in shown}
    return found - {"-"}


def test_cpuid_announces_nothing_that_cannot_run(mistranslated, attack):
    faults = collections.defaultdict(list, {name: ["refused"] for name in REFUSED.split()})
    for instruction in mistranslated:
        for feature in instruction.cpuid_features():
            faults[FEATURES[feature]].append(str(instruction))
    named = {name for text in WORDS.values() for name in text.split()} - {"-", "."}
    assert named <= set(FEATURES.values())
    # No bit announces these, so every CPU has them.
    assert not {name for name in faults if name.startswith(("INTEL", "MULTIBYTENOP"))}

    shown = announced(attack)
    assert {"SSE2", "SERIALIZE", "MOVDIRI"} <= shown <= named
    assert {name: faults[name] for name in shown if name in faults} == {}
    assert {"RAO_INT", "CLZERO", "AESKLE"} <= announced(attack, off="cpuid-check") & set(faults)


def test_every_vex_and_evex_instruction_is_translated(mistranslated):
    """This also covers the features that CPUID shows only on a CPU with their registers."""
    vectors = [it for it in mistranslated if it.encoding in (EncodingKind.VEX, EncodingKind.EVEX)]
    assert [str(it) for it in vectors if CpuidFeature.XOP not in it.cpuid_features()] == []


@pytest.fixture(params=["recent_instructions", "tiles"])
def program(request, compile_c):
    return compile_c(WORKLOADS / f"{request.param}.c")


@pytest.mark.parametrize("options", [[], ["--tool", "icount"]], ids=["runs", "blocks"])
def test_recent_instructions_match_linux(program, options, run, run_ratel):
    native = run([program])
    if native.status != 0:
        pytest.skip(native.stderr)
    result = run_ratel([program], options)
    assert (result.status, result.stdout) == (0, native.stdout)


@pytest.mark.parametrize("aex_notify", [False, True])
def test_they_match_in_a_signed_image(program, aex_notify, run, project):
    native = run([program])
    if native.status != 0:
        pytest.skip(native.stderr)
    project.sign(program=program, aex_notify=aex_notify)
    assert project.succeed("run", "app.img") == native.stdout


ASKS_FOR_TILES = """
    int main(void) {
        unsigned eax, ebx, ecx, edx;
        __cpuid_count(7, 0, eax, ebx, ecx, edx);
        SHOW(edx >> 24 & 1), SHOW(syscall(SYS_arch_prctl, 0x1023, 18));
        __asm__("tilezero %tmm0");
    }"""


@pytest.mark.parametrize("options", [["--isolate"], ["--sgx", "1"]], ids=["isolate", "sgx1"])
def test_some_enclaves_offer_no_tiles(options, attack):
    result = attack(ASKS_FOR_TILES, *options)
    assert [line.split(" = ")[1] for line in result.stdout.splitlines()] == ["0", "EOPNOTSUPP"]
    assert result.status == -signal.SIGILL
