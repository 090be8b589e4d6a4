"""Files whose calls need fewer exits: those of the host's that `open` reads ahead, and trusted ones
that are cached inside."""

import json
import os
import random
import time

import pytest

from harness import WORKLOADS

SIZES = {"trusted/small": 100, "trusted/large": 50_000, "trusted/empty": 0}
SIZES |= {"host/deep/large": 30_000, "host/deep/block": 16_384, "host/changing": 20}
LINKS = {"host/link": "deep/block", "host/way": "deep", "trusted/link": "small"}
OTHERS = ["host/way/large", "host/deep/../way/block", "host/absent", "host/changing/below"]
MOUNT_FLAGS = os.ST_RELATIME | os.ST_NOATIME

REPEATS = r"""
    #include <fcntl.h>
    #include <stdlib.h>
    #include <sys/stat.h>
    #include <unistd.h>
    int main(int argc, char **argv) {
        struct stat status;
        char bytes[1 << 16];
        for (int rounds = atoi(argv[2]), fd; rounds--;)
            if (argc > 3 ? stat(argv[1], &status)
                         : (fd = open(argv[1], O_RDONLY)) != 3 || fstat(fd, &status) ||
                           read(fd, bytes, sizeof bytes) != status.st_size || close(fd))
                return 1;
    }"""


def write_files(project):
    project.write({name: random.Random(name).randbytes(size) for name, size in SIZES.items()})
    for name in SIZES:
        # A file whose time of access a read would change is not read ahead.
        os.utime(project / name, (time.time() + 600, 0))


@pytest.fixture
def run_in(project):
    def run_in(way, program, *arguments, options=()):
        write_files(project)
        if way == "native":
            return project.run_anything([program, *arguments])
        if way != "plain" and not (project / "app.img").exists():
            trusted = [str(program), "trusted/"]
            lists = {"trusted": trusted, "plain": ["host/"], "encrypted": ["data"]}
            project.sign(program=str(program), debug=True, **lists)
        options = [*options, "--jail"] if way == "jail" else options
        return project.command(
            "run", *options, program if way == "plain" else "app.img", *arguments
        )

    write_files(project)
    for name, target in LINKS.items():
        (project / name).symlink_to(target)
    return run_in


@pytest.mark.by_default("plain-1", "signed-2")
@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize("way", ["plain", "signed", "jail"])
def test_random_calls_give_what_they_do_on_linux(way, seed, run_in, compile_c):
    *unchanged, changing = SIZES
    files = [*unchanged[:2], *LINKS.keys() - {"host/way"}, *OTHERS, *unchanged[2:], changing]
    command = [compile_c(WORKLOADS / "random_opens.c"), seed, 6000, *files]
    native, inside = run_in("native", *command), run_in(way, *command)
    assert (native.status, inside.status) == (0, 0), inside.stderr
    assert inside.stdout.splitlines() == native.stdout.splitlines()


@pytest.mark.parametrize(
    ("way", "arguments", "exits"),
    [
        ("signed", ["trusted/small"], 0),
        ("signed", ["trusted/large"], 0),
        ("signed", ["trusted/link", "stat"], 0),
        ("signed", ["host/changing"], 1),
        ("signed", ["host/deep/large", "stat"], 1),
        ("jail", ["host/changing"], 1),
        ("plain", ["host/changing"], 1),
    ],
)
def test_exits_for_a_file(way, arguments, exits, run_in, project, compile_c):
    def exits_for(rounds):
        command = [compile_c(REPEATS), arguments[0], rounds, *arguments[1:]]
        assert run_in(way, *command, options=["--stats", "stats.json"]).status == 0
        return json.loads((project / "stats.json").read_text())["exits"]

    if "host" in arguments[0] and not os.statvfs(project.directory).f_flag & MOUNT_FLAGS:
        pytest.skip("every read sets the time of access here")
    assert round((exits_for(2010) - exits_for(10)) / 2000, 1) == exits


@pytest.mark.parametrize("way", ["native", "plain", "signed"])
def test_a_block_never_hides_a_change(way, run_in, compile_c):
    options = ["--shared-memory", "public"] * (way == "plain")
    result = run_in(way, compile_c(WORKLOADS / "changing_file.c"), "host/changing", options=options)
    assert result.stdout.split() == ["pread", "read", "fstat", "signal", "flag", "mapping"]


def test_an_open_sets_no_time_of_access(project, compile_c):
    program = compile_c(r"""
        #include <fcntl.h>
        #include <unistd.h>
        int main(void) {
            char byte;
            return read(open("read", O_RDONLY), &byte, 1) != 1 || open("opened", O_RDONLY) < 0;
        }""")
    project.write({"read": "text", "opened": "text"})
    os.utime(project / "opened", (1, 2))
    assert project.command("run", program).status == 0
    assert (project / "opened").stat().st_atime == 1
