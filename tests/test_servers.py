"""Debian's servers must answer under Ratel as they do natively. Their clients run natively."""

import contextlib
import gzip
import hashlib
import http.client
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness
from job_runner import compare_job, on_each_sgx

pytestmark = on_each_sgx

POSTGRESQL = Path("/usr/lib/postgresql/15/bin")


@pytest.mark.by_default("sgx2")
def test_redis_saves_in_the_background(ratel, environment, sgx):
    def job(runner):
        def start():
            options = ["--unixsocket", "redis.socket", "--enable-debug-command", "yes"]
            server = runner.start(["redis-server", "--port", "0", "--save", "", *options])
            runner.wait_until(lambda: "ready to accept" in server.output().lower(), server)
            return server

        def ask(*command):
            return runner.run(["redis-cli", "-s", "redis.socket", *command], native=True).strip()

        server = start()
        ask("debug", "populate", 50_000, "key", 200)
        ask("eval", "for n = 1, 1000 do redis.call('zadd', 'ranks', n * n, n) end", 0)
        at_fork = ask("debug", "digest")
        seen = [ask("bgsave")]
        # The child must save the memory as it was at the fork, whatever the parent does next.
        ask("del", "ranks", "key:1", "key:49999")
        assert ask("debug", "digest") != at_fork
        runner.wait_until(lambda: "rdb_bgsave_in_progress:0" in ask("info", "persistence"), server)
        assert "rdb_last_bgsave_status:ok" in ask("info", "persistence"), server.output()
        ask("shutdown", "nosave")
        runner.finish(server)

        server = start()
        assert ask("debug", "digest") == at_fork
        seen += [ask("dbsize"), ask("zscore", "ranks", 30), at_fork]
        server.terminate()
        runner.finish(server)
        return seen

    seen = compare_job(job, ratel, environment, sgx)
    assert seen[:3] == ["Background saving started", "50001", "900"]


def test_nginx_reloads_its_workers(ratel, environment, sgx):
    contents = random.Random(1).randbytes(1 << 20).hex().encode()

    def job(runner):
        port = harness.free_port()
        configuration = runner.directory / "nginx.conf"
        configuration.write_text(configuration.read_text().replace("PORT", str(port)))
        site = runner.directory / "site"
        (site / "uploads").mkdir(parents=True)
        # If the tests run as root, the workers do not.
        (site / "uploads").chmod(0o777)
        (site / "file").write_bytes(contents)
        answered = set()

        def fetch(path, method="GET", body=None, **headers):
            connection = http.client.HTTPConnection("127.0.0.1", port, harness.TIMEOUT_SECONDS)
            with contextlib.closing(connection):
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                answered.add(response.headers["Worker"])
                body = response.read()
            if response.headers["Content-Encoding"]:
                return response.status, "gzip", gzip.decompress(body) == contents
            return response.status, hashlib.sha256(body).hexdigest()

        def workers():
            return set(re.findall(r"start worker process (\d+)", server.output()))

        server = runner.start(["/usr/sbin/nginx", "-p", runner.directory, "-c", configuration])
        runner.wait_until(lambda: len(workers()) == 2, server)
        first_workers = workers()
        with ThreadPoolExecutor(4) as clients:
            seen = list(clients.map(fetch, ["/file", "/proxied/file"] * 8))
        seen += [
            fetch("/missing"),
            fetch("/file", Range="bytes=1000-1999"),
            fetch("/compressed/file", **{"Accept-Encoding": "gzip"}),
            fetch("/uploads/copy", "PUT", contents),
            fetch("/uploads/copy"),
            fetch("/generation"),
        ]
        assert answered <= first_workers

        configuration.write_text(configuration.read_text().replace("200 first", "200 second"))
        server.send_signal(signal.SIGHUP)
        runner.wait_until(lambda: server.output().count("exited with code 0") == 2, server)
        answered.clear()
        seen.append(fetch("/generation"))
        assert answered <= workers() - first_workers

        server.send_signal(signal.SIGQUIT)
        log = runner.finish(server)
        assert log.count("exited with code 0") == 4, log
        assert not re.search(r"\[(alert|crit|emerg)\]|^ratel:", log, re.MULTILINE), log
        return seen

    seen = compare_job(job, ratel, environment, sgx, for_init=["--plain=nginx.conf"])
    assert seen[:16] == [(200, hashlib.sha256(contents).hexdigest())] * 16
    assert [answer[0] for answer in seen[16:]] == [404, 206, 200, 201, 200, 200, 200]
    assert seen[-1] == (200, hashlib.sha256(b"second").hexdigest())


@pytest.mark.full
@pytest.mark.timeout(900)
def test_postgresql(ratel, environment, sgx):
    def job(runner):
        def start():
            options = ["-D", "data", "-k", runner.directory, "-c", "listen_addresses="]
            server = runner.start([POSTGRESQL / "postgres", *options])
            runner.wait_until(lambda: "ready to accept connections" in server.output(), server)
            return server

        def start_client(*options):
            client = [POSTGRESQL / "psql", "-XAt", "-v", "ON_ERROR_STOP=1", "-h", runner.directory]
            return runner.start([*client, *options, "postgres"], native=True)

        def ask(*options):
            return runner.finish(start_client(*options))

        seen = [runner.run([POSTGRESQL / "initdb", "--auth=trust", "--no-sync", "data"], 600)]
        server = start()
        seen.append(ask("-f", "queries.sql"))

        # These wait for each other's row locks.
        updates = ["-c", "update items set kind = kind + 1 where id = 1"] * 100
        for client in [start_client(*updates) for _ in range(3)]:
            runner.finish(client)

        # An immediate shutdown writes no checkpoint, so the next start replays the log.
        server.send_signal(signal.SIGQUIT)
        runner.finish(server)
        server = start()
        assert "redo done" in server.output()
        seen.append(ask("-c", "select kind from items where id = 1"))
        server.send_signal(signal.SIGINT)
        assert "database system is shut down" in runner.finish(server)
        return seen

    how = {"ordinary_user": True, "for_init": ["--plain=data"]}
    _, queries, counter = compare_job(job, ratel, environment, sgx, **how)
    assert "Workers Launched: 2" in queries
    assert counter == "301\n"
