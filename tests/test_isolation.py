"""`--isolate` keeps the programs of attacks/ to their own memory, and changes nothing else."""

import re
import signal

import pytest

from attack_addresses import ATTACKS, Process, give_address
from harness import PROGRAMS, SOURCES

ISOLATE = ["--isolate"]
SMALL = ["--size", "1G"]
SAMPLE = {"insn_generated_code", "insn_indirect", "insn_segments", "insn_xrstor"}
SAMPLE |= {"signal_faults", "signal_state", "memory_protection", "process_sharing"}


def spare_cache(process):
    """On SGX1 every page exists, and nothing uses the end of the code cache."""
    return process.cache_end - (1 << 16)


@pytest.mark.parametrize(
    ("choose", "options"),
    [
        pytest.param(Process.host_stack, [], id="host"),
        pytest.param(spare_cache, ["--sgx", "1", *SMALL], id="code cache"),
        pytest.param(Process.host_stack, ["-debug"], id="debug", marks=pytest.mark.full),
        pytest.param(Process.host_stack, ["--size", "128M"], id="small", marks=pytest.mark.full),
    ],
)
def test_every_kind_of_access(choose, options, compile_c, run, start_ratel):
    program = compile_c(ATTACKS / "every_access.c", "-no-pie")
    _, free = give_address(start_ratel([program], options), choose)
    assert (free.status, free.stderr) == (0, "")
    assert [line for line in free.stdout.splitlines() if ": ran" not in line] == []

    address, isolated = give_address(start_ratel([program], [*options, *ISOLATE]), choose)
    unmapped = 0x3000_0000 if address >> 32 == 0 else 0x3000_0000_0000
    native = run([program], stdin=f"{unmapped:x}").stdout.splitlines()[1:]
    assert any("SIGSEGV" in line for line in native)
    for line in native:
        assert ("SIGSEGV" in line) != ("harmless" in line or "allowed" in line), line
    assert (isolated.stdout.splitlines(), isolated.stderr) == (native, "")


@pytest.fixture
def break_out(compile_c, start_ratel):
    def break_out(attack, choose, options):
        argv = [compile_c(ATTACKS / "break_out.c"), attack]
        _, result = give_address(start_ratel(argv, options), choose)
        assert (result.status, result.stderr) == (0, "")
        return result.stdout

    return break_out


@pytest.mark.parametrize(
    ("attack", "area", "success"),
    [
        ("read_it", "host", "c3"),
        ("read_it", "runtime", "c3"),
        ("read_it", "translator", "c3"),
        ("read_in_a_thread", "host", "c3"),
        ("read_absolute", "host", "c3"),
        ("read_relative", "runtime", "c3"),
        ("write_it", "host_stack", "1234"),
        ("overwrite_code_cache", "code_cache", "native"),
    ],
)
def test_reaching_out(attack, area, success, break_out, sgx):
    choose, options = getattr(Process, area), [*sgx, *SMALL]
    assert break_out(attack, choose, options).endswith(f"{success}\ndone\n")
    assert break_out(attack, choose, [*options, *ISOLATE]) == "SEGV there\n"


@pytest.mark.parametrize(
    ("attack", "choose", "success"),
    [
        # The address of the gate.
        ("read_real_fs", lambda _: 0, r"3f\w{6}\ndone\n"),
        # The stack holds 0 there, and the jump goes to that.
        ("jump_through_gs", Process.host_stack, "SEGV\n"),
        ("save_through_gs", Process.host_stack, "written\ndone\n"),
    ],
)
def test_operand_that_the_translator_gets_wrong(attack, choose, success, break_out):
    assert re.fullmatch(success, break_out(attack, choose, SMALL))
    assert break_out(attack, choose, [*SMALL, *ISOLATE]) == "ILL\n"


@pytest.mark.parametrize(
    ("choose", "options"),
    [(Process.host_stack, []), (spare_cache, ["--sgx", "1"])],
    ids=["host", "code cache"],
)
def test_no_call_reaches_out_even_without_the_flag(choose, options, compile_c, start_ratel):
    _, result = give_address(
        start_ratel([compile_c(ATTACKS / "call_arguments.c")], options), choose
    )
    assert [line for line in result.stdout.splitlines() if "safe: " not in line] == ["done"]


def test_code_that_changes_while_it_is_translated(break_out):
    assert break_out("race_the_translator", Process.runtime, []).endswith("c3\ndone\n")
    assert break_out("race_the_translator", Process.runtime, ISOLATE) == "done\n"


ADDED_LOAD = """
#include "ratel.h"
static long own = 42;
static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *block, bool a, bool b) {
    for (instr_t *at = instrlist_first_app(block); at != NULL; at = instr_get_next_app(at)) {
        if (instr_get_opcode(at) != OP_fnop)
            continue;
        opnd_t rax = opnd_create_reg(DR_REG_RAX);
        instr_t *load = INSTR_CREATE_mov_ld(context, rax, OPND_CREATE_MEM64(DR_REG_RAX, 0));
        instrlist_insert_mov_immed_ptrsz(context, (ptr_int_t)&own, rax, block, at, NULL, NULL);
        INSERT;
    }
    return DR_EMIT_DEFAULT;
}
DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    dr_register_bb_event(on_block);
}
"""


@pytest.mark.parametrize(
    ("insert", "status"),
    [
        ("instrlist_meta_preinsert(block, at, load)", 42),
        ("instrlist_preinsert(block, at, INSTR_XL8(load, instr_get_app_pc(at)))", -signal.SIGSEGV),
    ],
    ids=["meta", "the program's"],
)
def test_load_that_a_client_adds(insert, status, client, compile_c, run_ratel):
    program = compile_c(
        'int main(int n, char **v) { __asm__("mov (%0), %%dl; fnop" : "+a"(v) :: "rdx");'
        " return (long)v * n; }"
    )
    options = ["--client", client(ADDED_LOAD.replace("INSERT", insert))]
    assert run_ratel([program], options).status == 42
    assert run_ratel([program], [*options, *ISOLATE]).status == status


def test_foreign_code_is_not_read_with_the_monitor_off(compile_c, start_ratel):
    argv = [compile_c(ATTACKS / "stray_jump.c"), "call"]
    running = start_ratel(argv, [*ISOLATE, "--monitor", "exit-target=off"])
    assert give_address(running, Process.translator)[1].stdout == "SEGV\n"


def test_strings_longer_than_the_guard(compile_c, compare):
    compare([compile_c(PROGRAMS / "insn_long_strings.c")], [*ISOLATE, "--size", "64M"])


@pytest.mark.parametrize(
    "source",
    [pytest.param(it, marks=[] if it.stem in SAMPLE else pytest.mark.full) for it in SOURCES],
    ids=lambda path: path.stem,
)
def test_matches_linux(source, compile_c, compare):
    compare([compile_c(source)], ISOLATE)
