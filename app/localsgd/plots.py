"""Line charts, written as PNG without a display."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

Line = tuple[Sequence[float], Sequence[float]]

_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    lines: Mapping[str, Line]
    title: str = ""
    log_x: bool = False
    log_y: bool = False


def draw(path: Path, panels: Sequence[Panel]) -> None:
    """Draw the panels side by side. They must hold lines of the same names, in the same order."""
    figure = Figure(figsize=(4.4 * len(panels) + 1.6, 3.6), dpi=110, layout="constrained")
    palette = colormaps["tab10"]
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), place)
        for index, (name, (x, y)) in enumerate(panel.lines.items()):
            dashes = _DASHES[index // palette.N % len(_DASHES)]
            axes.plot(x, y, dashes, label=name, color=palette(index % palette.N), linewidth=1.3)
        axes.set_title(panel.title, fontsize="medium")
        axes.set_xlabel(panel.x_label)
        axes.set_ylabel(panel.y_label, parse_math=False)
        axes.set_xscale("log" if panel.log_x else "linear")
        axes.set_yscale("log" if panel.log_y else "linear")
        axes.grid(alpha=0.25)
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path)
