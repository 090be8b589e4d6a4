"""Services and jobs on large runtimes, each with its own defaults, natively and under Ratel."""

import getpass
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest

import harness
from job_runner import INPUTS, PYTHON, SIGNED, compare_job

pytestmark = [
    pytest.mark.full,
    pytest.mark.parametrize("way", [[], SIGNED], ids=["plain", "signed"]),
]


@pytest.fixture
def check(ratel, environment, way):
    return lambda job, *for_init: compare_job(job, ratel, environment, way, for_init=for_init)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def check_service(check, port):
    def get(path):
        connection = HTTPConnection("127.0.0.1", port, timeout=harness.TIMEOUT_SECONDS)
        connection.request("GET", path)
        with connection.getresponse() as reply:
            return reply.read().decode()

    def check_service(*command):
        def job(runner):
            (runner.directory / "data").mkdir()
            server = runner.start([*command, port])
            runner.wait_until(lambda: is_listening(port), server)
            with ThreadPoolExecutor(8) as pool:
                sums = set(pool.map(get, ["/add/2"] * 200))
            return (
                len(sums),
                *map(get, ["/add/1", "/work", "/child", "/stop"]),
                runner.finish(server),
            )

        assert check(job, "--encrypt=data") == (
            200,
            '{"sum":401}',
            "40730",
            "from a child\n",
            "",
            "",
        )

    return check_service


@pytest.fixture
def build(shared_directory, environment):
    """Runs a compiler natively, once, in a copy of `jobs/`, and gives that copy."""

    def build(*command):
        with shared_directory(f"built-by-{Path(command[0]).name}") as directory:
            if not (directory / "jobs").exists():
                shutil.copytree(INPUTS, directory / "jobs")
                variables = environment | {
                    "HOME": str(directory),
                    "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
                }
                result = harness.execute(command, variables, cwd=directory / "jobs")
                assert result.status == 0, result
            return directory / "jobs"

    return build


def test_asp_net(check_service, build):
    dotnet = shutil.which("dotnet") or pytest.skip(
        "this needs .NET 10, or micromamba to install it"
    )
    built = build(dotnet, "build", "dotnet", "--output=built", "--disable-build-servers")
    check_service(dotnet, built / "built/Service.dll")


def test_go_service(check_service, build):
    check_service(build(shutil.which("go"), "build", "service.go") / "service")


def test_java_service(check_service, build):
    check_service("java", "-cp", build("javac", "Service.java"), "Service")


def test_erlang(check):
    output = check(lambda runner: runner.run(["escript", "ring.escript"]))
    assert output == "jit [{sum,200000}]\nfrom a child\n"


def test_pytorch_with_workers(check):
    assert check(lambda runner: runner.run([PYTHON, "training.py"])) == f"{[1.0] * 8}\n"


def test_mariadb(check, port):
    """It reserves 8 TiB. It makes its own tables, so that they can be encrypted."""
    client = [
        "mariadb",
        "--no-defaults",
        "--host=127.0.0.1",
        f"--port={port}",
        "--batch",
        "-N",
        "-e",
    ]

    def job(runner):
        def ask(statements):
            return runner.run([*client, statements], native=True)

        (runner.directory / "data").mkdir()
        places = [f"--datadir={runner.directory}/data", f"--socket={runner.directory}/data/socket"]
        options = ["--bind-address=127.0.0.1", f"--port={port}", f"--user={getpass.getuser()}"]
        command = ["/usr/sbin/mariadbd", "--no-defaults", "--skip-grant-tables", "--tmpdir=/tmp"]
        server = runner.start([*command, *places, *options])
        runner.wait_until(lambda: "ready for connections" in server.output(), server)
        ask("create database shop; create table shop.sales (id serial, amount int)")
        sell = "use shop; insert into sales (amount) select seq from seq_1_to_5000"
        clients = [runner.start([*client, sell], native=True) for _ in range(4)]
        [*map(runner.finish, clients)]
        seen = ask("begin; delete from shop.sales; rollback; select sum(amount) from shop.sales")
        ask("shutdown")
        runner.finish(server)
        return seen

    assert check(job, "--encrypt=data") == f"{4 * 5000 * 5001 // 2}\n"
