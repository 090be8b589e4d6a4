"""Where jobs of many processes run: natively or under Ratel, with every process ended afterwards.

A job is a function that takes a `Workplace`, runs commands in it, and returns what it saw.
"""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import harness

INPUTS = harness.ROOT / "tests" / "jobs"
PYTHON = "/usr/bin/python3"

# Only SGX2 runs by default, to halve the time.
on_each_sgx = pytest.mark.parametrize(
    "sgx",
    [
        pytest.param(["--sgx", "2"], id="sgx2"),
        pytest.param(["--sgx", "1"], id="sgx1", marks=pytest.mark.full),
    ],
)


class Workplace:
    """A directory that starts with a copy of `jobs/`, and the processes that were started in it."""

    def __init__(self, directory, launcher, environment, account):
        self.directory = directory
        self.launcher = launcher
        self.environment = environment | {"HOME": str(directory), "TMPDIR": str(directory)}
        self.account = account
        self.started = []

    def start(self, argv, native=False, env=None, **how):
        """Starts a session. Unless `how` has other streams, `output` gives what it printed."""
        variables = self.environment | (env or {})
        # The tests may have been started with signals ignored, which a shell cannot undo.
        command = ["env", "--default-signal", *([] if native else self.launcher), *argv]
        log = self.directory.parent / f"output-{len(self.started)}"
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                [str(word) for word in command],
                env={name: value for name, value in variables.items() if value is not None},
                cwd=self.directory,
                start_new_session=True,
                **(self.account | streams | how),
            )
        process.output = lambda: harness.as_text(log.read_bytes())
        self.started.append(process)
        return process

    def finish(self, process, timeout=harness.TIMEOUT_SECONDS):
        """Waits for a process, which must succeed, and returns its stdout and stderr as one."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        assert process.returncode == 0, f"status {process.returncode}:\n{process.output()}"
        return process.output()

    def run(self, argv, timeout=harness.TIMEOUT_SECONDS, **how):
        return self.finish(self.start(argv, **how), timeout)

    def wait_until(self, condition, process):
        """Gives up at once if the process that should bring the condition about has ended."""
        harness.wait_until(lambda: condition() or process.poll() is not None)
        assert condition(), f"status {process.returncode}:\n{process.output()}"

    def processes(self):
        """A daemon leaves its session, but these jobs stay in their directory."""
        sessions = {process.pid for process in self.started if process.returncode is None}
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_inside = (entry / "cwd").readlink().is_relative_to(self.directory)
                if is_inside or os.getsid(int(entry.name)) in sessions:
                    found.append(int(entry.name))
        return found

    def end_processes(self):
        while found := self.processes():
            for pid in found:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in self.started:
            process.kill()
            process.wait()


class Workplaces:
    """Makes workplaces, one after another and all at one path, so that outputs can be compared."""

    def __init__(self, root, ratel, environment, ordinary_user):
        self.directory = root / "work"
        self.ratel = ratel
        self.environment = environment
        self.account = {}
        if ordinary_user and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            # That user may be unable to reach the build directory.
            self.ratel = shutil.copy(ratel, root)
            state = root / "state"
            state.mkdir()
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(environment["XDG_STATE_HOME"], state, dirs_exist_ok=True)
            self.hand_over(state)
            self.environment = environment | {"XDG_STATE_HOME": str(state)}

    def hand_over(self, directory):
        if self.account:
            for path in [directory, *directory.rglob("*")]:
                os.chown(path, self.account["user"], self.account["group"])

    def native(self):
        return self.fresh([])

    def under_ratel(self, options=()):
        return self.fresh([self.ratel, "run", *options, "--"])

    @contextlib.contextmanager
    def fresh(self, launcher):
        shutil.copytree(INPUTS, self.directory)
        self.hand_over(self.directory)
        workplace = Workplace(self.directory, launcher, self.environment, self.account)
        try:
            yield workplace
        finally:
            workplace.end_processes()
            # A killed test of permissions can leave a directory that even its owner cannot enter.
            subprocess.run(["chmod", "-R", "u+rwX", self.directory], check=True)
            shutil.rmtree(self.directory)


@contextlib.contextmanager
def workplaces(ratel, environment, ordinary_user=False):
    # Only their owner can enter pytest's directories, and their names are too long for sockets.
    with tempfile.TemporaryDirectory(prefix="ratel-job-") as name:
        root = Path(name).resolve()
        root.chmod(0o755)
        yield Workplaces(root, ratel, environment, ordinary_user)


def compare_job(job, ratel, environment, options, ordinary_user=False):
    """The job must see the same natively and under Ratel, and leave no process. Returns that."""
    seen = []
    with workplaces(ratel, environment, ordinary_user) as places:
        for place in [places.native(), places.under_ratel(options)]:
            with place as workplace:
                seen.append(job(workplace))
                harness.wait_until(lambda: not workplace.processes())
    native, inside = seen
    assert inside == native
    return inside
