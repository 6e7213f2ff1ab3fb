import { byId, element, own, setText } from "./dom.js";
import { shareOfSites, whole } from "./format.js";
import { hideReadout, showReadout } from "./readout.js";

const DARK = matchMedia("(prefers-color-scheme: dark)");
const TOUCH = matchMedia("(pointer: coarse)");

// The page is useful before this large script has arrived.
const plotlyLoaded = new Promise((resolve) =>
  document.head.append(element("script", { src: new URL("plotly.min.js", import.meta.url), onload: resolve })),
);

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export class Charts {
  #curves;
  #colours;
  #hasWorst = false;
  #metric = null;

  /** `colours` maps the name of each client that has its own curve to its colour. */
  constructor(curves, colours) {
    this.#curves = curves;
    this.#colours = colours;
    const draw = () => this.draw();
    DARK.addEventListener("change", draw);
    for (const id of ["training", "evaluation"]) {
      byId(`${id}-log`).onchange = draw;
      byId(`${id}-metric`).onchange = ({ target }) => {
        target.dataset.picked = target.value;
        draw();
      };
    }
    byId("unzoom").onclick = () => curves.reload({ range: null });
  }

  /** Draw this evaluation metric, unless the user has picked another. */
  prefer(metric) {
    if (metric === this.#metric) return;
    this.#metric = metric;
    this.draw();
  }

  async draw() {
    await plotlyLoaded;
    const { rounds, evaluations, every, range } = this.#curves;
    this.#hasWorst = false;
    this.#metricChart("training", rounds, "loss");
    this.#metricChart("evaluation", evaluations, this.#metric ?? "accuracy");
    for (const field of ["drift", "heterogeneity", "local_steps"]) {
      const style = { color: themed("accent"), width: 1.8, shape: field === "local_steps" ? "hv" : "linear" };
      const line = trace(field.replace("_", " "), rounds, (point) => point[field], style);
      if (field !== "local_steps") markPartial(line, rounds, (point) => point.counted);
      this.#plot(field, [line], { fromZero: true, logarithmic: field !== "local_steps" && spansDecades(line.y) });
    }
    this.#legend();
    byId("legend-row").hidden = !rounds.length && !range;
    byId("unzoom").hidden = !range;
    const hint = TOUCH.matches || range ? "" : "Drag across a chart to zoom.";
    setText(byId("sampling"), every > 1 ? `One round in ${whole(every)} is drawn. ${hint}` : hint);
  }

  #metricChart(id, history, preferred) {
    const names = [...new Set(history.flatMap((point) => Object.keys(point.metrics)))];
    const metric = choose(byId(`${id}-metric`), names, preferred);
    const points = history.filter((point) => Object.hasOwn(point.metrics, metric));
    const lines = [...this.#colours].map(([name, color]) =>
      trace(name, points, (point) => own(own(point.clients, name), metric), { color, width: 1.2 }),
    );
    if (points.some(({ worst }) => own(worst, metric) && !this.#colours.has(worst[metric].name))) {
      const style = { color: themed("muted"), width: 1.5, dash: "dot" };
      lines.push(trace("worst site", points, (point) => own(point.worst, metric)?.value, style));
      this.#hasWorst = true;
    }
    const overall = trace("overall", points, (point) => own(point.metrics, metric), { color: themed("text"), width: 2.4 });
    markPartial(overall, points, (point) => (point.central?.includes(metric) ? point.sites : own(point.covered, metric)));
    lines.push(overall);

    const log = byId(`${id}-log`);
    log.disabled = lines.some((line) => line.y.some((y) => y !== null && y <= 0));
    log.checked &&= !log.disabled;
    log.parentElement.title = log.disabled ? "A log scale cannot show zero or negative values" : "";
    this.#plot(id, lines, { logarithmic: log.checked });
  }

  #legend() {
    const entries = [["overall", "var(--text)"], ...this.#colours];
    if (this.#hasWorst) entries.push(["worst site", "repeating-linear-gradient(90deg, var(--muted) 0 2px, #0000 2px 4px)"]);
    const partial = [...document.querySelectorAll(".chart.drawn")].some((chart) => chart.data.at(-1).customdata);
    byId("legend").replaceChildren(
      ...entries.map(([name, background]) => element("span", {}, element("i", { style: { background } }), name)),
      partial ? element("span", {}, element("i", { className: "partial" }), "lacks a site") : "",
      this.#colours.size ? "" : element("span", {}, "Tick a site in the table to draw its own curves."),
    );
  }

  #plot(id, lines, scale) {
    const chart = byId(id);
    const wasDrawn = chart.classList.contains("drawn");
    if (!chart.classList.toggle("drawn", lines.some((line) => line.y.some((y) => y !== null)))) {
      Plotly.purge(chart);
      return;
    }
    const layout = layoutFor(this.#curves, scale);
    Plotly.react(chart, lines, layout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
    if (wasDrawn) return;
    chart.on("plotly_hover", (event) => showReadout(chart, event));
    chart.on("plotly_click", (event) => showReadout(chart, event)); // A tap is no hover.
    if (!TOUCH.matches) chart.on("plotly_unhover", hideReadout);
    chart.on("plotly_doubleclick", () => this.#curves.reload({ range: null }));
    chart.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
      if (from === undefined) return;
      const first = Math.max(Math.floor(from), 0);
      this.#curves.reload({ range: { first, last: Math.max(Math.ceil(to), first + 1) } });
    });
  }
}

/** A value that is absent or not finite leaves a gap. One between two gaps is drawn as a dot. */
function trace(name, points, value, line) {
  const y = points.map((point) => value(point) ?? null);
  const dotted = (i) => y.length <= 12 || (y[i - 1] ?? y[i + 1] ?? null) === null;
  const size = y.map((_, i) => (dotted(i) ? 2 * line.width + 1.5 : 0));
  return {
    name,
    hoverinfo: "none",
    x: points.map((point) => point.round),
    y,
    mode: y.some((known, i) => known !== null && size[i]) ? "lines+markers" : "lines",
    marker: { size, color: line.color, opacity: 1, line: { width: 0 } },
    line,
  };
}

/** Ring each point of an overall line that covers fewer sites than the run had then. */
function markPartial(line, points, covered) {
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

function spansDecades(values) {
  const finite = values.filter((value) => value !== null);
  return Math.min(...finite) > 0 && Math.max(...finite) > 30 * Math.min(...finite);
}

function layoutFor({ range, rounds }, { logarithmic, fromZero }) {
  const [first, last] = range ? [range.first, range.last] : [0, Math.max(rounds.at(-1)?.round ?? 0, 1)];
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
function choose(select, names, preferred) {
  const offered = [...select.options].map((option) => option.value);
  if (JSON.stringify(offered) !== JSON.stringify(names)) select.replaceChildren(...names.map((name) => new Option(name, name)));
  const wanted = [select.dataset.picked, preferred, names[0]].find((name) => names.includes(name));
  if (select.value !== wanted) select.value = wanted;
  select.hidden = !names.length;
  return select.value;
}
