"""What `ratel profile` adds to a run."""

from dataclasses import replace

from groups import defences, operations
from measuring import Launcher
from results import WITH, WITHOUT
from rounds import Row

RECORDING = "Recording"
CALLS = {"an OCALL": defences.EXITING, "an exitless call": ()}


def recorded(row: Row, ratel: Launcher, options: tuple[str, ...] = ()) -> Row:
    """The profile goes to the workshop, which is the working directory."""
    program, _, *rest = ratel.prefix
    launchers = [
        Launcher(name, (program, command, *rest, *options), has_stats=True)
        for name, command in [(WITHOUT, "run"), (WITH, "profile")]
    ]
    return replace(row, name=f"{RECORDING}: {row.name}", launchers=launchers, rounds_factor=3)


def rows(ratel: Launcher) -> list[Row]:
    calls = [
        recorded(operations.row(name, "µs", "calls null", 300), ratel, options)
        for name, options in CALLS.items()
    ]
    return [*calls, recorded(defences.paced_database(ratel), ratel)]
