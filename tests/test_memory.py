"""The memory manager, beyond what the programs in programs/ compare with Linux."""

import pytest

from harness import PROGRAMS, WORKLOADS

pytestmark = pytest.mark.both_versions

PRIVATE = ["--shared-memory", "private"]
HEADERS = """
    #include <fcntl.h>
    #include <stdlib.h>
    #include <sys/mman.h>
    #include <unistd.h>
    #include "report.h"
    #define ANONYMOUS(size) mmap(0, size, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
"""


@pytest.mark.parametrize("source", sorted(PROGRAMS.glob("memory_*.c")), ids=lambda path: path.stem)
@pytest.mark.simulator
def test_private_mode_in_the_simulators_stress_modes(source, compile_c, compare):
    modes = {"RATEL_SIM": "garbage,flaky-ioctls,dirty-entry"}
    compare([compile_c(source)], [*PRIVATE, "--size", "256M"], env=modes)


@pytest.mark.parametrize("way", ["public", "private", "jail", "isolate", "signed"])
def test_memory_that_is_mapped_twice(way, compile_c, run, project):
    argv = [compile_c(WORKLOADS / "aliased_memory.c"), *["forks"] * (way in ("private", "signed"))]
    options = {"private": PRIVATE, "jail": ["--jail", *PRIVATE], "isolate": ["--isolate"]}.get(
        way, []
    )
    if way == "signed":
        project.succeed("init", "--shared-memory=private", *argv)
    output = project.signed_output() if way == "signed" else project.succeed("run", *options, *argv)
    assert output == run(argv).stdout


def test_init_records_a_size_that_fits(compile_c, run_ratel, project):
    program = compile_c(HEADERS + "int main(void) { return ANONYMOUS(8L << 40) == MAP_FAILED; }")
    project.succeed("init", program)
    assert (project.manifest()["size"], project.signed_output()) == ("16T", "")
    result = project.command("run", "--size=1T", program)
    assert result.status == 1
    assert "has no room: raise --size" in result.stderr


def test_a_move_needs_no_second_copy(compile_c, project):
    program = compile_c(
        HEADERS
        + """
        int main(void) {
            long size = 64 << 20, kib = 0;
            char *old = memset(ANONYMOUS(size), 1, size), line[99];
            char *new = mremap(old, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, ANONYMOUS(size));
            for (FILE *file = fopen("/proc/self/status", "r"); fgets(line, 99, file);)
                sscanf(line, "VmHWM: %ld", &kib);
            return memchr(new, 0, size) || !printf("%ld", kib);
        }"""
    )
    assert 64 << 10 < int(project.succeed("run", program)) < 80 << 10


def test_address_space_costs_nothing_until_it_is_touched(compile_c, run_ratel):
    program = compile_c(
        HEADERS
        + """
        int main(void) {
            char *space = ANONYMOUS(500L << 30);
            for (long gib = 0; gib < 500; gib += 5) space[gib << 30] = 1;
            char *freed = ANONYMOUS(200 << 20);
            memset(freed, 1, 200 << 20);
            return munmap(freed, 200 << 20);
        }"""
    )
    stats = run_ratel([program]).stats
    assert stats["pages_accepted"] > (200 << 20) // 4096
    assert stats["committed_bytes"] < 32 << 20
    assert stats["aex"] < 400, "pages come in batches"


@pytest.mark.parametrize(
    "statement",
    [
        "block = ANONYMOUS(1 << 16), use(block, 1 << 16), munmap(block, 1 << 16)",
        "block = ANONYMOUS(4 << 20), use(block, 4 << 20), munmap(block, 4 << 20)",
        "use(sbrk(1 << 20), 1 << 20), sbrk(-(1 << 20))",
        "use(block, 1 << 20), madvise(block, 1 << 20, MADV_DONTNEED)",
    ],
    ids=["small", "large", "brk", "madvise"],
)
def test_freed_pages_are_used_again(statement, compile_c, run_ratel):
    program = compile_c(
        HEADERS
        + f"""
        void use(char *bytes, long size) {{
            if (bytes[0] || memcmp(bytes, bytes + 1, size - 1)) abort();
            memset(bytes, 1, size);
        }}
        int main(int argc, char **argv) {{
            char *block = ANONYMOUS(1 << 20);
            sbrk(-(long)sbrk(0) & 4095);
            for (int count = atoi(argv[argc - 1]); count--;) {statement};
            return !block;
        }}"""
    )
    once, often = (run_ratel([program, count]) for count in ["1", "50"])
    assert (once.status, often.status) == (0, 0)
    assert often.stats["pages_accepted"] < once.stats["pages_accepted"] + 300


def test_a_heap_that_grows_by_mprotect_takes_no_faults(compile_c, run_ratel):
    body = """
        char *heap = mmap(0, 1000 << 12, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (char *page = heap; page < heap + (1000 << 12); page += 4096)
            mprotect(page, 4096, PROT_READ | PROT_WRITE), *page = 1;
        return heap[999 << 12];"""
    result = run_ratel([compile_c(f"{HEADERS} int main(void) {{ {body} }}")])
    assert result.status == 1
    assert result.stats["aex"] < 200


def test_few_freed_pages_are_kept(compile_c, run_ratel):
    body = """
        char *space = ANONYMOUS(64 << 20);
        for (int mib = 0; mib < 64; mib++) munmap(memset(space + (mib << 20), 1, 1 << 20), 1 << 20);
        return 0;"""
    result = run_ratel([compile_c(f"{HEADERS} int main(void) {{ {body} }}")])
    assert result.status == 0
    kept = result.stats["committed_bytes"]
    assert kept < run_ratel(["/bin/true"]).stats["committed_bytes"] + (10 << 20)


def test_a_mapped_file_is_read_only_where_it_is_touched(compile_c, run_ratel, tmp_path):
    with open(tmp_path / "sparse", "wb") as sparse:
        sparse.seek(40 << 30)
        sparse.write(b"*")
    body = (
        """return ((char *)mmap(0, 41L << 30, 1, MAP_PRIVATE, open("sparse", 0), 0))[40L << 30];"""
    )
    result = run_ratel([compile_c(f"{HEADERS} int main(void) {{ {body} }}")])
    assert result.status == ord("*")
    assert result.stats["committed_bytes"] < 32 << 20


def test_addresses_differ_from_run_to_run(compile_c, run_ratel, sgx):
    body = """printf("%p %p %p", (void *)main, (void *)&argc, malloc(1)); return !argv;"""
    program = compile_c(f"{HEADERS} int main(int argc, char **argv) {{ {body} }}")
    runs = [run_ratel([program], sgx).stdout.split() for _ in range(3)]
    assert [len(set(addresses)) > 1 for addresses in zip(*runs, strict=True)] == [True] * 3


def test_the_translators_housekeeping_needs_no_exit(run_ratel, sgx):
    # DynamoRIO alone makes over 6,000 calls as it starts.
    result = run_ratel(["/bin/true"], sgx)
    assert (result.status, 0 < result.stats["ocalls"] < 250) == (0, True), result


def test_public_memory_is_shared_with_other_processes(compile_c, start_ratel, sgx, tmp_path):
    (tmp_path / "file").write_bytes(b"..")
    program = compile_c(
        HEADERS
        + """
        int main(void) {
            volatile char *shared = mmap(0, 2, 3, MAP_SHARED, open("file", O_RDWR), 0);
            shared[0] = 'a';
            puts("written"), fflush(stdout);
            while (shared[1] == '.') continue;
            return shared[1];
        }"""
    )
    process = start_ratel([program], sgx)
    process.stdout.readline()
    with open(tmp_path / "file", "r+b", buffering=0) as file:
        assert file.read(1) == b"a"
        file.write(b"b")
    assert process.wait(60) == ord("b")


@pytest.mark.parametrize(
    ("options", "prot", "errno", "phrase"),
    [
        ([*PRIVATE, "--sgx", "1"], "PROT_WRITE", "EBUSY", "on SGX1, where the host could hide"),
        (["--sgx", "1"], "PROT_EXEC", "EBUSY", "a second shared mapping"),
        ([], "PROT_WRITE | PROT_EXEC", "EBUSY", "a second shared mapping"),
    ],
)
def test_sharing_that_cannot_work_is_refused(options, prot, errno, phrase, compile_c, run_ratel):
    body = f"""
        int fd = memfd_create("twice", 0);
        mmap(0, 4096, PROT_WRITE, MAP_SHARED, fd, ftruncate(fd, 4096));
        return SHOW(mmap(0, 4096, {prot}, MAP_SHARED, fd, 0)) == -1;"""
    result = run_ratel([compile_c(f"{HEADERS} int main(void) {{ {body} }}")], options)
    assert result.stdout.endswith(f"= {errno}\n")
    assert phrase in result.stderr


@pytest.mark.both_versions
def test_a_full_code_cache_starts_over(compile_c, compare):
    compare([compile_c(WORKLOADS / "much_code.c")], ["--size", "128M"])
