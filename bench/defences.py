"""What each defence costs: the same workload under Ratel, with it and without."""

import json
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import (
    WORKLOADS,
    Command,
    Row,
    Sample,
    compiled,
    computations,
    execute,
    own_microseconds,
    rounded,
    seconds,
    take_turns,
)

MONITORS_OFF = ["--monitor", "wrpkru=off", "--monitor", "exit-target=off"]
OCALLS_A_SECOND = 3000
TRANSACTIONS = 600
LOAD = ["wrk", "--threads", "1", "--connections", "16", "--duration", "2s"]
START_SECONDS = 30


def transactions(directory: Path, steps: int) -> Command:
    """Each computes for `steps`, then makes the calls that a change to a file takes."""
    script = directory / "transactions.sql"
    numbers = f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {steps})"
    script.write_text(
        "PRAGMA synchronous = OFF; DROP TABLE IF EXISTS sums; CREATE TABLE sums(value);\n"
        + f"{numbers} INSERT INTO sums SELECT sum(i * i % 7) FROM n;\n" * TRANSACTIONS
        + "SELECT sum(value) FROM sums;\n"
    )
    return ["sqlite3", str(directory / "sums.db"), f".read {script}"]


def paced_database(directory: Path, ratel: Command) -> Row:
    """Tunes the work between the calls to this machine."""
    steps, rate, stats = 20_000, 0.0, directory / "stats.json"
    for _ in range(3):
        steps = round(steps * (rate / OCALLS_A_SECOND or 1))
        command = transactions(directory, steps)
        elapsed = seconds([*ratel, "--stats", str(stats), *command]).value
        rate = json.loads(stats.read_text())["ocalls"] / elapsed
    return Row(f"SQLite on a file, {round(rate, -2):,.0f} OCALLs a second", "s", command, seconds)


def web_server(directory: Path) -> Row:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (directory / "index.html").write_text("x" * 1024)
    settings = (WORKLOADS / "nginx.conf").read_text().replace("PORT", str(port))
    (directory / "nginx.conf").write_text(settings)

    def is_up() -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def microseconds_a_request(command: Command) -> Sample:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not is_up():
                    if server.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"{command} did not start")
                    time.sleep(0.05)
                # The first load has the server's code translated.
                report = [execute([*LOAD, f"http://127.0.0.1:{port}/"]).stdout for _ in "12"][1]
            finally:
                server.terminate()
        if b"Non-2xx" in report or b"errors" in report:
            sys.exit(f"{command} failed some requests:\n{report.decode()}")
        return Sample(1e6 / float(re.findall(rb"Requests/sec: *(\S+)", report)[0]), b"")

    command = ["/usr/sbin/nginx", "-p", str(directory), "-c", "nginx.conf", "-e", "stderr"]
    return Row("nginx, saturated: a request", "µs", command, microseconds_a_request)


def can_confine(ratel: Command) -> bool:
    trial = subprocess.run([*ratel, "--confine", "/bin/true"], capture_output=True, check=False)
    return trial.returncode == 0


def cost(defence: str, row: Row, without: Command, with_it: Command, rounds: int) -> str:
    before, after = take_turns(row, [without, with_it], rounds)
    percentages = [100 * (ours / plain - 1) for plain, ours in zip(before, after, strict=True)]
    cells = [
        defence,
        row.name,
        *(rounded(statistics.median(values), row.unit) for values in (before, after)),
        f"{statistics.median(percentages):+.1f}% "
        f"({min(percentages):+.1f} to {max(percentages):+.1f})",
    ]
    return f"| {' | '.join(cells)} |"


def table(directory: Path, ratel: Command, rounds: int, only: str) -> Iterator[str]:
    yield f"Medians of {rounds} rounds; in brackets, the lowest and highest cost in a round."
    yield ""
    yield "| Defence | Workload | Without | With | Cost |"
    yield "|---|---|--:|--:|--:|"
    computing = computations(directory)
    calling = [
        Row("One OCALL", "µs", [compiled("calls", directory), "50000"], own_microseconds),
        paced_database(directory, ratel),
        web_server(directory),
    ]
    confining = "`--confine`", ratel
    if not can_confine(ratel):
        # Its cost is the trap at each exit, which the test build can have without the keys.
        test_build = ["env", "RATEL_TEST_HOST=without-keys", f"{ratel[0]}-test-build", *ratel[1:]]
        confining = "`--confine`, without its keys", test_build
    for (defence, launcher), rows, without, with_it in [
        (("Default monitors", ratel), computing, MONITORS_OFF, []),
        (("`--isolate`", ratel), computing, [], ["--isolate"]),
        (("`--jail`", ratel), calling, [], ["--jail"]),
        (confining, calling, [], ["--confine"]),
    ]:
        for row in rows:
            if only in f"{defence} {row.name}".lower():
                yield cost(defence, row, [*launcher, *without], [*launcher, *with_it], rounds)
