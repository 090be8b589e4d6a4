"""Runs one line of the table, with a given command in place of each `@`."""

import json
import shlex
import shutil
from dataclasses import dataclass

import harness
from compatibility.table import HERE, MARK

PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
NAMESPACES = ["--map-root-user", "--mount", "--uts", "--ipc", "--net", "--pid", "--mount-proc"]
PRIVATE = ["unshare", *NAMESPACES, "--kill-child"]
# This ends the line's whole process group, and does so before the harness gives up on the shell.
DEADLINE = ["timeout", "--signal=KILL", harness.TIMEOUT_SECONDS - 10]


class Unavailable(Exception):
    """The machine lacks something that the line needs natively."""


@dataclass
class Outcome:
    stderr: str
    statuses: list[int]
    line_status: int
    stdout: str
    files: dict


class Runner:
    """All runs use the same paths, so that output may hold them."""

    def __init__(self, run, root, files):
        self.run = run
        self.files = files
        self.work = root / "work"
        self.records = root / "records"

    def natively(self, case):
        if case.private and (probe := self.run([*PRIVATE, "true"])).status != 0:
            raise Unavailable(probe.stderr)
        outcome = self.launch(case, "env")
        if outcome.line_status == harness.SKIP_STATUS:
            raise Unavailable(outcome.stderr)
        return outcome

    def under_ratel(self, case, ratel, options):
        """Also returns the statistics of each marked command that left any."""
        command = shlex.join(map(str, [ratel, "run", *options]))
        outcome = self.launch(case, f"{command} --stats {shlex.quote(str(self.records))}/$$.json")
        texts = [path.read_text() for path in self.records.glob("*.json")]
        return outcome, [json.loads(text) for text in texts if text]

    def launch(self, case, launcher):
        for directory in (self.work, self.records):
            if directory.exists():
                shutil.rmtree(directory)
        statuses = self.records / "statuses"
        # The file is opened first, because the command may change the root directory.
        marked = f"""#!/bin/sh
            exec 9>> {shlex.quote(str(statuses))}
            {launcher} "$@" 9>&-
            echo $? >&9
        """
        harness.populate(self.records, {"marked": marked, "statuses": ""})
        harness.populate(self.work, self.files)

        script = MARK.sub(shlex.quote(str(self.records / "marked")) + " ", case.script)
        shell = ["bash", "-c", f"source {shlex.quote(str(HERE / 'prelude.sh'))}\n{script}"]
        result = self.run(
            [*DEADLINE, *(PRIVATE if case.private else []), *shell],
            env={"PATH": PATH, "HOME": str(self.work), "TERM": "xterm", "TZ": "UTC"},
            cwd=self.work,
            start_new_session=True,
        )
        return Outcome(
            stderr=result.stderr,
            statuses=[int(status) for status in statuses.read_text().split()],
            line_status=result.status,
            stdout=result.stdout,
            files=harness.snapshot(self.work),
        )
