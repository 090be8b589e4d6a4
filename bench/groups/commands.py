"""Shell scripts, whose time goes to starting processes."""

import shutil
from dataclasses import replace

from measuring import Launcher, Measure, Outcome, Program, whole_run
from rounds import Row
from scratch import WORKLOADS, Scratch, installed, output_of

PIPELINES, BUILD = "A shell loop of pipelines", "`configure` and `make`"


def pipelines(scratch: Scratch) -> Measure:
    loop = f"for i in $(seq {scratch.scaled(50)}); do echo line $i | tr a-z A-Z | cut -c3-; done"
    return whole_run(scratch, Program([installed("sh"), "-c", loop]))


def build(scratch: Scratch) -> Measure:
    """A signed image builds in an encrypted directory."""
    project = shutil.copytree(WORKLOADS / "project", scratch.directory / "project")
    for tool in "autoheader", "autoconf":
        output_of("env", "-C", project, installed(tool))
    steps = (
        f"cd $(mktemp -d work/XXXXXX) && '{project}/configure' -q && make -s && ./words <Makefile"
    )
    program = Program([installed("sh"), "-c", steps], encrypted="work")

    def measure(launcher: Launcher) -> Outcome:
        directory = scratch.directory / f"build-{launcher.name}"
        (directory / "work").mkdir(parents=True, exist_ok=True)
        return whole_run(scratch, replace(program, directory=directory))(launcher)

    return measure


ROWS = [Row(PIPELINES, "ms", pipelines, 2), Row(BUILD, "s", build)]
