"""The plot: each workload's time in each way of running it, over its native time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import figures
from page import TITLES
from results import DYNAMORIO, NATIVE, RATEL, SIGNED, Result

COLUMNS = [
    ["cpu", "ssbd", "jits", "startup", "commands", "servers", "parallel", "own"],
    ["calls", "files"],
]
# The colour, the marker, and the distance from the row's line.
STYLES = {
    DYNAMORIO: ("#e69f00", "s", -0.22),
    RATEL: ("#0072b2", "o", 0),
    SIGNED: ("#009e73", "D", 0.22),
}
ROW_INCHES, AXIS_ROWS = 0.19, 3
# Text stays text, and the same results give the same file.
SETTINGS = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}


def draw_group(axes: Any, rows: Sequence[Result]) -> None:
    for launcher, (colour, marker, offset) in STYLES.items():
        points = [
            (place + offset, spread)
            for place, row in enumerate(rows)
            if (
                spread := figures.round_by_round(
                    figures.times(row, launcher), figures.times(row, NATIVE)
                )
            )
        ]
        places = [place for place, _ in points]
        lows, highs = [spread.low for _, spread in points], [spread.high for _, spread in points]
        axes.hlines(places, lows, highs, color=colour, linewidth=1)
        middles = [spread.middle for _, spread in points]
        axes.plot(middles, places, marker, color=colour, markersize=3.5, label=launcher)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else (1, 1.2, 1.5, 2, 3, 5, 8)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), [row.name.replace("`", "") for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_title(TITLES[rows[0].group], loc="left", fontweight="bold")
    axes.grid(color="#e4e4e4", linewidth=0.5)


def draw(results: Sequence[Result], path: Path) -> None:
    def rows_of(group: str) -> list[Result]:
        return [row for row in results if row.group == group and NATIVE in row.samples]

    columns = [panels for groups in COLUMNS if (panels := [*filter(None, map(rows_of, groups))])]
    heights = [sum(len(rows) + AXIS_ROWS for rows in panels) for panels in columns]
    with matplotlib.rc_context(SETTINGS):
        size = 5.5 * max(1, len(columns)), ROW_INCHES * max(heights, default=0) + 0.7
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle("Time over native time: the median, and the lowest and highest round")
        grid = figure.add_gridspec(1, max(1, len(columns)))
        for index, panels in enumerate(columns):
            shares = [len(rows) for rows in panels]
            places = grid[index].subgridspec(len(panels), 1, height_ratios=shares)
            for place, rows in zip(places, panels, strict=True):
                draw_group(figure.add_subplot(place), rows)
        if columns:
            legend = figure.axes[0].get_legend_handles_labels()
            figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
