"""Sockets in batches: no program may be able to tell, but by the clock."""

import contextlib
import json
import mmap
import os
import random
import select
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import policies
import socket_peer
from harness import TIMEOUT_SECONDS, WORKLOADS

WAYS = ["plain", "signed", "jail", "confine"]


@pytest.fixture
def commands(ratel, project, require):
    """Gives the start of a command that runs a program in one of the ways."""

    def commands(way, program, *options):
        options = [*options, *{"jail": ["--jail"], "confine": ["--confine"]}.get(way, [])]
        require(options)
        if way == "native":
            return [program]
        if way != "signed":
            return [ratel, "run", *options, program]
        project.sign(program=str(program), trusted=[str(program)], plain=["shared"])
        return [ratel, "run", *options, "app.img"]

    project.write({"shared": bytes(1)})
    return commands


@pytest.fixture
def echo(project, commands, compile_c):
    """Starts the echoing program, and gives it and its connections."""
    with contextlib.ExitStack() as stack:

        def echo(way, *options, connections=4, threads=1):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=999))
            listener.settimeout(TIMEOUT_SECONDS)
            command = commands(way, compile_c(WORKLOADS / "batched_echo.c"), *options)
            words = [*command, listener.getsockname()[1], connections, threads]
            process = stack.enter_context(project.start([*map(str, words)]))
            stack.callback(process.kill)
            links = [stack.enter_context(listener.accept()[0]) for _ in range(connections)]
            for link in links:
                link.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
            return process, links

        yield echo


def is_readable(file, seconds=TIMEOUT_SECONDS):
    return bool(select.select([file], [], [], seconds)[0])


def exchange(links, rounds=50):
    """After this, replies are queued."""
    for _ in range(rounds):
        for link in links:
            link.sendall(b"hello")
        for link in links:
            assert is_readable(link)
            assert link.recv(100) == b"hello"


def finish(process, links):
    for link in links:
        link.close()
    output, messages = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, messages) == (0, "")
    return output


@pytest.mark.by_default("plain-1", "signed-2", "jail-3")
@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize("way", WAYS)
def test_random_calls_give_what_they_do_on_linux(way, seed, project, commands, compile_c):
    def output(way):
        command = commands(way, compile_c(WORKLOADS / "random_socket_calls.c"))
        with socket_peer.listening() as port:
            result = project.run_anything([*command, port, seed, 600])
        assert result.status == 0, result.stderr
        return result.stdout.splitlines()

    native = output("native")
    assert {"EAGAIN", "EPIPE", "ECONNRESET"} <= {word for line in native for word in line.split()}
    assert output(way) == native


@pytest.mark.parametrize("way", ["plain", "jail"])
def test_one_exit_carries_many_calls(way, echo, project):
    def exits(*options):
        process, links = echo(way, "--stats", "stats.json", *options, connections=16)
        exchange(links, 200)
        finish(process, links)
        stats = json.loads((project / "stats.json").read_text())
        assert stats["syscalls"]["sendto"] == 3200
        return stats["exits"]

    # At worst each request comes alone, and so late that its reply is not queued.
    assert exits() < exits("--no-exitless") - 3000


def test_connections_of_a_multipath_listener_are_batched(project, ratel):
    """Go listens in this way, and the connections then have unusual options."""
    try:
        listener = socket.socket(proto=socket.IPPROTO_MPTCP)
    except OSError:
        pytest.skip("this kernel has no MPTCP")
    script = """if True:
        import select, socket, sys
        listener, events = socket.socket(fileno=0), select.epoll()
        links = {link.fileno(): link for link, _ in [listener.accept() for _ in range(16)]}
        for link in links.values():
            link.setblocking(False), events.register(link, select.EPOLLIN)
        while True:
            for fd, _ in events.poll():
                links[fd].send(links[fd].recv(99) or sys.exit())
    """
    with listener, contextlib.ExitStack() as stack:
        listener.bind(("127.0.0.1", 0)), listener.listen()
        # A jail has no helpers, whose calls would count too.
        options = ["--jail", "--stats", project / "stats.json"]
        command = [ratel, "run", *options, "/usr/bin/python3", "-c", script]
        process = stack.enter_context(subprocess.Popen(command, stdin=listener))
        stack.callback(process.kill)
        links = [socket.create_connection(listener.getsockname()) for _ in range(16)]
        exchange(links, 200)
        for link in links:
            link.close()
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert json.loads((project / "stats.json").read_text())["exitless"] > 3000


@pytest.mark.by_default("plain", "jail")
@pytest.mark.parametrize("way", WAYS)
def test_a_reply_goes_out_while_the_program_computes(way, echo):
    for _ in range(3):
        process, links = echo(way)
        exchange(links)
        links[0].sendall(b"C")
        assert is_readable(links[0])
        process.kill()


@pytest.mark.by_default("plain", "signed", "jail")
@pytest.mark.parametrize("way", WAYS)
def test_a_reply_goes_out_before_any_later_effect(way, echo):
    """A write, one by another thread and by a child, `execve`, an exit and a signal."""
    for orders in ["WWWTTTF", "E", "X", "K"]:
        process, links = echo(way)
        for order in orders:
            exchange(links)
            links[0].sendall(order.encode())
            assert is_readable(process.stdout)
            assert links[0].recv(9, socket.MSG_DONTWAIT) == order.encode()
            os.read(process.stdout.fileno(), 1)


@pytest.mark.parametrize("way", ["plain", "signed"])
def test_a_reply_goes_out_before_a_store_that_the_host_can_see(way, echo, project):
    _, links = echo(way)
    exchange(links)
    links[0].sendall(b"M")
    assert links[0].recv(9) == b"M"
    with (project / "shared").open("r+b") as file, mmap.mmap(file.fileno(), 1) as shared:
        for count in range(1, 30):
            exchange(links, 5)
            links[0].sendall(b"S")
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while shared[0] != count:
                assert time.monotonic() < deadline
            assert links[0].recv(9, socket.MSG_DONTWAIT) == b"S"


def test_the_timer_cuts_no_transfer_short(echo):
    process, links = echo("plain")
    for _ in range(5):
        exchange(links)
        links[0].sendall(b"L")
        assert links[0].recv(9) == b"L"
        time.sleep(0.02)
        assert len(process.stdout.read(1 << 18)) == 1 << 18
    assert finish(process, links) == "0 resets\n"


@pytest.mark.parametrize("way", ["native", "plain"])
def test_each_reset_is_reported_once(way, echo):
    process, links = echo(way, connections=300)
    for link in links[2:]:
        exchange(links[:2], 3)
        link.sendall(b"last")
        socket_peer.reset(link)
    assert finish(process, links) == "298 resets\n"


@pytest.mark.parametrize("way", ["native", "plain", "signed"])
def test_unusual_uses_of_busy_connections(way, project, commands, compile_c):
    def serve():
        for _ in range(60):
            link = listener.accept()[0]
            link.sendall(link.recv(1))
            link.sendall(link.recv(1))
            time.sleep(0.0002)
            socket_peer.reset(link)

    command = commands(way, compile_c(WORKLOADS / "batched_corners.c"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(TIMEOUT_SECONDS)
        pool.submit(serve)
        result = project.run_anything([*command, listener.getsockname()[1]])
    assert result.stdout == "0 resets unheard\ntimer 0 gives -1\n0 own sends missed\n"


@pytest.mark.parametrize("rounds", [1, 50])
def test_a_kill_long_after_a_read_resets_nothing(rounds, echo):
    """Linux resets a connection that is closed with unread bytes."""
    process, links = echo("plain")
    exchange(links, rounds)
    time.sleep(0.01 if rounds == 1 else 0)
    links[0].sendall(b"Q")
    time.sleep(0.5)
    process.kill()
    assert links[0].recv(9) == b""


@pytest.mark.by_default("plain", "signed")
@pytest.mark.parametrize("way", WAYS)
def test_threads_that_share_connections_lose_and_repeat_nothing(way, echo):
    process, links = echo(way, connections=8, threads=4)

    def converse(link):
        chance = random.Random(link.fileno())
        for _ in range(400):
            pieces = [chance.randbytes(chance.randrange(1, 900)).lower() for _ in range(3)]
            for piece in pieces:
                link.sendall(piece)
            assert link.recv(len(b"".join(pieces)), socket.MSG_WAITALL) == b"".join(pieces)

    with ThreadPoolExecutor(len(links)) as pool:
        list(pool.map(converse, links))
    assert finish(process, links) == "0 resets\n"


def test_the_trace_and_a_limit_see_each_call(echo, project):
    with (project / "trace").open("w") as trace, ThreadPoolExecutor() as pool:
        process, links = echo("plain", "--strace")
        copied = pool.submit(trace.writelines, process.stderr)
        exchange(links)
        for link in links:
            link.close()
        copied.result()
    lines = (project / "trace").read_text().splitlines()
    assert sum('"hello"' in line for line in lines) == 2 * 50 * len(links)

    policy = policies.write(project / "policy.toml", limits={"written": 500})
    process, links = echo("plain", "--policy", policy)
    exchange(links, 25)
    links[0].sendall(b"hello")
    assert links[0].recv(9) == b""


@pytest.mark.parametrize(
    ("lie", "words"),
    [
        ("queue-inside", "a queue in the enclave"),
        ("many-sockets", "than were read ahead"),
        ("long-peek", "than were read ahead"),
        ("too-long", "longer than its buffer"),
        ("too-short", "cut short"),
        ("negative-size", "an impossible status"),
    ],
)
def test_a_lie_in_a_batch_stops_the_enclave(lie, words, project, compile_c, ratel_test_build):
    project.write({"small": "text"})
    os.utime(project / "small", (time.time() + 60, 0))
    with socket_peer.listening() as port:
        sockets = [compile_c(WORKLOADS / "random_socket_calls.c", "-static"), port, 1, 20]
        program = ["cat", *["small"] * 4] if lie == "negative-size" else sockets
        env = {"RATEL_TEST_HOST": f"read-ahead={lie}"}
        result = project.run_anything([ratel_test_build, "run", *program], env=env)
    assert result.status == 125
    assert words in result.stderr


@pytest.mark.by_default("1", "2")
@pytest.mark.parametrize("seed", range(1, 13))
def test_random_lies_in_batches_never_crash_the_runtime(seed, project, compile_c, ratel_test_build):
    with socket_peer.listening() as port:
        program = [compile_c(WORKLOADS / "random_socket_calls.c", "-static"), port, seed, 60]
        env = {"RATEL_TEST_HOST": f"read-ahead-lies={seed}"}
        result = project.run_anything([ratel_test_build, "run", *program], env=env)
    assert "host: lie" in result.stderr
    assert result.status == 0 or (result.status == 125 and "the host" in result.stderr), result
    assert "bug" not in result.stderr
