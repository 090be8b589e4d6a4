"""Key servers that share Debian's PostgreSQL."""

import contextlib
import threading
from pathlib import Path

import pytest

import harness
from job_runner import job_runners
from key_relay import relaying
from key_server import health
from ledger import VOLUME, Ledger, answer, ask, finish, kill, tell

pytestmark = [pytest.mark.full, pytest.mark.simulator]

TOOLS = Path("/usr/lib/postgresql/15/bin")


class Database:
    def __init__(self, runner):
        self.runner, self.port = runner, harness.free_port()
        self.url = f"postgresql://ratel:secret-word@127.0.0.1:{self.port}/postgres"
        runner.run([TOOLS / "initdb", "--auth=trust", "--username=ratel", "--no-sync", "db"])

    def start(self, *options):
        words = [TOOLS / "postgres", "-D", "db", "-k", "", "-p", self.port, *options]
        server = self.runner.start([*words, "-h", "127.0.0.1", "-c", "synchronous_commit=off"])
        self.runner.wait_until(lambda: "ready to accept" in server.output(), server)

    def kill(self):
        self.runner.end_processes()


@pytest.fixture
def database(ratel, environment):
    with job_runners(ratel, environment, ordinary_user=True) as runners, runners.native() as runner:
        yield Database(runner)


@pytest.fixture
def ledger(project, database):
    with contextlib.ExitStack() as stack:
        ledger = Ledger(project, stack)
        ledger.edit("keyserver.toml", "version = 1", f"database = '{database.url}'")
        yield ledger


def test_a_run_outlives_a_server_and_no_server_takes_an_older_copy(ledger, database):
    servers = [ledger.serve(0), ledger.serve(1)]
    assert health(ledger.addresses[0]) == 503
    database.start()
    assert [health(address) for address in ledger.addresses] == [200, 200]
    run = ledger.start()
    assert ask(run, "add") == 1
    ledger.copy("data", "old")
    kill(servers[0])
    assert [ask(run, word) for word in ["add", "fork", "add"]] == [2, 2, 3]
    assert finish(run) == (0, "")
    log = servers[0].stderr.read()
    assert ("cannot use the database" in log, "secret-word" in log) == (True, False)
    ledger.serve(0)
    ledger.copy("old", "data")
    for address in ledger.addresses:
        assert "behind" in ledger.refusal(f"--key-server={address}")
    ledger.owner("accept", VOLUME, "old")
    assert ledger.run() == 1


def test_a_kill_of_the_database_at_any_step_loses_no_root(ledger, database):
    database.start()
    ledger.serve()
    trap, sprung = set(), threading.Event()

    def treat(frame, is_request):
        if is_request in trap:
            trap.clear()
            database.kill()
            sprung.set()
        return [frame]

    with relaying(ledger.addresses[0], treat) as through:
        run = ledger.start(*through)
        start = ledger.records()[VOLUME]["commit"]
        for count, at_request in enumerate([True, False] * 2, 1):
            sprung.clear()
            trap.add(at_request)
            tell(run, "add")
            assert sprung.wait(harness.TIMEOUT_SECONDS)
            database.start()
            assert answer(run) == count
            assert ledger.records()[VOLUME]["commit"] == start + count
        # And in the middle of its own work.
        tell(run, "add\n" * 499 + "add")
        for _ in range(3):
            balance = [answer(run) for _ in range(100)][-1]
            database.kill()
            database.start()
            assert ledger.records()[VOLUME]["commit"] >= start + balance
        assert finish(run)[0] == 0
    assert ledger.run() == 504


def test_the_databases_certificate_is_checked(ledger, database):
    runner = database.runner
    subject = ["-subj", "/CN=db", "-addext", "subjectAltName=IP:127.0.0.1"]
    subject += ["-addext", "basicConstraints=critical,CA:FALSE"]
    files = ["-keyout", "db/server.key", "-out", "db/server.crt"]
    runner.run(["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", *subject, *files])
    database.start("-c", "ssl=on")
    ledger.edit("keyserver.toml", database.url, f"{database.url}?sslmode=require")
    assert "certificate" in ledger.project.command("keyserver", "volumes").stderr
    trust = {"SSL_CERT_FILE": str(runner.directory / "db/server.crt")}
    ledger.project.succeed("keyserver", "volumes", env=trust)
