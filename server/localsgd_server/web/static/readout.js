import { element } from "./dom.js";
import { number, whole } from "./format.js";

// Plotly's own hover label neither wraps nor shrinks, and is not drawn at all if it does not fit.
const readout = element("div", { id: "readout", hidden: true });

/** Show each line's value at the round under the pointer, on the side of the chart away from it. */
export function showReadout(chart, { points }) {
  const round = points[0].x;
  const rows = chart.data.toReversed().flatMap(({ name, x, y, customdata: notes, line }) => {
    const index = x.indexOf(round);
    if ((y[index] ?? null) === null) return [];
    return [
      element("i", { style: { background: line.color } }),
      element("span", {}, name, notes?.[index] ? element("span", { className: "coverage" }, ` ${notes[index]}`) : ""),
      element("span", { className: "number" }, number(y[index])),
    ];
  });
  const [first, last] = chart.layout.xaxis.range;
  readout.className = round > (first + last) / 2 ? "left" : "right";
  readout.replaceChildren(element("b", {}, `Round ${whole(round)}`), ...rows);
  readout.hidden = false;
  chart.parentElement.append(readout);
}

export function hideReadout() {
  readout.hidden = true;
}

// A finger never leaves a chart as a mouse does.
document.addEventListener("pointerdown", hideReadout);
