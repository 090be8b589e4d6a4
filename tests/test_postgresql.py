"""Debian's PostgreSQL as an image from `init` and `sign`, with an encrypted directory."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

import harness
from job_runner import job_runners
from power import lose_power

TOOLS = Path("/usr/lib/postgresql/15/bin")
START = f"""
[ -e data/PG_VERSION ] || {TOOLS}/initdb --auth=trust --username=app data
exec {TOOLS}/postgres -D data -k '' -h 127.0.0.1 -p "$PGPORT"
"""
# Only the server ever has this row, so the host cannot have seen it on a socket.
ROW = "qx7-card-number"
SUMS = """select (select sum(abalance) from pgbench_accounts),
    (select sum(bbalance) from pgbench_branches),
    (select sum(tbalance) from pgbench_tellers), sum(delta), count(*) from pgbench_history"""


@pytest.mark.full
@pytest.mark.simulator
@pytest.mark.timeout(900)
def test_postgresql_hides_its_rows_and_survives_kills_and_losses_of_power(
    ratel_test_build, environment
):
    client = {
        "PGHOST": "127.0.0.1",
        "PGPORT": str(harness.free_port()),
        "PGUSER": "app",
        "PGDATABASE": "postgres",
    }
    with (
        job_runners(ratel_test_build, environment | client, ordinary_user=True) as runners,
        runners.native() as runner,
    ):
        ratel, top = runners.ratel, runner.directory

        def start(*words, **how):
            server = runner.start([ratel, *words], **how)
            harness.wait_until(
                lambda: "ready to accept" in server.output() or server.poll() is not None, 300
            )
            assert server.poll() is None, server.output()
            return server

        def ask(query):
            return runner.run([TOOLS / "psql", "-XAt", "-v", "ON_ERROR_STOP=1", "-c", query])

        def fill():
            runner.run([TOOLS / "pgbench", "--initialize", "--quiet"], 300)
            ask(
                f"create table cards as select reverse('{ROW[::-1]}') from generate_series(1, 9999)"
            )
            assert ask(
                "set work_mem = 64; select count(*) from (select * from cards order by 1) x"
            ).endswith("9999\n")

        server = start("init", "--encrypt=data", "--pass-env=PGPORT", "--", "sh", "-ec", START)
        fill()
        os.killpg(server.pid, signal.SIGINT)
        server.wait()
        runner.run([ratel, "sign", "-o", "app.img"])
        shutil.rmtree(top / "data", ignore_errors=True)

        flushed, chance, committed = top / "flushed", random.Random(1), 0
        runner.run(["mkdir", flushed])
        host = f"seek={ROW.encode().hex()},flushed={flushed}"
        run = ["run", "--backend=sim", "app.img"]
        server = start(*run, env={"RATEL_TEST_HOST": host})
        fill()
        for turn in range(4):
            load = runner.start([TOOLS / "pgbench", "--no-vacuum", "--client=4", "--time=300"])
            before = ask(SUMS)
            harness.wait_until(lambda before=before: ask(SUMS) != before)
            time.sleep(1 + chance.random())
            assert not re.search("(?m)^(ratel|host): ", server.output()), server.output()
            for pid in set(runner.processes()) - {load.pid}:
                # It may have ended with one that was killed before it.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            load.wait(), server.wait()
            committed += int(re.search(r"actually processed: (\d+)", load.output())[1])
            harness.wait_until(lambda: not runner.processes())
            assert not any(ROW.encode() in it.read_bytes() for it in (top / "data").iterdir())
            if turn % 2:
                lose_power(top / "data", flushed, chance)

            server = start(*run, env={"RATEL_TEST_HOST": host})
            assert "redo done" in server.output()
            *sums, count = map(int, ask(SUMS).split("|"))
            # Each client may have had a commit whose answer it never got.
            assert (len(set(sums)), committed <= count <= committed + 4) == (1, True)
            committed = count
        assert (
            ask("select count(*), min(md5(reverse)) = max(md5(reverse)) from cards") == "9999|t\n"
        )
        server.send_signal(signal.SIGINT)
        assert "database system is shut down" in runner.finish(server)


@pytest.mark.full
@pytest.mark.simulator
@pytest.mark.timeout(900)
def test_psql_trusts_the_saved_certificate_and_the_proxy(ratel, environment):
    port, proxy_port = harness.free_port(), harness.free_port()
    client = {"PGPORT": str(port), "PGUSER": "app", "PGDATABASE": "postgres"}
    tls = "-l --ssl_cert_file=../tls/certificate.pem --ssl_key_file=../tls/key.pem"
    with (
        job_runners(ratel, environment | client, ordinary_user=True) as runners,
        runners.native() as runner,
    ):

        def start(sign, *words):
            started = runner.start([runners.ratel, *words])
            harness.wait_until(lambda: sign in started.output() or started.poll() is not None, 300)
            assert started.poll() is None, started.output()
            return started

        options = ["--encrypt=data", "--pass-env=PGPORT", "--ra-tls=tls"]
        server = start("ready to", "init", *options, "--", "sh", "-ec", f"{START.rstrip()} {tls}")
        os.killpg(server.pid, signal.SIGINT)
        server.wait()
        runner.run([runners.ratel, "sign", "-o", "app.img"])
        identity = json.loads(runner.run([runners.ratel, "measure", "--json", "app.img"]))
        shutil.rmtree(runner.directory / "data", ignore_errors=True)
        start("ready to accept", "run", "app.img")
        peer = [f"postgresql://localhost:{port}", "--allow-simulated"]
        peer += ["--mrenclave", identity["mrenclave"]]
        runner.run([runners.ratel, "verify", *peer, "--save-certificate", "root.pem"])
        start("listening on", "connect", "--listen", str(proxy_port), *peer)
        query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
        for way in (
            "host=localhost sslmode=verify-full sslrootcert=root.pem",
            f"host=127.0.0.1 port={proxy_port} sslmode=disable",
        ):
            assert runner.run([TOOLS / "psql", "-XAt", way, "-c", query]) == "t\n"
