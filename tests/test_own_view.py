"""The program sees itself under /proc, not Ratel. `programs/self_*.c` have the details."""

import re

import pytest

from harness import PROGRAMS


@pytest.mark.parametrize(
    "script",
    [
        "exec cat /proc/self/cmdline /proc/self/comm",
        "exec env -i A=b cp /proc/self/environ /proc/self/cmdline .",
        "exec ps -o comm,args,nlwp,blocked,ignored,caught,pending -p $$",
        "exec ls /proc/self/fd /dev/fd/ /proc/self/fdinfo 7< /dev/null",
        "ls /proc/$$/fd; true",
        "cd /proc/$$ && exec readlink exe",
        "tr '\\0' ' ' < /proc/$$/cmdline; true",
        "exec cat /dev/stdin < /proc/self/cmdline",
    ],
)
def test_tools_see_the_program(compare, script):
    compare(["sh", "-c", script])


@pytest.mark.parametrize("option", ["-q", "-x", "-X", "-XX"])
def test_pmap_lists_the_programs_files(run, run_ratel, option):
    def files(result):
        assert (result.status, result.stderr) == (0, "")
        rows = re.findall(r"^ *[0-9a-f]{8,} .* ([a-z][-\w.]+)$", result.stdout, re.MULTILINE)
        return sorted(name for name in rows if len(name) > 2)

    command = ["sh", "-c", f"exec pmap {option} $$"]
    native = files(run(command))
    assert "libc.so.6" in native
    assert files(run_ratel(command)) == native


def test_the_auxiliary_vector_lacks_nothing(run, run_ratel):
    def keys(runner):
        shown = runner(["env", "LD_SHOW_AUXV=1", "/bin/true"]).stdout
        return {line.split(":")[0] for line in shown.splitlines()}

    native = keys(run)
    assert "AT_ENTRY" in native
    assert native - keys(run_ratel) == set()


@pytest.mark.parametrize("name", ["mem", "pagemap"])
@pytest.mark.parametrize(
    "script",
    [
        "exec cat /proc/self/{}",
        "cd /proc/self && exec cat {}",
        "ln -s /proc/thread-self/{} link && exec cat link",
    ],
)
def test_the_hosts_memory_is_refused(run_ratel, name, script):
    result = run_ratel(["sh", "-c", script.format(name)])
    assert (result.status, result.stdout) == (1, "")
    assert "Permission denied" in result.stderr
    assert result.stats["unsupported"]["/proc/PID/mem and pagemap"] == 1


OPEN_AND_READ = """
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    char byte;
    int directory = open("/dev", O_PATH), fd = -1;
    for (int left = atoi(argv[argc - 2]); left > 0; left--)
        fd = openat(directory, argv[1], O_RDONLY);
    for (int left = atoi(argv[argc - 1]); left > 0; left--)
        if (read(fd, &byte, 1) != 1)
            return 1;
    return 0;
}
"""


@pytest.fixture
def ocalls(compile_c, run_ratel):
    def ocalls(path, opens, reads):
        result = run_ratel([compile_c(OPEN_AND_READ), path, opens, reads])
        assert result.status == 0
        return result.stats["ocalls"]

    return ocalls


def test_an_ordinary_open_is_one_ocall(ocalls):
    assert 400 < ocalls("zero", 501, 1) - ocalls("zero", 1, 1) < 600


@pytest.mark.parametrize("path", ["urandom", "../dev/./random", "{}/link"])
def test_random_bytes_never_come_from_the_host(ocalls, tmp_path, path):
    (tmp_path / "link").symlink_to("/dev/urandom")
    assert ocalls("zero", 1, 2000) - ocalls(path.format(tmp_path), 1, 2000) > 1800


def test_closing_every_descriptor_leaves_the_trace_and_the_statistics(compile_c, run_ratel):
    source = """
    #include <unistd.h>
    int main(void) { close_range(0, ~0U, 0); return getppid() ? 3 : 4; }
    """
    result = run_ratel([compile_c(source)], ["--strace"])
    assert result.status == 3
    assert "getppid()" in result.stderr
    assert result.stats["syscalls"]["getppid"] == 1


@pytest.mark.parametrize("flags", ["-static", "-no-pie"])
def test_addresses_are_right_wherever_the_program_is_linked(compile_c, compare, flags):
    compare([compile_c(PROGRAMS / "self_memory.c", flags)])


@pytest.mark.parametrize(
    "look",
    [
        "ps -o args= -p $$",
        "cat /proc/$$/cmdline /proc/$$/environ",
        "readlink /proc/$$/exe",
    ],
)
def test_another_process_sees_the_program(look, compare):
    assert compare(["sh", "-c", 'exec sh -c "$1; true" second', "first", look]).stdout
