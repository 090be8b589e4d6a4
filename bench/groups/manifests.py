"""What trusted files cost: the same program in two images, with them and without."""

import os
from collections.abc import Callable
from pathlib import Path

from images import signing_key
from measuring import Launcher, Measure, Program, whole_run
from results import WITH, WITHOUT
from rounds import Row
from scratch import Scratch, output_of

TRUSTED = "Trusted files"
LARGE_FILE, MANY_FILES = "start, with one of 1 GiB", "start, with 100,000"
LIBRARIES = ["/etc/ld.so.cache", "/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6"]


def signed(scratch: Scratch, ratel: str, program: str, lines: str, *trusted: str) -> str:
    folder = scratch.directory / f"image-{len(list(scratch.directory.glob('image-*')))}"
    folder.mkdir()
    paths = ", ".join(f"'{path}'" for path in dict.fromkeys([*LIBRARIES, *trusted]))
    manifest, image, key = folder / "ratel.toml", folder / "image", signing_key(scratch)
    manifest.write_text(
        f"program = '{program}'\nhost_arguments = true\ndebug = true\ntrusted = [{paths}]\n{lines}"
    )
    output_of(ratel, "sign", manifest, "--key", key, "-o", image)
    return str(image)


def either(measures: dict[str, Measure]) -> Measure:
    return lambda launcher: measures[launcher.name](launcher)


def one_large_file(scratch: Scratch) -> Path:
    path = Path(scratch.file("large", b""))
    os.truncate(path, scratch.scaled(1 << 30))
    return path


def many_files(scratch: Scratch) -> Path:
    (scratch.directory / "many").mkdir()
    for number in range(scratch.scaled(100_000)):
        path = scratch.file(f"many/{number}", b"%d" % number)
    return Path(path)


def start(ratel: str, make: Callable[[Scratch], Path]) -> Callable[[Scratch], Measure]:
    """Both read the start of one file, which is trusted in one image and plain in the other."""

    def prepare(scratch: Scratch) -> Measure:
        path = make(scratch)
        top = str(path if path.parent == scratch.directory else path.parent)
        images = {
            WITHOUT: signed(scratch, ratel, "/usr/bin/head", f"plain = ['{top}']"),
            WITH: signed(scratch, ratel, "/usr/bin/head", "", top),
        }
        programs = {name: Program([image, "-c9", str(path)]) for name, image in images.items()}
        return either({name: whole_run(scratch, program) for name, program in programs.items()})

    return prepare


def rows(ratel: Launcher) -> list[Row]:
    command = ratel.prefix[0]
    both = [Launcher(name, ratel.prefix, has_stats=True) for name in (WITHOUT, WITH)]
    return [
        Row(f"{TRUSTED}: {LARGE_FILE}", "ms", start(command, one_large_file), 5, both),
        Row(f"{TRUSTED}: {MANY_FILES}", "ms", start(command, many_files), 5, both),
    ]
