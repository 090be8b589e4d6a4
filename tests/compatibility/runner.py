"""Runs one line of the table, with a given command in place of each `@`."""

import itertools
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
NATIVELY = 'env "$@"'
NOT_AT_ALL = "true"
OTHER_ARGUMENTS = 78


class Unavailable(Exception):
    """The machine lacks something that the line needs natively."""


class BrokenLine(Exception):
    """Not an AssertionError, so that it also fails a program that is listed as an exception."""


def shell_words(argv):
    return shlex.join(map(str, argv))


def watching(command):
    every_variable = "$(env | sed 's/=.*//; s/^/--pass-env=/')"
    return f"""printf %s "$*" > {shell_words([command.folder / "arguments"])}
        {shell_words(command.init_argv())} {every_variable} -- "$@" """


def running(command, options):
    """The rest of the line works on the plaintext, which gets the changes that the image made."""
    update = ["rsync", "-aHAXU", "--open-noatime", "--checksum", "--modify-window=-1", "--delete"]
    return f"""(
        [ "$*" = "$(cat {shell_words([command.folder / "arguments"])})" ] || exit {OTHER_ARGUMENTS}
        {shell_words(command.copy_in_argv())} < /dev/null || exit
        {shell_words(command.run_argv(options))}
        status=$?
        {shell_words(command.copy_out_argv())} < /dev/null || exit
        {shell_words([*update, f"{command.copied_out}/", command.work])} && exit $status
    )"""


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
        self.root = root
        self.work = root / "work"
        self.records = root / "records"

    def natively(self, case):
        if case.private and (probe := self.run([*PRIVATE, "true"])).status != 0:
            raise Unavailable(probe.stderr)
        outcome = self.launch(case, NATIVELY)
        if outcome.line_status == harness.SKIP_STATUS:
            raise Unavailable(outcome.stderr)
        return outcome

    def under_ratel(self, case, ratel, options):
        """Also returns the statistics of each marked command that left any."""
        command = shell_words([ratel, "run", *options, "--stats", self.records])
        outcome = self.launch(case, f'{command}/$$.json "$@"')
        texts = [path.read_text() for path in self.records.glob("*.json")]
        return outcome, [json.loads(text) for text in texts if text]

    def signed(self, case, signed_command, options):
        """Each marked command gets an image of its own. `signed_command` is the fixture."""
        count = len(case.statuses)
        commands = [signed_command(self.work, self.root / f"signed-{n}") for n in range(count)]
        # `init` removes what it has seen being made, so it watches one command in each pass.
        for number, command in enumerate(commands):
            self.launch(case, *[NATIVELY] * number, watching(command), NOT_AT_ALL)
            command.sign()
        outcome = self.launch(case, *(running(command, options) for command in commands))
        # Those of the whole table would take gigabytes.
        for image in self.root.glob("signed-*/*.img"):
            image.unlink()
        if OTHER_ARGUMENTS in outcome.statuses:
            raise BrokenLine("the arguments differ from run to run, so no image can hold them")
        return outcome

    def launch(self, case, *launchers):
        """A launcher is shell code that runs "$@". The last one serves all remaining marks."""
        for directory in (self.work, self.records):
            if directory.exists():
                shutil.rmtree(directory)
        statuses = self.records / "statuses"
        # The file is opened first, because the command may change the root directory.
        scripts = {
            f"marked-{number}": f"""#!/bin/sh
                exec 9>> {shell_words([statuses])}
                {{ {launcher}; }} 9>&-
                echo $? >&9
            """
            for number, launcher in enumerate(launchers)
        }
        harness.populate(self.records, scripts | {"statuses": ""})
        harness.populate(self.work, self.files)

        names = itertools.chain(scripts, itertools.repeat([*scripts][-1]))
        script = MARK.sub(lambda _: shell_words([self.records / next(names)]) + " ", case.script)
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
