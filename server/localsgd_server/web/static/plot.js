import { element } from "./dom.js";
import { shareOfSites } from "./format.js";
import { hideReadout, showReadout } from "./readout.js";

export const DARK = matchMedia("(prefers-color-scheme: dark)");
export const TOUCH = matchMedia("(pointer: coarse)");
export const PALETTE = ["#4c78f0", "#ee8a2b", "#21a67a", "#d9539b", "#8f66e0", "#23a8cf", "#b39b12", "#e0524a", "#76a82f", "#a8765a"];

let plotlyLoaded;

/** A page is useful before this large script has arrived. */
export const loadPlotly = () =>
  (plotlyLoaded ??= new Promise((onload) =>
    document.head.append(element("script", { src: new URL("plotly.min.js", import.meta.url), onload })),
  ));

export const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Draw `lines` from round `view.first` to `view.last`. `zoom` gets the rounds that the user asks for, or null for all. */
export function plot(chart, lines, view, zoom) {
  const wasDrawn = chart.classList.contains("drawn");
  if (!chart.classList.toggle("drawn", lines.some((line) => line.y.some((y) => y !== null)))) {
    Plotly.purge(chart);
    return;
  }
  Plotly.react(chart, lines, layoutFor(view), { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
  if (wasDrawn) return;
  chart.on("plotly_hover", (event) => showReadout(chart, event));
  chart.on("plotly_click", (event) => showReadout(chart, event)); // A tap is no hover.
  if (!TOUCH.matches) chart.on("plotly_unhover", hideReadout);
  chart.on("plotly_doubleclick", () => zoom(null));
  chart.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
    if (from === undefined) return;
    const first = Math.max(Math.floor(from), 0);
    zoom({ first, last: Math.max(Math.ceil(to), first + 1) });
  });
}

/** Enable the checkbox if the lines allow a log scale, and return whether it is ticked. */
export function offerLogScale(checkbox, lines) {
  checkbox.disabled = lines.some((line) => line.y.some((y) => y !== null && y <= 0));
  checkbox.checked &&= !checkbox.disabled;
  checkbox.parentElement.title = checkbox.disabled ? "A log scale cannot show zero or negative values" : "";
  return checkbox.checked;
}

/** A value that is absent or not finite leaves a gap. One between two gaps is drawn as a dot. */
export function trace(name, points, value, line) {
  const y = points.map((point) => value(point) ?? null);
  const dotted = (i) => y.length <= 12 || (y[i - 1] ?? y[i + 1] ?? null) === null;
  const size = y.map((_, i) => (dotted(i) ? 2 * line.width + 1.5 : 0));
  return {
    name,
    hoverinfo: "none",
    cliponaxis: false,
    x: points.map((point) => point.round),
    y,
    mode: y.some((known, i) => known !== null && size[i]) ? "lines+markers" : "lines",
    marker: { size, color: line.color, opacity: 1, line: { width: 0 } },
    line,
  };
}

/** Ring each point of an overall line that covers fewer sites than the run had then. */
export function markPartial(line, points, covered) {
  const notes = points.map((point) => shareOfSites(covered(point), point.sites));
  if (!notes.some(Boolean)) return;
  const { size, color } = line.marker;
  Object.assign(line, { customdata: notes, mode: "lines+markers" });
  Object.assign(line.marker, {
    size: notes.map((note, i) => (note ? 6 : size[i])),
    color: notes.map((note) => (note ? themed("card") : color)),
    line: { color: themed("warn"), width: notes.map((note) => (note ? 1.5 : 0)) },
  });
}

export function spansDecades(values) {
  const finite = values.filter((value) => value !== null);
  return Math.min(...finite) > 0 && Math.max(...finite) > 30 * Math.min(...finite);
}

function layoutFor({ first, last, logarithmic, fromZero }) {
  const grid = { gridcolor: themed("line"), zeroline: false, automargin: true };
  return {
    margin: { l: 44, r: 14, t: 6, b: 24, pad: 5 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("muted") },
    showlegend: false,
    // On a phone, a drag has to scroll the page.
    dragmode: TOUCH.matches ? false : "zoom",
    hovermode: "x",
    xaxis: {
      ...grid,
      showgrid: false,
      range: [first, last + (last - first) / 100],
      dtick: last - first < 6 ? 1 : undefined,
      showspikes: true,
      spikemode: "across",
      spikecolor: themed("muted"),
      spikethickness: 1,
    },
    yaxis: {
      ...grid,
      type: logarithmic ? "log" : "linear",
      rangemode: fromZero ? "tozero" : "normal",
      fixedrange: true,
      nticks: logarithmic && fromZero ? 4 : 6,
      exponentformat: "e",
      minorloglabels: "complete",
    },
  };
}

/** Offer `names`, and keep what the user has picked. */
export function choose(select, names, preferred) {
  const offered = [...select.options].map((option) => option.value);
  if (JSON.stringify(offered) !== JSON.stringify(names)) select.replaceChildren(...names.map((name) => new Option(name, name)));
  const wanted = [select.dataset.picked, preferred, names[0]].find((name) => names.includes(name));
  if (select.value !== wanted) select.value = wanted;
  select.hidden = !names.length;
  return select.value;
}
