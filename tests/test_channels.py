"""Channels between signed programs, and the pipes within one."""

import select
import socket
import threading

import pytest

import harness
import signing

SERVER = """
    import socket
    server = socket.create_server("talk", family=socket.AF_UNIX)
    print("ready")
    connection = server.accept()[0]
    while (data := attempt(connection.recv, 70000)) and not isinstance(data, str):
        print(len(data) > 20 or data.decode())
        attempt(connection.sendall, data)
    print(data or "end")
"""
CLIENT = """
    import socket
    def talk():
        client = socket.socket(socket.AF_UNIX)
        client.connect("talk")
        for word in (b"pay 10", b"pay 20"):
            client.sendall(word)
            print(client.recv(99).decode() or "nothing")
    print(attempt(talk))
"""
REPORT_SIZE, RECORD_SIZE = 432, 50
OFF = {"RATEL_TEST_DISABLE": "stream-cipher,peer-check"}


@pytest.fixture
def pair(project, ratel_test_build):
    """Signs server.img and client.img. The client's socket is the host's `front`."""

    def sign(client_names=None, server_names=None, env=None, front="talk"):
        if env:
            project.ratel = ratel_test_build
        signer = project.sign("client.img")["mrsigner"]
        names = server_names or {"mrsigner": signer, "product_id": 2, "min_version": 1}
        server = project.sign("server.img", env, channels=[{"path": "talk"} | names])
        channel = {"path": "talk", "host": front} | (
            client_names or {"mrenclave": server["mrenclave"]}
        )
        project.sign("client.img", env, channels=[channel], product_id=2, security_version=1)
        started.append(project.start([project.ratel, "run", "server.img", *project.script(SERVER)]))
        assert started[-1].stdout.readline() == "ready\n"
        return started[-1]

    started = []
    yield sign
    for server in started:
        with server:
            server.kill()


def relay(project, change):
    """A host in the middle. `change` gets the number of each piece that the client sends."""
    listener, seen = socket.create_server(str(project / "front"), family=socket.AF_UNIX), []

    def serve():
        with listener, listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
            server.connect(str(project / "talk"))
            while True:
                side = select.select([client, server], [], [])[0][0]
                try:
                    if not (data := side.recv(1 << 16)):
                        return
                    if side is client:
                        seen.append(data)
                        server.sendall(change(data, seen))
                    else:
                        client.sendall(data)
                except OSError:
                    return

    threading.Thread(target=serve, daemon=True).start()
    return seen


def test_named_programs_talk_and_the_host_sees_nothing(project, pair):
    server, seen = pair(front="front"), relay(project, lambda data, _: data)
    assert project.output(CLIENT, image="client.img") == "pay 10\npay 20\nNone\n"
    assert server.communicate() == ("pay 10\npay 20\nend\n", "")
    assert b"pay" not in b"".join(seen)
    assert is_second_word(seen[:3]) or is_second_word(seen[:4]), list(map(len, seen))


def is_second_word(seen):
    return [len(piece) % REPORT_SIZE for piece in seen[-2:]] == [RECORD_SIZE] * 2


CHANGES = {
    "alter": (
        lambda data, seen: (
            data[:16] + bytes([data[16] ^ 11]) + data[17:] if is_second_word(seen) else data
        ),
        "pay 90",
    ),
    "replay": (
        lambda data, seen: seen[-2][-RECORD_SIZE:] if is_second_word(seen) else data,
        "pay 10",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("env", [None, OFF], ids=["defended", "undefended"])
def test_a_host_that_changes_bytes_breaks_the_connection(project, pair, change, env):
    server = pair(front="front", env=env)
    relay(project, CHANGES[change][0])
    project.run(CLIENT, image="client.img")
    output, errors = server.communicate()
    assert output == (f"pay 10\n{CHANGES[change][1]}\nend\n" if env else "pay 10\nECONNRESET\n")
    assert ("the host has changed its bytes" in errors) == (not env)


@pytest.mark.parametrize("wrong", ["server", "client-product", "client-version"])
@pytest.mark.parametrize("env", [None, OFF], ids=["defended", "undefended"])
@pytest.mark.by_default(
    "defended-server", "undefended-server", "defended-client-product", "defended-client-version"
)
def test_a_wrong_peer_is_refused(project, pair, wrong, env):
    signer = {"mrsigner": project.sign()["mrsigner"], "product_id": 2}
    names = {
        "server": {"client_names": {"mrenclave": "11" * 32}},
        "client-product": {"server_names": signer | {"product_id": 3}},
        "client-version": {"server_names": signer | {"min_version": 2}},
    }
    server = pair(**names[wrong], env=env)
    result = project.run(CLIENT, image="client.img")
    server.kill()
    assert ("pay 10" in result.stdout) == ("pay 10" in server.stdout.read()) == bool(env)
    assert env or "no channel at" in result.stderr + server.stderr.read()


def test_a_server_outlasts_a_stranger_and_a_large_transfer_arrives_whole(project, pair):
    server = pair()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(str(project / "talk"))
        stranger.sendall(bytes(2000))
        threading.Thread(target=server.stdout.read, daemon=True).start()
        script = """
            import random, socket, threading
            client, data = socket.socket(socket.AF_UNIX), random.randbytes(5_000_001)
            client.connect("talk")
            threading.Thread(target=client.sendall, args=[data]).start()
            print(client.recv(len(data), socket.MSG_WAITALL) == data)
        """
        assert project.output(script, image="client.img") == "True\n"


def test_a_silent_stranger_keeps_no_client_waiting(project, pair):
    server = pair()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(str(project / "talk"))
        assert project.output(CLIENT, image="client.img") == "pay 10\npay 20\nNone\n"
        # Had the server waited for it, it would have said that there is no channel.
        assert server.communicate()[1] == ""


def test_a_peer_with_another_handshake_is_told_to_sign_both_again(project, pair):
    server = pair()
    with socket.socket(socket.AF_UNIX) as other:
        other.connect(str(project / "talk"))
        # The first release starts with a report and a public key.
        other.sendall(bytes(REPORT_SIZE + 32))
        assert "no channel at" in server.stderr.readline()
    assert "sign both ends again together" in server.stderr.readline()


def test_a_channel_that_the_host_cuts_does_not_seem_to_have_ended(project, pair):
    server = pair(front="front")
    relay(project, lambda data, seen: b"" if len(data) < RECORD_SIZE else data)
    project.run(CLIENT, image="client.img")
    assert server.communicate()[0] == "pay 10\npay 20\nECONNRESET\n"


def test_a_channel_must_name_its_peer(project):
    project.write_manifest(channels=[{"path": "talk", "mrsigner": "11" * 32}])
    assert "with its `product_id`" in project.command("measure").stderr


PIPES = """
    import fcntl, hashlib, random, select, signal, socket, subprocess, time
    def child(work):
        if not os.fork():
            work()
            os._exit(0)
    def in_pieces(reader, writer):
        data = random.Random(1).randbytes(700_001)
        child(lambda: open(writer, "wb", closefd=False).write(data) and None)
        os.close(writer)
        sizes, got = random.Random(2), b""
        while piece := os.read(reader, sizes.choice([1, 100, 4096, 70000])):
            got += piece
        print(data.startswith(got), len(got) > 690_000, os.wait()[1])
    in_pieces(*os.pipe())
    in_pieces(*(end.detach() for end in socket.socketpair()))

    reader, writer = os.pipe()
    os.write(writer, b"tokens")
    child(lambda: print(os.read(reader, 2)))
    os.wait()
    print(select.select([reader], [], [], 0)[0] == [reader],
          fcntl.ioctl(reader, 0x541B, b"    "), os.read(reader, 9))
    for letter in b"abc":
        child(lambda: [os.write(writer, bytes([letter]) * 999 + b"\\n") for _ in range(200)])
    lines = open(reader, "rb", closefd=False)
    print(sorted({len(set(lines.readline())) for _ in range(600)}),
          [os.wait()[1] for _ in range(3)])

    def alarm(*_):
        raise OSError(errno.ETIME, "")
    signal.signal(signal.SIGALRM, alarm)
    signal.setitimer(0, 0.05)
    print(attempt(os.read, reader, 1))
    os.set_blocking(reader, False), os.set_blocking(writer, False)
    print(attempt(os.read, reader, 1),
          [attempt(os.write, writer, bytes(60000)) for _ in range(9)][-1])
    os.close(reader)
    print(attempt(os.write, writer, b"x"), attempt(os.lseek, writer, 0, 0))

    one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
    one.send(b"first"), one.sendmsg([b"sec", b"ond"]), one.send(b"third")
    print(other.recv(2), other.recv(9, socket.MSG_PEEK), other.recvmsg(3), other.recv(9))
    one, other = socket.socketpair()
    other.settimeout(0.01)
    print(attempt(lambda: other.recv(1) if select.select([other], [], [], 0)[0] else None),
          one.shutdown(1), other.recv(1))
    print(subprocess.run("cat | head -c 4", shell=True, input=b"abcdef",
                         stdout=subprocess.PIPE).stdout)
"""


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["plain", "jail"])
def test_encrypted_pipes_behave_as_linuxs(project, options):
    project.sign()
    native = project.run_anything([signing.PYTHON, *project.script(PIPES)])
    assert native.status == 0, native
    assert project.output(PIPES, options=options) == native.stdout


@pytest.mark.parametrize("encrypts", [True, False])
@pytest.mark.parametrize(
    "make", ["os.pipe()", "[it.detach() for it in socket.socketpair()]"], ids=["pipe", "pair"]
)
@pytest.mark.by_default("pipe-True", "pipe-False", "pair-True")
def test_the_host_cannot_read_what_goes_to_a_child(project, ratel_test_build, make, encrypts):
    project.ratel = ratel_test_build
    project.sign(encrypt_pipes=encrypts)
    script = f"""
        import socket
        reader, writer = {make}
        os.write(writer, b"drowssap-7xq"[::-1]) if os.fork() else os._exit(len(os.read(reader, 99)))
        print(os.wait()[1] >> 8)
    """
    result = project.run(script, env={"RATEL_TEST_HOST": "seek=" + b"qx7-password".hex()})
    assert (result.stdout, "found the secret" in result.stderr) == ("12\n", not encrypts)


@pytest.mark.parametrize("encrypts", [True, False])
def test_the_host_cannot_write_into_a_pipe(project, encrypts):
    project.sign(encrypt_pipes=encrypts)
    script = """
        reader, writer = os.pipe()
        print(writer), input(), os.write(writer, b"truth"), print(os.read(reader, 5))
    """
    with project.start([project.ratel, "run", "app.img", *project.script(script)]) as process:
        with open(f"/proc/{process.pid}/fd/{int(process.stdout.readline())}", "wb") as pipe:
            pipe.write(b"forge" + bytes(50))
        assert process.communicate("\n")[0] == ("b'truth'\n" if encrypts else "b'forge'\n")


def test_any_descriptor_passes_under_the_manifest_of_init(project):
    script = """
        import socket
        one, other = socket.socketpair()
        if not os.fork():
            fds = socket.recv_fds(other, 1, 3)[1]
            os._exit(print([os.read(fd, 9) for fd in fds], flush=True) or 0)
        (reader, writer), file, memory = os.pipe(), open("/tmp/passed", "w+"), os.memfd_create("")
        os.write(writer, b"pipe"), os.pwrite(file.fileno(), b"file", 0)
        os.pwrite(memory, b"memfd", 0)
        socket.send_fds(one, [b"x"], [reader, file.fileno(), memory])
        os.wait(), os.unlink(file.name)
    """
    result, manifest = project.init(script)
    assert "encrypt_pipes" not in manifest
    assert project.signed_output() == result.stdout == "[b'pipe', b'file', b'memfd']\n"


@pytest.mark.simulator
def test_the_example_of_two_enclaves(ratel, environment, tmp_path):
    script = harness.ROOT / "examples" / "metered-service" / "run.sh"
    result = harness.execute([script, tmp_path / "work"], environment | {"RATEL": str(ratel)})
    assert result.status == 0, result
    for line in [
        "stock runtime     yes",
        "total 42",
        "deny EACCES: connect",
        "genuine and whole",
        "complete         yes",
    ]:
        assert line in result.stdout
