"""Stock clients of a server with `ra_tls`: `ratel verify URL` and `ratel connect`."""

import contextlib
import json
import shutil
import socket
import ssl

import pytest

import harness
from signing import PYTHON

pytestmark = pytest.mark.simulator

SERVER = """
    import http.server, ssl
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            print("asked", flush=True)
            self.wfile.write(b"HTTP/1.0 200 OK\\r\\nContent-Length: 5\\r\\n\\r\\nhello")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/run/ratel/certificate.pem", "/run/ratel/key.pem")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    print("up", flush=True)
    server.serve_forever()
"""
REQUESTS = "import requests, sys; print(requests.get(sys.argv[1], verify='root.pem').text, end='')"
GO = """package main
import ("io"; "net/http"; "os")
func main() {
    reply, err := http.Get(os.Args[1])
    if err != nil { panic(err) }
    io.Copy(os.Stdout, reply.Body)
}
"""


@contextlib.contextmanager
def started(project, *words):
    with project.start([project.ratel, *words]) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(project, port, image="app.img"):
    with started(project, "run", image, *project.script(SERVER), str(port)) as server:
        assert server.stdout.readline() == "up\n", server.stderr.read()
        yield server


def sign(project, **keys):
    return ["--mrenclave", project.sign(ra_tls=True, **keys)["mrenclave"], "--allow-simulated"]


@pytest.mark.parametrize("client", ["curl", "requests", pytest.param("go", marks=pytest.mark.full)])
def test_the_saved_certificate_is_a_clients_only_root(client, project):
    expected, port = sign(project), harness.free_port()
    go = shutil.which("go")
    command = {
        "curl": ["curl", "-sS", "--cacert", "root.pem", "--capath", "/nonexistent"],
        "requests": [PYTHON, "-c", REQUESTS],
        "go": ["env", "SSL_CERT_FILE=root.pem", "SSL_CERT_DIR=none", go, "run", "get.go"],
    }[client]
    project.write({"get.go": GO})
    with serving(project, port):
        url = f"https://localhost:{port}"
        project.succeed("verify", url, "--save-certificate", "root.pem", *expected)
        for host in ("localhost", "127.0.0.1"):
            result = project.run_anything([*command, f"https://{host}:{port}"])
            assert (result.status, result.stdout) == (0, "hello"), result
    with serving(project, port):
        assert project.run_anything([*command, url]).status != 0, "a new run has a new key"


def test_the_names_come_from_the_manifest(project):
    expected, port = sign(project, ra_tls_names=["shop.example", "192.0.2.7"]), harness.free_port()
    with serving(project, port):
        project.succeed("verify", f"tls://localhost:{port}", "--save-certificate", "it", *expected)
        curl = ["curl", "--cacert", "it", "--connect-to", f"::127.0.0.1:{port}"]
        names = ["shop.example", "192.0.2.7", "localhost"]
        assert [project.run_anything([*curl, f"https://{it}"]).status for it in names] == [0, 0, 60]


def test_nothing_is_saved_of_a_rejected_server(project):
    expected, port = sign(project), harness.free_port()
    verify = ["verify", f"https://localhost:{port}", "--save-certificate"]
    assert "cannot make a TLS connection" in project.command(*verify, "it", *expected).stderr
    with serving(project, port):
        result = project.command(*verify, "it", "--json", "--mrenclave", "0x" + "1" * 64)
        for other in ("ratel.toml", "app.img"):
            assert project.command(*verify, other, *expected).status == 125
    codes = {it["code"] for it in json.loads(result.stdout)["reasons"]}
    assert (result.status, "simulated" in codes, (project / "it").exists()) == (1, True, False)


def test_a_copied_certificate_is_rejected(project):
    """The impostor is a relay that puts the enclave's certificate in place of its own."""
    expected, port = sign(project), harness.free_port()
    with serving(project, port):
        copied = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", port)))
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x"
    assert project.run_anything([*make.split(), "-keyout", "key", "-out", "own"]).status == 0
    context, incoming, outgoing = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        *(ssl.MemoryBIO() for _ in "io"),
    )
    context.load_cert_chain(project / "own", project / "key")
    context.maximum_version = ssl.TLSVersion.TLSv1_2

    def sized(data, width=3):
        return len(data).to_bytes(width) + data

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        with started(project, "verify", url, *expected) as client, listener.accept()[0] as peer:
            incoming.write(peer.recv(1 << 16))
            with pytest.raises(ssl.SSLWantReadError):
                context.wrap_bio(incoming, outgoing, server_side=True).do_handshake()
            while head := outgoing.read(5):
                body = outgoing.read(int.from_bytes(head[3:]))
                body = b"\x0b" + sized(sized(sized(copied))) if body[0] == 11 else body
                peer.sendall(head[:3] + sized(body, 2))
            assert "has not shown that it holds" in client.stderr.read()
            assert client.wait() == 1


def test_the_proxy_outlives_a_restart_and_sends_nothing_to_another_enclave(project):
    project.sign("other.img", ra_tls=True, environment={"OTHER": "1"})
    expected, port = sign(project), harness.free_port()
    with started(project, "connect", "--listen", "0", f"localhost:{port}", *expected) as proxy:
        curl = ["curl", "-s", f"http://{proxy.stderr.readline().split()[-1]}"]
        for image, answer in (("app.img", "hello"), ("other.img", ""), ("app.img", "hello")):
            with serving(project, port, image) as server:
                results = [project.run_anything(curl) for _ in range(2)]
                server.kill()
                assert server.stdout.read() == "asked\n" * 2 * bool(answer)
            assert [(it.stdout, it.status == 0) for it in results] == [(answer, bool(answer))] * 2
        proxy.kill()
        assert proxy.stderr.read().count("accepted a key") == 2


def test_the_proxy_needs_to_know_whom_to_expect(project):
    result = project.command("connect", "--listen", "0", "localhost:1")
    assert (result.status, "--mrenclave" in result.stderr) == (125, True)
