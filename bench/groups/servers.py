"""Servers on loopback, under the load of `workloads/load.c`."""

import os
import random
import re
import resource
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from figures import PER_CPU_SECOND
from images import as_debug_image, make_image
from measuring import Launcher, Measure, Outcome, describe_failure
from results import NATIVE, SIGNED, Sample
from rounds import Row
from scratch import WORKLOADS, Command, RunFailed, Scratch, installed, output_of

PATIENCE_SECONDS = 30
TLS_KEY = "tls.pem"
KEYS, READS_FOR_A_WRITE = 400, 9

# A request, and how its reply begins and ends.
Exchange = tuple[str, str, str]


@dataclass(frozen=True)
class Server:
    command: Command
    port: int
    script: list[Exchange]
    has_tls: bool = False


@dataclass(frozen=True)
class Load:
    """`share` is of the native server's top rate. With `is_pinned`, the server has only one core.
    With `init_options`, every launcher runs an image that has been made with those."""

    connections: int = 16
    share: float = 1
    warm_milliseconds: float = 700
    milliseconds: float = 10_000
    is_pinned: bool = True
    init_options: tuple[str, ...] | None = None


# For the rows that compare two settings of Ratel's in many short rounds.
BRIEF = Load(warm_milliseconds=600, milliseconds=800, is_pinned=False)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(scratch: Scratch, command: Command, port: int) -> Iterator[int]:
    """Gives the server's pid once it listens."""
    log = scratch.directory / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=scratch.directory
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_listening(port):
            if server.poll() is not None:
                raise RunFailed(
                    describe_failure(server.returncode, log.read_text(errors="replace"))
                )
            if time.monotonic() > deadline:
                raise RunFailed(f"not listening after {PATIENCE_SECONDS} s")
            time.sleep(0.01)
        yield server.pid
        server.terminate()
        server.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise RunFailed("it did not end at SIGTERM") from error
    finally:
        server.kill()
        server.wait()


def on_core(load: Load, index: int) -> Command:
    core = sorted(os.sched_getaffinity(0))[index]
    return ["taskset", "--cpu-list", str(core)] if load.is_pinned else []


def apply_load(
    scratch: Scratch, server: Server, pid: int, load: Load, rate: float = 0
) -> list[float]:
    """Gives what the client prints."""
    text = "".join(f"{a}\0{b}\0{c}\0" for a, b, c in server.script)
    times = (
        full * max(scratch.scale, 0.25) for full in (load.warm_milliseconds, load.milliseconds)
    )
    settings = [*times, load.connections, rate, int(server.has_tls), pid]
    client = [scratch.compiled("load", libraries="-lssl"), str(server.port)]
    client += [scratch.file("script", text.encode()), *map(str, settings)]
    return [*map(float, output_of(*on_core(load, -1), *client).split())]


def signed(scratch: Scratch, server: Server, load: Load, ratel: str) -> tuple[str, str]:
    """Gives the image, and a debug image of the same manifest, since only that gives counts."""

    def watch(init: Command) -> None:
        with running(scratch, init, server.port) as pid:
            apply_load(scratch, server, pid, replace(BRIEF, milliseconds=0))

    options = [*(load.init_options or []), *(["--trust", TLS_KEY] if server.has_tls else [])]
    arguments = [*options, "--", *server.command]
    image = make_image(scratch, ratel, arguments, scratch.directory, os.environ, watch)
    return image, as_debug_image(scratch, ratel, image)


def under_load(make: Callable[[Scratch], Server], load: Load, scratch: Scratch) -> Measure:
    server = make(scratch)
    images = cache(partial(signed, scratch, server, load))
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(20_000, most_descriptors), most_descriptors))

    def serve(launcher: Launcher, load: Load, rate: float = 0) -> tuple[Sample, float]:
        """The counts are those of the server's whole life. Also gives all its requests."""
        stats, program = scratch.directory / "server.json", server.command
        stats.unlink(missing_ok=True)
        if launcher.name == SIGNED or load.init_options is not None:
            program = [images(launcher.prefix[0])[launcher.has_stats]]
        command = [*on_core(load, 0), *launcher.command(program, stats)]
        with running(scratch, command, server.port) as pid:
            seconds, requests, all_requests, cpu, latency = apply_load(
                scratch, server, pid, load, rate
            )
            peaks = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        if not peaks:
            raise RunFailed("it ended before SIGTERM")
        counts = launcher.counts(stats)
        return Sample(seconds, requests, int(peaks[0]) / 1024, counts, cpu, latency), all_requests

    @cache
    def overhead(launcher: Launcher) -> tuple[Sample, float]:
        return serve(launcher, replace(load, warm_milliseconds=0, milliseconds=0))

    @cache
    def fixed_rate() -> float:
        top, _ = serve(Launcher(NATIVE), replace(load, milliseconds=1000))
        return load.share * top.operations / top.seconds

    def count(launcher: Launcher, load: Load) -> Sample:
        sample, all_requests = serve(launcher, load, fixed_rate() if load.share < 1 else 0)
        if not sample.operations:
            raise RunFailed("it answered nothing in the timed part")
        if sample.counts:
            idle, idle_requests = overhead(launcher)
            assert idle.counts, "the launcher is the same"
            share = sample.operations / (all_requests - idle_requests)
            sample = replace(sample, counts=sample.counts.less(idle.counts).times(share))
        return sample

    def measure(launcher: Launcher) -> Outcome:
        sample = count(launcher, load)
        if launcher.name == SIGNED:
            short = count(replace(launcher, has_stats=True), replace(load, milliseconds=2000))
            assert short.counts, "it has statistics"
            sample = replace(
                sample, counts=short.counts.times(sample.operations / short.operations)
            )
        # The client has checked each reply.
        return Outcome(sample, b"")

    return measure


def cache_script(
    write: Callable[[str, str], Exchange], read: Callable[[str, str], Exchange]
) -> list[Exchange]:
    chance, stored, script = random.Random(1), [], []
    for index in range(KEYS):
        stored.append((f"key:{index}", chance.randbytes(50).hex()))
        script.append(write(*stored[-1]))
        script += [read(*item) for item in chance.choices(stored, k=READS_FOR_A_WRITE)]
    return script


def memcached(_: Scratch) -> Server:
    script = cache_script(
        lambda key, value: (f"set {key} 0 0 {len(value)}\r\n{value}\r\n", "STORED\r\n", ""),
        lambda key, value: (
            f"get {key}\r\n",
            f"VALUE {key} 0 {len(value)}\r\n{value}\r\nEND\r\n",
            "",
        ),
    )
    # It refuses to run as root unless told to, and ignores the option otherwise.
    command = [installed("memcached"), "--user=root", "--listen=127.0.0.1"]
    port = free_port()
    return Server([*command, "--conn-limit=2000", f"--port={port}"], port, script)


def redis(_: Scratch) -> Server:
    def bulk(*words: str) -> str:
        return "".join(f"${len(word)}\r\n{word}\r\n" for word in words)

    script = cache_script(
        lambda key, value: (f"*3\r\n{bulk('SET', key, value)}", "+OK\r\n", ""),
        lambda key, value: (f"*2\r\n{bulk('GET', key)}", bulk(value), ""),
    )
    command = [installed("redis-server"), "--bind", "127.0.0.1", "--save", ""]
    port = free_port()
    return Server([*command, "--port", str(port)], port, script)


def web_page(scratch: Scratch) -> tuple[str, list[Exchange]]:
    """Gives its file, and the script that asks for it."""
    page = random.Random(1).randbytes(512).hex()
    request = "GET /index.html HTTP/1.1\r\nHost: localhost\r\n\r\n"
    script = [(request, "HTTP/1.1 200 OK\r\n", f"\r\n\r\n{page}")]
    return scratch.file("index.html", page.encode()), script


def nginx(scratch: Scratch, name: str = "nginx.conf", has_tls: bool = False) -> Server:
    port, (_, script) = free_port(), web_page(scratch)
    listening = str(port)
    if has_tls:
        key = scratch.directory / TLS_KEY
        curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        output_of("openssl", "req", "-x509", *curve, "-subj", "/CN=a", "-keyout", key, "-out", key)
        listening += f" ssl; ssl_certificate {key.name}; ssl_certificate_key {key.name}"
    settings = (WORKLOADS / name).read_bytes().replace(b"PORT", listening.encode())
    options = ["-p", str(scratch.directory), "-c", scratch.file("nginx.conf", settings)]
    return Server([installed("nginx"), *options, "-e", "stderr"], port, script, has_tls)


def web_server(scratch: Scratch, *command: str) -> Server:
    port, (page, script) = free_port(), web_page(scratch)
    return Server([*command, str(port), page], port, script)


def go(scratch: Scratch) -> Server:
    program = scratch.directory / "go-server"
    if not program.exists():
        output_of(installed("go"), "build", "-o", program, WORKLOADS / "http.go")
    return web_server(scratch, str(program))


def node(scratch: Scratch) -> Server:
    return web_server(scratch, installed("node"), str(WORKLOADS / "http.js"))


def signed_nginx(*init_options: str) -> Row:
    load = replace(BRIEF, init_options=init_options)
    return Row(SIGNED_NGINX, "µs", partial(under_load, nginx, load))


SIGNED_NGINX = "nginx, signed: a request"
brief_nginx = partial(under_load, nginx, BRIEF)
nginx_with_workers = partial(under_load, partial(nginx, name="nginx-workers.conf"), BRIEF)

# With the share of the native rate that each is to reach.
SERVERS: dict[str, tuple[Callable[[Scratch], Server], float]] = {
    "memcached": (memcached, 0.75),
    "Redis": (redis, 0.75),
    "nginx": (nginx, 0.65),
    "nginx with TLS": (partial(nginx, has_tls=True), 0.75),
    "Go": (go, 0.7),
    "Node": (node, 0.7),
}
ALONE, FEW, MANY, HALF = "1 connection", "16 connections", "1,000 connections", "half load"
LOADS = {ALONE: Load(1), FEW: Load(16), MANY: Load(1000), HALF: Load(16, share=0.5)}

ROWS = [
    Row(
        f"{name}, {words}",
        PER_CPU_SECOND,
        partial(under_load, make, load),
        has_dynamorio=words == FEW,
    )
    for name, (make, _) in SERVERS.items()
    for words, load in LOADS.items()
]
