"""Ratel's own clients: `--tool icount` and `--tool coverage`."""

import json
import re
import shutil
import struct
from pathlib import Path

import pytest

import harness

CLIENTS = harness.ROOT / "tests" / "clients"


def instructions(rounds):
    """In one call of `counted`."""
    return 2 + 5 * rounds


@pytest.fixture(scope="module")
def library(compile_c):
    return compile_c(CLIENTS / "counted.s", "-shared", "-nostdlib")


@pytest.fixture(scope="module")
def program(compile_c, library):
    return compile_c(CLIENTS / "counted_target.c", library)


@pytest.fixture
def written(run_ratel, tmp_path):
    """Runs a tool, and gives the files that it says it wrote, in that order."""

    def written(tool, argv, *options, status=0):
        result = run_ratel(argv, ["--tool", tool, "--output", "out", *options])
        paths = [Path(path) for path in re.findall(f"ratel: {tool}: wrote (.*)", result.stderr)]
        assert (result.status, len(paths)) == (status, len(result.stderr.splitlines()))
        assert sorted(paths) == sorted((tmp_path / "out").iterdir())
        return paths

    return written


@pytest.fixture
def counts(written):
    def counts(argv, *options):
        reports = [json.loads(path.read_text()) for path in written("icount", argv, *options)]
        for report in reports:
            assert (report["version"], report["total"]) == (1, sum(report["modules"].values()))
        return [report["modules"] for report in reports]

    return counts


def test_icount_prints_the_count_of_a_whole_program(run_ratel, compile_c, sgx):
    code = r'__asm__(".globl _start; _start: mov $1000, %ecx; 1: nop; dec %ecx; jnz 1b;"'
    code += r'"cpuid; mov $60, %eax; xor %edi, %edi; syscall");'
    program = compile_c(code, "-static", "-nostdlib")
    result = run_ratel([program], [*sgx, "--tool", "icount"])
    assert re.fullmatch(
        rf"ratel: icount: +3005 in program, process \d+\nratel: icount: +3005 {program}\n",
        result.stderr,
    )


@pytest.mark.parametrize(
    ("threads", "rounds", "mode", "options"),
    [
        (4, 5_000_000, "", []),
        (2, 1000, "", ["-debug"]),
        (2, 1000, "", ["--jail"]),
        (100, 100, "faults", ["--isolate"]),
        (2, 1000, "", ["-max_bb_instrs", "2", "-thread_private"]),
        (2, 30_000_000, "timer", []),
        (100, 100, "faults", []),
        (100, 100, "faults", ["-max_bb_instrs", "3"]),
    ],
    ids=str,
)
def test_icount_is_exact(threads, rounds, mode, options, counts, program, library):
    (modules,) = counts([program, threads, rounds, mode], *options)
    assert modules[str(library)] == threads * instructions(rounds)
    assert any("libc.so" in path for path in modules)


@pytest.mark.parametrize("name", ["insn_every_kind", "insn_generated_code", "insn_segments"])
def test_icount_leaves_the_program_as_it_is(name, run, run_ratel, compile_c):
    program = compile_c(harness.PROGRAMS / f"{name}.c")
    result = run_ratel([program], ["--tool", "icount"])
    assert (result.status, result.stdout) == (0, run([program]).stdout)
    assert (" [generated code]\n" in result.stderr) == (name == "insn_generated_code")


def test_icount_starts_a_child_from_zero(counts, program, library):
    child, parent = counts([program, 2, 100, "fork"])
    assert (child[str(library)], parent[str(library)]) == (instructions(1), 2 * instructions(100))


def test_icount_with_many_modules_and_odd_names(counts, program, library, tmp_path):
    copies = [shutil.copy(library, tmp_path / f'{n} "é\\\t.so') for n in range(70)]
    (modules,) = counts([program, 4, 500_000, *copies])
    expected = [instructions(1)] * 69 + [instructions(1) + 4 * instructions(500_000)]
    assert [modules[str(copy)] for copy in copies] == expected


def read_drcov(path):
    """Each module's blocks, as offset and size."""
    text, count, table = re.fullmatch(
        rb"(.*?)BB Table: (\d+) bbs\n(.*)", path.read_bytes(), re.S
    ).groups()
    version, flavor, header, columns, *rows = text.decode().splitlines()
    assert (version, flavor) == ("DRCOV VERSION: 2", "DRCOV FLAVOR: drcov-64")
    assert header == f"Module Table: version 2, count {len(rows)}"
    assert columns == "Columns: id, base, end, entry, path"
    blocks = list(struct.iter_unpack("<IHH", table))
    assert len(set(blocks)) == len(blocks) == int(count)
    modules = {}
    for index, row in enumerate(rows):
        number, base, end, _, name = row.split(", ", 4)
        assert int(number) == index
        modules[name] = {(offset, size) for offset, size, module in blocks if module == index}
        assert all(int(base, 16) + sum(block) <= int(end, 16) for block in modules[name])
    assert sum(map(len, modules.values())) == len(blocks)
    return modules


@pytest.mark.parametrize("options", [[], ["--sgx", "1"], ["-debug"]], ids=str)
def test_coverage_has_the_blocks_that_ran(options, written, run, program, library):
    symbols = re.findall(r"(\w+) T (\w+)", run(["nm", library]).stdout)
    start, end = (
        next(int(at, 16) for at, name in symbols if name == n) for n in ["counted", "unused"]
    )
    child, parent = written("coverage", [program, 3, 1000, "fork"], *options)
    for path in [child, parent]:
        assert re.fullmatch(r"drcov\.counted_target\.\d+\.0000\.proc\.log", path.name)
        # The way in, the loop after the first two bytes, and the return.
        ran = {(start, end - start - 1), (start + 2, end - start - 3), (end - 1, 1)}
        assert read_drcov(path)[str(library)] == ran


def test_coverage_has_a_file_for_each_program_of_a_process(written):
    paths = written("coverage", ["sh", "-c", "exec sh -c 'kill -TERM $$'"], status=-15)
    assert [path.name.split(".")[3] for path in paths] == ["0000", "0001"]
    assert all(read_drcov(path)[str(Path("/bin/sh").resolve())] for path in paths)


def test_coverage_goes_to_the_first_working_directory(run_ratel, tmp_path):
    (tmp_path / "below").mkdir()
    run_ratel(["sh", "-c", "cd below"], ["--tool", "coverage"])
    assert len(list(tmp_path.glob("drcov.*.log"))) == 1


def test_a_file_that_cannot_be_written_is_named(run_ratel, tmp_path):
    result = run_ratel(["rmdir", "out"], ["--tool", "coverage", "--output", "out"])
    assert result.status == 0
    assert f"coverage: cannot write {tmp_path}/out/drcov.rmdir." in result.stderr
