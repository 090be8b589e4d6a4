"""Short programs, from start to exit."""

from measuring import Measure, Program, whole_run
from rounds import Row
from workshop import WORKLOADS, Workshop, installed, output_of

TRUE, PYTHON = "`/bin/true`", "`python3 -c pass`"
JAVA, NODE = "A small Java program", "A small Node script"


def true(shop: Workshop) -> Measure:
    return whole_run(shop, Program(["/bin/true"]))


def python(shop: Workshop) -> Measure:
    return whole_run(shop, Program([installed("python3"), "-c", "pass"]))


def java(shop: Workshop) -> Measure:
    output_of(installed("javac"), "-d", shop.directory, WORKLOADS / "Words.java")
    command = [installed("java"), "-cp", str(shop.directory), "Words"]
    options = "-sandbox2ro_threshold 0"
    return whole_run(shop, Program(command, dynamorio_options=options))


def node(shop: Workshop) -> Measure:
    command = [installed("node"), str(WORKLOADS / "words.js")]
    return whole_run(shop, Program(command))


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
