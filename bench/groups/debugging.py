"""What gdb adds to a run in which it never has a reason to stop."""

from dataclasses import replace
from pathlib import Path

from groups import cpu, defences
from measuring import Launcher
from results import WITH, WITHOUT
from rounds import Row

UNDER_GDB = str(Path(__file__).resolve().parents[1] / "under-gdb")
COMMANDS = {"a breakpoint": "break abort", "a watchpoint": "watch -location *(long *)$sp"}
COMPUTING = ["bzip2", "Lua"]


def rows(ratel: Launcher) -> list[Row]:
    def debugged(row: Row, point: str, command: str) -> Row:
        launchers = [
            Launcher(WITHOUT, ratel.prefix, has_stats=True),
            Launcher(WITH, (UNDER_GDB, command, *ratel.prefix), has_stats=True),
        ]
        return replace(row, name=f"gdb with {point}: {row.name}", launchers=launchers)

    computing = [defences.shortened(row) for row in cpu.ROWS if row.name in COMPUTING]
    return [debugged(row, *point) for point in COMMANDS.items() for row in computing]
