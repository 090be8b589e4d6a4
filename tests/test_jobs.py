"""Whole jobs, most of many processes, must end under Ratel as they do natively."""

import contextlib
import fcntl
import json
import os
import select
import sys
import termios
from subprocess import PIPE

import pytest

import harness
from job_runner import PYTHON, compare_job, on_each_sgx

pytestmark = on_each_sgx


@pytest.fixture
def check(ratel, environment, sgx):
    return lambda job, *for_init: compare_job(job, ratel, environment, sgx, for_init=for_init)


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.by_default("bash-sgx2", "dash-sgx2", "dash-signed")
def test_shell_script(shell, check):
    output = check(lambda runner: runner.run([shell, "posix.sh"]), "--run-plain-code")
    assert output.endswith("exit trap: 0\n")


@pytest.mark.by_default("sgx2")
def test_bash_extensions(check):
    assert check(lambda runner: runner.run(["bash", "extensions.bash"])).endswith("done\n")


class Terminal:
    """The user's side of a pseudo-terminal, with a shell on the other."""

    PROMPT = "<prompt>"

    def __init__(self, runner, shell):
        self.master, slave = os.openpty()
        modes = termios.tcgetattr(slave)
        # An echo of ^C could come before or after what the shell prints.
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        self.shell = runner.start(
            shell,
            env={"PS1": self.PROMPT, "TERM": "dumb"},
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(["stdin", "stdout", "stderr"], slave),
        )
        os.close(slave)

    def close(self):
        os.close(self.master)

    def press(self, keys, until=PROMPT):
        os.write(self.master, keys.encode())
        shown = ""
        while not shown.endswith(until):
            ready, _, _ = select.select([self.master], [], [], harness.TIMEOUT_SECONDS)
            assert ready, f"after {keys!r}, the terminal shows only {shown!r}"
            shown += os.read(self.master, 1).decode()
        return shown


@pytest.mark.parametrize("shell", ["bash --norc --noediting -i", "dash -i"], ids=["bash", "dash"])
@pytest.mark.by_default("bash-sgx2", "dash-sgx2", "bash-signed")
def test_interactive_shell(shell, check):
    ctrl_c, ctrl_d, ctrl_z = "\x03", "\x04", "\x1a"

    def converse(press):
        # An answer from `cat` shows that the job is running, and owns the terminal.
        press("")
        press("sh -c 'echo ready; exec cat'\n", until="ready\r\n")
        press("one\n", until="one\r\n")
        seen = {"ctrl-c": press(ctrl_c), "status after ctrl-c": press("echo $?\n")}

        press("sh -c 'echo ready; exec cat' | cat\n", until="ready\r\n")
        press("two\n", until="two\r\n")
        seen["ctrl-z"] = press(ctrl_z)
        seen["status after ctrl-z"] = press("echo $?\n")
        seen["stopped"] = press("jobs\n")
        seen["fg"] = press("fg\n", until="\r\n")
        press("three\n", until="three\r\n")
        seen["ctrl-d"] = press(ctrl_d)

        press("sh -c 'echo ready; read code <gate; exit $code'\n", until="ready\r\n")
        press(ctrl_z)
        seen["bg"] = press("bg\n")
        seen["running"] = press("jobs\n")
        seen["wait"] = press("echo 7 >gate; wait %1 2>/dev/null; echo status $?\n")
        return seen

    def job(runner):
        os.mkfifo(runner.directory / "gate")
        with contextlib.closing(Terminal(runner, shell.split())) as terminal:
            seen = converse(terminal.press)
            terminal.press("exit 5\n", until="")
            return seen | {"exit": terminal.shell.wait(harness.TIMEOUT_SECONDS)}

    seen = check(job)
    assert seen["status after ctrl-c"].startswith("130")
    assert seen["status after ctrl-z"].startswith("148")
    assert "Stopped" in seen["stopped"]
    assert "Running" in seen["running"]
    assert "status 7" in seen["wait"]
    assert seen["exit"] == 5


@pytest.mark.by_default("sgx2")
def test_make_with_gcc(check):
    def job(runner):
        make = ["make", "--no-print-directory", "--jobs=2", "-C", "project"]
        # Parallel recipes print in any order.
        built = sorted(runner.run(make).splitlines())
        again = runner.run([*make, "primes"])
        return built, again, harness.snapshot(runner.directory / "project")

    built, again, _ = check(job, "--run-plain-code")
    assert "9592 primes below 100000" in built
    assert "up to date" in again


@pytest.mark.by_default("sgx2")
def test_git(check):
    output = check(lambda runner: runner.run(["sh", "git.sh"]), "--run-plain-code")
    assert "Change the clone" in output


@pytest.mark.by_default("sgx2")
def test_python_subprocess(check):
    assert check(lambda runner: runner.run([PYTHON, "subprocesses.py"])).endswith("done\n")


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.full)]
)
@pytest.mark.by_default("fork-sgx2")
def test_python_multiprocessing(method, check):
    assert "counter 600\n" in check(lambda runner: runner.run([PYTHON, "workers.py", method]))


@pytest.mark.full
def test_numpy_inference(check):
    assert sys.prefix != sys.base_prefix, "this needs the virtual environment of scripts/test"

    def job(runner):
        runner.run([sys.executable, "inference.py", "generate"], native=True)
        assert sum(path.stat().st_size for path in runner.directory.glob("*.npy")) > 100 << 20
        return runner.run([sys.executable, "inference.py", "infer"])

    classes = check(job).splitlines()[-1].split()
    assert len(set(classes)) > len(classes) / 2, "the network tells no inputs apart"


def test_sqlite_wal_from_two_processes(check):
    def job(runner):
        def connect():
            return runner.start(["sqlite3", "-cmd", ".timeout 100000", "bank.db"], stdin=PIPE)

        def send(process, statements):
            process.stdin.write(f"{statements}\n".encode())
            process.stdin.flush()

        def ask(process, statements):
            before = process.output()
            send(process, f"{statements}\nselect 'over';")
            runner.wait_until(lambda: process.output()[len(before) :].endswith("over\n"), process)
            return process.output()[len(before) :].removesuffix("over\n")

        first, second = connect(), connect()
        total = "select count(*), sum(amount) from ledger;"
        seen = [ask(first, "pragma journal_mode = wal; create table ledger(amount);")]
        # A reader keeps its snapshot while the other commits, and sees the commit afterwards.
        seen.append(ask(second, f"begin; {total}"))
        ask(first, "insert into ledger values (1);")
        seen += [ask(second, total), ask(second, f"commit; {total}")]

        # Each row depends on all before it, so a write that one process missed changes the sum.
        append = "begin immediate; insert into ledger select max(amount) + 1 from ledger; commit;\n"
        for process in [first, second]:
            send(process, "pragma synchronous = normal; pragma wal_autocheckpoint = 50;")
            send(process, append * 300)
        for process in [first, second]:
            ask(process, "")
        seen += [ask(process, f"{total} pragma integrity_check;") for process in [first, second]]
        for process in [first, second]:
            process.stdin.close()
            runner.finish(process)
        return [*seen, [path.name for path in runner.directory.glob("bank.db*")]]

    after = f"601|{601 * 602 // 2}\nok\n"
    assert check(job, "--shared-memory=public") == [
        "wal\n",
        "0|\n",
        "0|\n",
        "1|1\n",
        after,
        after,
        ["bank.db"],
    ]


@pytest.mark.full
def test_r(check):
    assert check(lambda runner: runner.run(["Rscript", "statistics.R"])).endswith("done\n")


@pytest.mark.full
@pytest.mark.parametrize("workers", [[], ["--thread"]], ids=["processes", "threads"])
def test_fio(workers, check):
    def job(runner):
        runner.run(["fio", *workers, "--output-format=json", "--output=report", "verify.fio"])
        report = json.loads((runner.directory / "report").read_text())
        return {
            run["jobname"]: (run["error"], run["write"]["io_bytes"], run["read"]["io_bytes"])
            for run in report["jobs"]
        }

    # Verification reads back all that was written.
    assert set(check(job).values()) == {(0, 8 << 20, 8 << 20)}
