"""What it costs that a key server on loopback keeps a volume's root, against a sealed key."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from groups.postgresql import Postgresql
from groups.servers import free_port
from groups.volumes import Prepare
from images import signing_key
from measuring import Launcher, Measure, Outcome
from results import WITH, WITHOUT, Sample
from rounds import Row
from scratch import RunFailed, Scratch, output_of

GROUP = "Key server"
RUNS = 50
PGBENCH = "`pgbench` with 4 clients, against a sealed key"
COMMITS = f"commits from {RUNS} runs, against sealed keys"


class KeyServer:
    def __init__(self, ratel: str, folder: Path) -> None:
        self.ratel, self.file = ratel, folder / "keyserver.toml"
        self.address = f"127.0.0.1:{free_port()}"
        output_of(ratel, "keyserver", "--new", self.file)
        certificate = folder / "keyserver-certificate.pem"
        self.options = [f"--key-server={self.address}", f"--key-server-certificate={certificate}"]

    def release(self, image: str | Path, *options: str) -> None:
        words = ["release", "--allow-simulated", f"--file={self.file}", *options]
        output_of(self.ratel, "keyserver", *words, image)

    @contextmanager
    def running(self) -> Iterator[None]:
        command = [self.ratel, "keyserver", str(self.file), "--listen", self.address]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
            try:
                if server.stderr is None or b"listening" not in server.stderr.readline():
                    raise RunFailed("the key server did not start")
                yield
            finally:
                server.kill()


def pgbench(ratel: str) -> Prepare:
    def prepare(scratch: Scratch) -> Measure:
        database = Postgresql(scratch, ratel)
        server = KeyServer(ratel, database.folder)
        commands = {
            WITHOUT: database.signed("sealed", ""),
            WITH: database.signed("kept", "=key", *server.options),
        }
        server.release(commands[WITH][-1])

        def measure(launcher: Launcher) -> Outcome:
            with server.running():
                return database.pgbench(commands[launcher.name])

        return measure

    return prepare


def commits(ratel: str) -> Prepare:
    def prepare(scratch: Scratch) -> Measure:
        folder, seconds = scratch.directory / "commits", 5 * scratch.scale
        folder.mkdir()
        server, names = KeyServer(ratel, folder), [str(it) for it in range(scratch.scaled(RUNS))]
        program = [scratch.compiled("commits"), "data/file", str(seconds)]
        images = {WITHOUT: folder / "sealed.img", WITH: folder / "kept.img"}
        ways = {WITHOUT: ["--encrypt=data"], WITH: ["--encrypt=data=key", *server.options]}
        for way, image in images.items():
            manifest = image.with_suffix(".toml")
            output_of("env", "-C", folder, ratel, "init", "-o", manifest, *ways[way], *program)
            output_of(ratel, "sign", manifest, "--key", signing_key(scratch), "-o", image)
        server.release(images[WITH], f"--replicas={','.join(names)}")

        def start(way: str, name: str) -> subprocess.Popen[bytes]:
            base = folder / f"{images[way].stem}-{name}"
            base.mkdir(exist_ok=True)
            options = [f"--base={base}", *([f"--replica={name}"] if way == WITH else [])]
            command, pipe = [ratel, "run", *options, str(images[way])], subprocess.PIPE
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

        def measure(launcher: Launcher) -> Outcome:
            with server.running(), ExitStack() as stack:
                runs = [stack.enter_context(start(launcher.name, name)) for name in names]
                outputs = [run.stdout for run in runs if run.stdout]
                if not all(output.readline() for output in outputs):
                    raise RunFailed("a run did not start")
                for pipe in filter(None, (run.stdin for run in runs)):
                    pipe.close()
                return Outcome(Sample(seconds, sum(int(it.read()) for it in outputs)), b"")

        return measure

    return prepare


def rows(ratel: Launcher) -> list[Row]:
    both = [Launcher(name, ratel.prefix, has_stats=True) for name in (WITHOUT, WITH)]
    return [
        Row(f"{GROUP}: {PGBENCH}", "requests/s", pgbench(ratel.prefix[0]), 1, both),
        Row(f"{GROUP}: {COMMITS}", "requests/s", commits(ratel.prefix[0]), 1, both),
    ]
