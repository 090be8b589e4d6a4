"""Short programs, from start to exit."""

from measuring import Measure, Program, whole_run
from rounds import Row
from scratch import WORKLOADS, Scratch, installed, output_of

TRUE, PYTHON = "`/bin/true`", "`python3 -c pass`"
JAVA, NODE = "A small Java program", "A small Node script"


def true(scratch: Scratch) -> Measure:
    return whole_run(scratch, Program(["/bin/true"]))


def python(scratch: Scratch) -> Measure:
    return whole_run(scratch, Program([installed("python3"), "-c", "pass"]))


def java(scratch: Scratch) -> Measure:
    output_of(installed("javac"), "-d", scratch.directory, WORKLOADS / "Words.java")
    command = [installed("java"), "-cp", str(scratch.directory), "Words"]
    options = "-sandbox2ro_threshold 0"
    return whole_run(scratch, Program(command, dynamorio_options=options))


def node(scratch: Scratch) -> Measure:
    command = [installed("node"), str(WORKLOADS / "words.js")]
    return whole_run(scratch, Program(command))


# The shortest need more rounds for a steady median.
ROWS = [
    Row(name, "ms", prepare, rounds_factor, keywords="start to exit, peak resident")
    for name, prepare, rounds_factor in [
        (TRUE, true, 10),
        (PYTHON, python, 2),
        (JAVA, java, 1),
        (NODE, node, 1),
    ]
]
