"""Where jobs of many processes run: natively or under Ratel, with every process ended afterwards.

A job is a function that takes a `JobRunner`, runs commands in it, and returns what it saw.
"""

import contextlib
import itertools
import os
import pwd
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import harness

INPUTS = harness.ROOT / "tests" / "jobs"
PYTHON = "/usr/bin/python3"

# In place of options: each command goes through `ratel init`, and then through `ratel sign`.
SIGNED = ["signed"]

on_each_sgx = pytest.mark.parametrize(
    "sgx",
    [
        pytest.param(["--sgx", "2"], id="sgx2"),
        pytest.param(["--sgx", "1"], id="sgx1"),
        pytest.param(SIGNED, id="signed"),
    ],
)


class JobRunner:
    """A directory that starts with a copy of `jobs/`, and the processes that were started in it."""

    def __init__(self, directory, launcher, environment, account):
        self.directory = directory
        self.launcher = launcher
        self.environment = environment | {"HOME": str(directory), "TMPDIR": str(directory)}
        self.account = account
        self.started = []
        # `ratel init` always has something to say.
        self.drops_messages = False

    def start(self, argv, native=False, env=None, **how):
        """Starts a session. Unless `how` has other streams, `output` gives what it printed."""
        variables = self.environment | (env or {})
        # The tests may have been started with signals ignored, which a shell cannot undo.
        command = ["env", "--default-signal", *(argv if native else self.launcher(argv, variables))]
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
        messages = r"(?m)^ratel: .*\n" if self.drops_messages else ""
        process.output = lambda: re.sub(messages, "", harness.as_text(log.read_bytes()))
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


class JobRunners:
    """Makes runners, one after another and all at one path, so that outputs can be compared."""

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
            self.give_to_user(state)
            self.environment = environment | {"XDG_STATE_HOME": str(state)}

    def give_to_user(self, directory):
        if self.account:
            for path in [directory, *directory.rglob("*")]:
                os.chown(path, self.account["user"], self.account["group"])

    def native(self):
        return self.fresh(lambda argv, _: argv)

    def under_ratel(self, options=()):
        return self.fresh(lambda argv, _: [self.ratel, "run", *options, "--", *argv])

    def manifests(self):
        """One name for each command of a job. Ratel's own files stay out of the job's directory."""
        folder = self.directory.with_name("manifests")
        folder.mkdir(exist_ok=True)
        self.give_to_user(folder)
        return (folder / f"{number}.toml" for number in itertools.count())

    def watched(self, options):
        manifests = self.manifests()

        def launch(argv, variables):
            names = [name for name in variables if not name.startswith(("RATEL", "XDG", "TMPDIR"))]
            passed = [f"--pass-env={name}" for name in names] + [f"--env=TMPDIR={self.directory}"]
            manifest = next(manifests)
            ratel = [f"TMPDIR={manifest.parent}", self.ratel]
            return [*ratel, "init", "-o", manifest, *passed, *options, "--", *argv]

        return self.fresh(launch, drops_messages=True)

    def signed(self):
        manifests = self.manifests()

        def launch(*_):
            manifest = next(manifests)
            image, home = manifest.with_suffix(".img"), {"HOME": str(manifest.parent)}
            sign = [self.ratel, "sign", manifest, "-o", image]
            result = harness.execute(sign, self.environment | home, **self.account)
            assert result.status == 0, result.stderr + manifest.read_text()
            options = harness.naming_backend([], self.environment)
            return [f"TMPDIR={manifest.parent}", self.ratel, "run", *options, image]

        return self.fresh(launch)

    @contextlib.contextmanager
    def fresh(self, launcher, drops_messages=False):
        shutil.copytree(INPUTS, self.directory)
        self.give_to_user(self.directory)
        runner = JobRunner(self.directory, launcher, self.environment, self.account)
        runner.drops_messages = drops_messages
        try:
            yield runner
        finally:
            runner.end_processes()
            # A killed test of permissions can leave a directory that even its owner cannot enter.
            subprocess.run(["chmod", "-R", "u+rwX", self.directory], check=True)
            shutil.rmtree(self.directory)


@contextlib.contextmanager
def job_runners(ratel, environment, ordinary_user=False):
    # Only their owner can enter pytest's directories, and their names are too long for sockets.
    with tempfile.TemporaryDirectory(prefix="ratel-job-") as name:
        root = Path(name).resolve()
        root.chmod(0o755)
        yield JobRunners(root, ratel, environment, ordinary_user)


def compare_job(job, ratel, environment, options, ordinary_user=False, for_init=()):
    """The job must see the same natively and under Ratel, and leave no process. Returns that.

    `for_init` are the options of `ratel init` for what one command's run does not show.
    """
    seen = []
    with job_runners(ratel, environment, ordinary_user) as runners:
        if options == SIGNED:
            under_ratel = [runners.watched(for_init), runners.signed()]
        else:
            under_ratel = [runners.under_ratel(options)]
        for context in [runners.native(), *under_ratel]:
            with context as runner:
                seen.append(job(runner))
                harness.wait_until(lambda: not runner.processes())
    native, *_, inside = seen
    assert inside == native
    return inside
