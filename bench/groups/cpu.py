"""Debian's programs on long runs, each with one busy thread."""

from collections.abc import Callable
from dataclasses import replace

from corpus import corpus
from images import signing_key
from measuring import Measure, Program, whole_run
from rounds import Row
from scratch import WORKLOADS, Command, Scratch, installed, output_of

COMPILE = "C++ compile"
# With speculative store bypass disabled, a program takes up to twice as long.
SCALE_WITHOUT_BYPASS = 0.25

# The sizes give each about 10 s natively.


def bzip2(scratch: Scratch) -> Command:
    return [
        installed("bzip2"),
        "--stdout",
        scratch.file("for-bzip2", corpus(scratch.scaled(150) << 20)),
    ]


def xz(scratch: Scratch) -> Command:
    data = scratch.file("for-xz", corpus(scratch.scaled(21_000) << 10))
    return [installed("xz"), "--threads=1", "--stdout", data]


def script(interpreter: str, name: str, rounds: int) -> Callable[[Scratch], Command]:
    return lambda scratch: [
        installed(interpreter),
        str(WORKLOADS / name),
        str(scratch.scaled(rounds)),
    ]


def sqlite(scratch: Scratch) -> Command:
    queries = scratch.file(
        "queries.sql", (WORKLOADS / "queries.sql").read_bytes() * scratch.scaled(46)
    )
    return [installed("sqlite3"), "-bail", ":memory:", f".read '{queries}'"]


def gnugo(scratch: Scratch) -> Command:
    moves = "".join(f"genmove {'bw'[move % 2]}\n" for move in range(scratch.scaled(57)))
    game = scratch.file("game.gtp", f"{moves}showboard\nquit\n".encode())
    return [installed("gnugo"), "--mode", "gtp", "--seed", "1", "--gtp-input", game]


def x264(scratch: Scratch) -> Command:
    film = scratch.file("film.y4m", output_of(scratch.compiled("video"), str(scratch.scaled(520))))
    options = ["--quiet", "--no-progress", "--threads", "1", "--preset", "slower"]
    return [installed("x264"), *options, "--output", "-", film]


def povray(scratch: Scratch) -> Measure:
    # It reads only what is near its working directory. A BMP file, unlike a PNG, has no date.
    scratch.file("scene.pov", (WORKLOADS / "scene.pov").read_bytes())
    height = max(3, round(300 * scratch.scale**0.5))
    picture = [f"+W{height * 4 // 3}", f"+H{height}", "+A", "-J", "+FB", "+Oscene.bmp"]
    command = [installed("povray"), "+Iscene.pov", *picture, "+WT1", "-D", "-V"]
    outputs = [scratch.directory / "scene.bmp"]
    # At exit, plain DynamoRIO waits for ever for povray's thread in `sigwait`.
    return whole_run(scratch, Program(command, outputs=outputs, final_message=b"POV-Ray finished"))


def compiler(scratch: Scratch) -> Command:
    """The compiler proper, so that the counts are not those of the driver that starts it."""
    driver, kinds = installed("g++"), f"-DKINDS={scratch.scaled(19)}"
    source = scratch.file(
        "inventory.ii", output_of(driver, "-E", kinds, WORKLOADS / "inventory.cc")
    )
    proper = output_of(driver, "-print-prog-name=cc1plus").decode().strip()
    return [proper, "-fpreprocessed", "-quiet", "-O2", "-frandom-seed=1", source, "-o", "-"]


def row(name: str, command: Callable[[Scratch], Command]) -> Row:
    return Row(name, "s", lambda scratch: whole_run(scratch, Program(command(scratch))))


def without_bypass(usual: Row) -> Row:
    def prepare(scratch: Scratch) -> Measure:
        own = scratch.directory / "without-bypass"
        own.mkdir(exist_ok=True)
        wrapper = (scratch.compiled("without_bypass"),)
        scratch = Scratch(own, scratch.scale * SCALE_WITHOUT_BYPASS, wrapper)
        scratch.compiled("time_command")
        signing_key(scratch)
        return usual.prepare(scratch)

    return replace(usual, prepare=prepare)


ROWS = [
    row("perl", script("perl", "mixed.pl", 56)),
    row("Python", script("python3", "mixed.py", 150)),
    row("Lua", script("lua5.4", "mixed.lua", 95)),
    row("SQLite, in memory", sqlite),
    row(COMPILE, compiler),
    row("gnugo", gnugo),
    Row("povray", "s", povray),
    row("x264", x264),
    row("xz", xz),
    row("bzip2", bzip2),
]
WITHOUT_BYPASS = [*map(without_bypass, ROWS)]
