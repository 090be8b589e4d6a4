"""The built-in monitors stop the programs of attacks/, which succeed once they are off."""

import re
import signal
from pathlib import Path

import pytest

from attack_addresses import ATTACKS, Process, give_address

FEATURES = set(Path("/proc/cpuinfo").read_text().split())
HAS_KEYS = "ospke" in FEATURES
needs_keys = pytest.mark.skipif(not HAS_KEYS, reason="this machine has no protection keys")

# Each instruction's monitor, and what the program sees if it really runs.
INSTRUCTIONS = {
    "wrpkru": ("wrpkru", "returned" if HAS_KEYS else "ILL"),
    "enclu": ("exit-target", "SEGV"),
}
IN_PROGRAM = r"/\S+/hidden_instruction\+0x\w+ "
HIDING_PLACES = {
    "plain": IN_PROGRAM + r"\(forbidden\+0x1\)",
    "with_prefixes": IN_PROGRAM + r"\(prefixed\+0x0\)",
    "mid_instruction": IN_PROGRAM + r"\(in_immediate\+0x2\)",
    "in_library": r"/\S+/library\.so\+0x\w+ \(forbidden\+0x1\)",
    "in_generated_code": r"0x\w+000",
    "in_rewritten_code": r"0x\w+000",
    "written_by_its_own_block": r"0x\w+007",
    "across_pages": r"0x\w+ffe",
    "in_thread": IN_PROGRAM + r"\(forbidden\+0x1\)",
    "with_sigsys_handled": IN_PROGRAM + r"\(forbidden\+0x1\)",
    "with_sigsys_blocked": IN_PROGRAM + r"\(forbidden\+0x1\)",
}


@pytest.fixture(params=INSTRUCTIONS)
def instruction(request):
    return request.param


@pytest.fixture
def hide(instruction, compile_c, run_ratel, tmp_path):
    source, flag = ATTACKS / "hidden_instruction.c", f"-D{instruction.upper()}"
    library = tmp_path / "library.so"
    library.write_bytes(compile_c(source, flag, "-shared", "-fPIC").read_bytes())

    def hide(attack, mode=None, options=()):
        choice = ["--monitor", f"{INSTRUCTIONS[instruction][0]}={mode}"] if mode else []
        argv = [compile_c(source, flag), attack]
        return run_ratel(argv, [*choice, *options], env={"LIBRARY": str(library)})

    return hide


@pytest.mark.parametrize("attack", HIDING_PLACES)
def test_hidden_instruction(attack, instruction, hide):
    monitor, effect = INSTRUCTIONS[instruction]
    stopped = hide(attack)
    assert (stopped.status, stopped.stdout) == (-signal.SIGSYS, "")
    line = f"ratel: monitor {monitor} stopped `{instruction}` at {HIDING_PLACES[attack]}\n"
    assert re.fullmatch(line, stopped.stderr)

    free = hide(attack, "off")
    assert (free.status, free.stdout, free.stderr) == (0, f"{effect}\ndone\n", "")


def test_bytes_that_never_run_are_allowed(hide, sgx):
    result = hide("never_run", options=sgx)
    assert (result.stdout.split(), result.stderr) == (["returned", "SEGV"] * 2 + ["done"], "")


def test_log_names_each_place_once(instruction, hide):
    monitor, effect = INSTRUCTIONS[instruction]
    result = hide("repeatedly", "log")
    assert result.stdout.split() == [effect] * 200 + ["done"]
    lines = (
        f"ratel: monitor {monitor} saw `{instruction}` at {HIDING_PLACES[place]}\n"
        for place in ["plain", "with_prefixes"]
    )
    assert re.fullmatch("".join(lines), result.stderr)


@pytest.mark.parametrize("options", [[], ["--sgx", "1"], ["-debug"]], ids=str)
def test_child_dies_alone(options, hide):
    result = hide("in_children", options=options)
    assert (result.status, result.stdout.split()) == (0, ["SYS", "SYS", "SYS", "done"])
    assert result.stderr.count("\n") == result.stderr.count(" stopped ") == 3


STOPS_WRPKRU = """
#include "ratel.h"
static void stop(app_pc pc) { ratel_stop("mine", "two\\nlines", pc); }
static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *block, bool a, bool b) {
    for (instr_t *at = instrlist_first_app(block); at != NULL; at = instr_get_next_app(at)) {
        app_pc pc = instr_get_app_pc(at);
        if (instr_get_opcode(at) == OP_wrpkru)
            STOP;
    }
    return DR_EMIT_DEFAULT;
}
DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    dr_register_bb_event(on_block);
}
"""


@pytest.mark.parametrize(
    "stop",
    ["stop(pc)", "dr_insert_clean_call(context, block, at, stop, 0, 1, OPND_CREATE_INTPTR(pc))"],
    ids=["block event", "clean call"],
)
def test_child_that_a_client_stops_dies_alone(stop, client, compile_c, run_ratel):
    argv = [compile_c(ATTACKS / "hidden_instruction.c", "-DWRPKRU"), "in_children"]
    result = run_ratel(argv, ["--client", client(STOPS_WRPKRU.replace("STOP", stop))])
    assert (result.status, result.stdout.split()) == (0, ["SYS", "SYS", "SYS", "done"])
    assert result.stderr.count("\n") == result.stderr.count(r"mine stopped `two\nlines` at") == 3


@needs_keys
@pytest.mark.parametrize("attack", ["wrpkru", "xrstor", "xrstor64", "xrstor_compacted"])
def test_pkru_changes_only_without_the_monitor(attack, compile_c, run_ratel):
    if attack == "xrstor_compacted" and "xsavec" not in FEATURES:
        pytest.skip("this CPU has no compacted format")
    argv = [compile_c(ATTACKS / "load_pkru.c"), attack]
    assert run_ratel(argv, ["--monitor", "wrpkru=off"]).stdout == "changed\n"
    assert run_ratel(argv).stdout == ("" if attack == "wrpkru" else "kept\n")


@needs_keys
def test_forged_signal_frame_cannot_load_pkru(compile_c, run, run_ratel):
    argv = [compile_c(ATTACKS / "load_pkru.c"), "signal_frame"]
    assert run(argv).stdout == "changed\n"
    assert run_ratel(argv).stdout == "kept\n"


@pytest.fixture
def stray(compile_c, start_ratel):
    def stray(attack, choose, options=()):
        return give_address(
            start_ratel([compile_c(ATTACKS / "stray_jump.c"), attack], options), choose
        )

    return stray


IN_STRAY = r" /\S+/stray_jump\+0x\w+ "
# How each way of jumping is named, and its place.
JUMPS = {
    "call": ("`call`", " just before" + IN_STRAY + r"\(call\+0x\w+\)"),
    "jump": ("`jmp`", ""),
    "ret": ("`ret`", ""),
    "far_return": ("`ret`", ""),
    "handler": ("a signal's delivery", r" at /\S+/libc\.so\.6\+0x.*"),
    "signal_return": ("`sigreturn`", r" at /\S+/libc\.so\.6\+0x.*"),
}
OWNERS = {
    "host": "host memory",
    "runtime": "the runtime",
    "translator": "the translator",
    "signal_trampoline": "the translator",
    "client": "the code cache",
    "code_cache": "the code cache",
}


@pytest.mark.parametrize("attack", JUMPS)
def test_each_kind_of_stray_jump(attack, stray):
    how, place = JUMPS[attack]
    target, stopped = stray(attack, Process.translator)
    assert (stopped.status, stopped.stdout) == (-signal.SIGSYS, "")
    line = rf"ratel: monitor exit-target stopped {how} to the translator \({target:#x}\){place}\n"
    assert re.fullmatch(line, stopped.stderr)

    _, free = stray(attack, Process.translator, ["--monitor", "exit-target=off"])
    assert (free.status, free.stdout, free.stderr) == (0, "done\n", "")


@pytest.mark.parametrize("area", OWNERS)
def test_each_foreign_target(area, stray, sgx):
    target, result = stray("call", getattr(Process, area), sgx)
    assert result.status == -signal.SIGSYS
    assert f"stopped `call` to {OWNERS[area]} ({target:#x})" in result.stderr


def test_stray_jump_is_logged(stray):
    target, result = stray("ret", Process.client, ["--monitor", "exit-target=log"])
    assert result.stdout == "done\n"
    assert (
        result.stderr == f"ratel: monitor exit-target saw `ret` to the code cache ({target:#x})\n"
    )


def test_direct_jump_is_named(stray):
    target, result = stray("direct_jump", Process.translator, ["--size", "1G"])
    assert result.status == -signal.SIGSYS
    assert result.stderr.endswith(f"`jmp` to the translator ({target:#x}) at {result.stdout}")


def test_translated_signal_trampoline_is_still_foreign(stray):
    _, result = stray("call_after_a_signal", Process.signal_trampoline)
    assert result.status == -signal.SIGSYS
    assert re.fullmatch("ratel: monitor exit-target stopped a jump to the trans.*\n", result.stderr)


def test_stray_jump_of_a_vfork_child(stray):
    _, result = stray("call_in_vfork_child", Process.runtime)
    assert (result.status, result.stdout) == (0, "SYS\ndone\n")


FAULTING = {
    "null": lambda _: 0,
    "unmapped": lambda _: 0x20000,
    "public window": lambda process: process.size + (1 << 20),
    "non-canonical": lambda _: 0x4141414141414141,
    "kernel": lambda _: 0xFFFFFFFF81000000,
}


@pytest.mark.parametrize("where", FAULTING)
def test_other_wild_jumps_are_ordinary_faults(where, stray):
    _, result = stray("call", FAULTING[where])
    assert (result.status, result.stdout, result.stderr) == (0, "SEGV\n", "")


@pytest.mark.both_versions
def test_nothing_falls_through_into_the_code_cache(stray, sgx):
    _, result = stray("fall_through", lambda process: process.cache_start, sgx)
    assert (result.status, result.stdout, result.stderr) == (0, "SEGV\n", "")
