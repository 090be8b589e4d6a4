"""Servers on loopback, which share the cores with `workloads/load.c`."""

import random
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from measuring import Launcher, Measure, Outcome, describe_failure
from results import Sample
from rounds import Row
from scratch import WORKLOADS, Command, RunFailed, Scratch, installed, output_of

PATIENCE_SECONDS = 30
WARM_MILLISECONDS, MILLISECONDS = 600, 800
KEYS, READS_FOR_A_WRITE = 400, 9

# A request, and how its reply begins and ends.
Exchange = tuple[str, str, str]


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


def under_load(
    scratch: Scratch, server: Callable[[int], Command], script: list[Exchange]
) -> Measure:
    client = scratch.compiled("load")
    durations = [
        f"{full * max(scratch.scale, 0.25):g}" for full in (WARM_MILLISECONDS, MILLISECONDS)
    ]

    exchanges = scratch.file("script", "".join(f"{a}\0{b}\0{c}\0" for a, b, c in script).encode())

    def serve(launcher: Launcher, *milliseconds: str) -> tuple[Sample, float]:
        """The counts are those of the server's whole life. Also gives all its requests."""
        port, stats = free_port(), scratch.directory / "server.json"
        stats.unlink(missing_ok=True)
        with running(scratch, launcher.command(server(port), stats), port) as pid:
            report = output_of(client, str(port), exchanges, *milliseconds)
            peaks = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        if not peaks:
            raise RunFailed("it ended before SIGTERM")
        seconds, requests, all_requests = map(float, report.split())
        return Sample(seconds, requests, int(peaks[0]) / 1024, launcher.counts(stats)), all_requests

    @cache
    def overhead(launcher: Launcher) -> tuple[Sample, float]:
        return serve(launcher, "0", "0")

    def measure(launcher: Launcher) -> Outcome:
        sample, all_requests = serve(launcher, *durations)
        if not sample.operations:
            raise RunFailed("it answered nothing in the timed part")
        if sample.counts:
            idle, idle_requests = overhead(launcher)
            assert idle.counts, "the launcher is the same"
            share = sample.operations / (all_requests - idle_requests)
            sample = replace(sample, counts=sample.counts.less(idle.counts).times(share))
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


def memcached(scratch: Scratch) -> Measure:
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
    return under_load(scratch, lambda port: [*command, f"--port={port}"], script)


def redis(scratch: Scratch) -> Measure:
    def bulk(*words: str) -> str:
        return "".join(f"${len(word)}\r\n{word}\r\n" for word in words)

    script = cache_script(
        lambda key, value: (f"*3\r\n{bulk('SET', key, value)}", "+OK\r\n", ""),
        lambda key, value: (f"*2\r\n{bulk('GET', key)}", bulk(value), ""),
    )
    command = [installed("redis-server"), "--bind", "127.0.0.1", "--save", ""]
    return under_load(scratch, lambda port: [*command, "--port", str(port)], script)


def nginx(scratch: Scratch, name: str = "nginx.conf") -> Measure:
    page = random.Random(1).randbytes(512).hex()
    scratch.file("index.html", page.encode())

    def command(port: int) -> Command:
        settings = (WORKLOADS / name).read_bytes().replace(b"PORT", b"%d" % port)
        options = ["-p", str(scratch.directory), "-c", scratch.file("nginx.conf", settings)]
        return [installed("nginx"), *options, "-e", "stderr"]

    request = "GET /index.html HTTP/1.1\r\nHost: localhost\r\n\r\n"
    return under_load(scratch, command, [(request, "HTTP/1.1 200 OK\r\n", f"\r\n\r\n{page}")])


def nginx_with_workers(scratch: Scratch) -> Measure:
    return nginx(scratch, "nginx-workers.conf")


ROWS = [
    Row("memcached", "requests/s", memcached),
    Row("Redis", "requests/s", redis),
    Row("nginx", "requests/s", nginx),
]
