"""Programs that compile their own code, on long runs."""

from measuring import Measure, Program, whole_run
from rounds import Row
from scratch import WORKLOADS, Scratch, installed, output_of

JAVA, NODE, JAVA_THREADS = "Java", "Node", "Java with 20 threads"


def java_program(scratch: Scratch, name: str, *arguments: int) -> Measure:
    output_of(installed("javac"), "-d", scratch.directory, WORKLOADS / f"{name}.java")
    command = [installed("java"), "-cp", str(scratch.directory), name, *map(str, arguments)]
    return whole_run(scratch, Program(command, dynamorio_options="-sandbox2ro_threshold 0"))


def node(scratch: Scratch) -> Measure:
    command = [installed("node"), str(WORKLOADS / "mixed.js"), str(scratch.scaled(700))]
    return whole_run(scratch, Program(command))


ROWS = [
    Row(JAVA, "s", lambda scratch: java_program(scratch, "Mixed", scratch.scaled(800), 1)),
    Row(NODE, "s", node),
    Row(JAVA_THREADS, "s", lambda scratch: java_program(scratch, "Mixed", scratch.scaled(400), 20)),
]
