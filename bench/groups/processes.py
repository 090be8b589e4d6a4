"""What it costs to keep from the host what a run's processes share."""

from collections.abc import Callable

from groups import servers
from groups.manifests import either, signed
from groups.operations import KIB, in_units
from measuring import Launcher, Measure, Program, repeated, whole_run
from results import WITH, WITHOUT
from rounds import Row
from scratch import Scratch

MEMORY, PIPES = "Private shared memory", "Private pipes"
ALONE = "1,000 stores by its only user, against unshared memory"
HANDOVER = "a contended page changes hands"
NGINX = "nginx with two workers and a shared zone"
START = "start of `/bin/true`"
MILLISECONDS = 300


def in_two_images(
    ratel: str, without: tuple[str, str], with_it: tuple[str, str], weight: int = 1
) -> Callable[[Scratch], Measure]:
    """Each has a line for its manifest, and the arguments of `workloads/sharing.c`."""

    def prepare(scratch: Scratch) -> Measure:
        def measure(line: str, words: str) -> Measure:
            image = signed(scratch, ratel, scratch.compiled("sharing"), line)
            return repeated(scratch, [image, *words.split()], MILLISECONDS, weight)

        return either({WITHOUT: measure(*without), WITH: measure(*with_it)})

    return prepare


def rows(ratel: Launcher) -> list[Row]:
    command, public = ratel.prefix[0], "shared_memory = 'public'"
    images = [Launcher(name, ratel.prefix, has_stats=True) for name in (WITHOUT, WITH)]
    plain = [
        Launcher(name, (*ratel.prefix, f"--shared-memory={mode}"), has_stats=True)
        for name, mode in [(WITHOUT, "public"), (WITH, "private")]
    ]
    alone = in_two_images(command, ("", "alone 0"), ("", "alone 1"))
    turns = in_two_images(command, (public, "turns"), ("", "turns"), weight=2)

    def pipe(size: int) -> Row:
        words = f"pipe {size}"
        prepare = in_two_images(command, ("encrypt_pipes = false", words), ("", words))
        return Row(f"{PIPES}: {in_units(size)} there and back", "µs", prepare, 1, images)

    return [
        Row(f"{MEMORY}: {ALONE}", "µs", alone, 1, images),
        Row(f"{MEMORY}: {HANDOVER}", "µs", turns, 1, images),
        Row(f"{MEMORY}: {NGINX}", "requests/s", servers.nginx_with_workers, 1, plain),
        Row(f"{MEMORY}: {START}", "ms", lambda it: whole_run(it, Program(["/bin/true"])), 5, plain),
        pipe(1),
        pipe(64 * KIB),
    ]
