"""Line charts, written to a file without a display."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

Line = tuple[Sequence[float], Sequence[float]]

FORMATS = (".png", ".svg", ".pdf")
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    lines: Mapping[str, Line]
    title: str = ""
    log_x: bool = False
    log_y: bool = False
    rings: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For some of the lines, the places of the points to draw a ring round."""


def draw(path: Path, panels: Sequence[Panel], remark: str = "") -> None:
    """Draw the panels side by side. They must hold lines of the same names, in the same order."""
    legend_width = max(1.6, 0.6 + 0.07 * max(map(len, panels[0].lines), default=0))
    figure = Figure(figsize=(4.4 * len(panels) + legend_width, 3.6), dpi=110, layout="constrained")
    palette = colormaps["tab10"]
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), place)
        for index, (name, (x, y)) in enumerate(panel.lines.items()):
            dashes = _DASHES[index // palette.N % len(_DASHES)]
            colour = palette(index % palette.N)
            (line,) = axes.plot(x, y, dashes, color=colour, linewidth=1.3)
            if rings := panel.rings.get(name):
                line.set(marker="o", markevery=list(rings), markersize=4, markerfacecolor="white")
            elif len(x) == 1:
                line.set(marker="o", markersize=5)
        axes.set_title(panel.title, fontsize="medium")
        axes.set_xlabel(panel.x_label)
        axes.set_ylabel(panel.y_label, parse_math=False)
        axes.set_xscale("log" if panel.log_x else "linear")
        axes.set_yscale("log" if panel.log_y else "linear")
        axes.grid(alpha=0.25)
    handles, names = figure.axes[0].get_lines(), list(panels[0].lines)
    legend = figure.legend(
        handles, names, loc="outside right upper", frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # Users' names may hold dollar signs.
    if remark:
        figure.supxlabel(remark, fontsize="small")
    figure.savefig(path)
