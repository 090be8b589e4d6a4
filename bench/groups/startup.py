"""Short programs, from start to exit."""

from groups.jits import java_program
from measuring import Measure, Program, whole_run
from rounds import Row
from scratch import WORKLOADS, Scratch, installed

TRUE, PYTHON, TORCH = "`/bin/true`", "`python3 -c pass`", "`import torch`"
JAVA, NODE = "A small Java program", "A small Node script"


def true(scratch: Scratch) -> Measure:
    return whole_run(scratch, Program(["/bin/true"]))


def python(scratch: Scratch) -> Measure:
    return whole_run(scratch, Program([installed("python3"), "-c", "pass"]))


def torch(scratch: Scratch) -> Measure:
    return whole_run(scratch, Program([installed("python3"), "-c", "import torch"]))


def java(scratch: Scratch) -> Measure:
    return java_program(scratch, "Words")


def node(scratch: Scratch) -> Measure:
    command = [installed("node"), str(WORKLOADS / "words.js")]
    return whole_run(scratch, Program(command))


# The shortest need more rounds for a steady median.
ROWS = [
    Row(name, "ms", prepare, rounds_factor, keywords="start to exit, peak resident")
    for name, prepare, rounds_factor in [
        (TRUE, true, 10),
        (PYTHON, python, 5),
        (TORCH, torch, 1),
        (JAVA, java, 2),
        (NODE, node, 2),
    ]
]
