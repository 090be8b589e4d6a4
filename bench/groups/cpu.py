"""Debian's programs on long runs, each with one busy thread."""

from collections.abc import Callable

from corpus import corpus
from measuring import Measure, Program, whole_run
from rounds import Row
from workshop import WORKLOADS, Command, Workshop, installed, output_of

# The sizes give each a little over 10 s natively, on the machine of docs/reference/performance.md.


def bzip2(shop: Workshop) -> Command:
    return [installed("bzip2"), "--stdout", shop.file("for-bzip2", corpus(shop.scaled(150) << 20))]


def xz(shop: Workshop) -> Command:
    data = shop.file("for-xz", corpus(shop.scaled(21_000) << 10))
    return [installed("xz"), "--threads=1", "--stdout", data]


def script(interpreter: str, name: str, rounds: int) -> Callable[[Workshop], Command]:
    return lambda shop: [installed(interpreter), str(WORKLOADS / name), str(shop.scaled(rounds))]


def sqlite(shop: Workshop) -> Command:
    queries = shop.file("queries.sql", (WORKLOADS / "queries.sql").read_bytes() * shop.scaled(46))
    return [installed("sqlite3"), "-bail", ":memory:", f".read '{queries}'"]


def gnugo(shop: Workshop) -> Command:
    moves = "".join(f"genmove {'bw'[move % 2]}\n" for move in range(shop.scaled(57)))
    game = shop.file("game.gtp", f"{moves}showboard\nquit\n".encode())
    return [installed("gnugo"), "--mode", "gtp", "--seed", "1", "--gtp-input", game]


def x264(shop: Workshop) -> Command:
    film = shop.file("film.y4m", output_of(shop.compiled("video"), str(shop.scaled(520))))
    options = ["--quiet", "--no-progress", "--threads", "1", "--preset", "slower"]
    return [installed("x264"), *options, "--output", "-", film]


def povray(shop: Workshop) -> Measure:
    # It reads only what is near its working directory. A BMP file, unlike a PNG, has no date.
    shop.file("scene.pov", (WORKLOADS / "scene.pov").read_bytes())
    height = max(3, round(300 * shop.scale**0.5))
    picture = [f"+W{height * 4 // 3}", f"+H{height}", "+A", "-J", "+FB", "+Oscene.bmp"]
    command = [installed("povray"), "+Iscene.pov", *picture, "+WT1", "-D", "-V"]
    outputs = [shop.directory / "scene.bmp"]
    # At exit, plain DynamoRIO waits for ever for povray's thread in `sigwait`.
    return whole_run(shop, Program(command, outputs=outputs, last_words=b"POV-Ray finished"))


def compiler(shop: Workshop) -> Command:
    """The compiler proper, so that the counts are not those of the driver that starts it."""
    driver, kinds = installed("g++"), f"-DKINDS={shop.scaled(19)}"
    source = shop.file("inventory.ii", output_of(driver, "-E", kinds, WORKLOADS / "inventory.cc"))
    proper = output_of(driver, "-print-prog-name=cc1plus").decode().strip()
    return [proper, "-fpreprocessed", "-quiet", "-O2", "-frandom-seed=1", source, "-o", "-"]


def row(name: str, command: Callable[[Workshop], Command]) -> Row:
    return Row(name, "s", lambda shop: whole_run(shop, Program(command(shop))))


ROWS = [
    row("perl", script("perl", "mixed.pl", 56)),
    row("Python", script("python3", "mixed.py", 150)),
    row("Lua", script("lua5.4", "mixed.lua", 95)),
    row("SQLite, in memory", sqlite),
    row("C++ compile", compiler),
    row("gnugo", gnugo),
    Row("povray", "s", povray),
    row("x264", x264),
    row("xz", xz),
    row("bzip2", bzip2),
]
