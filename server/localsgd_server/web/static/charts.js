import { byId, element, own, setText } from "./dom.js";
import { whole } from "./format.js";
import { choose, DARK, loadPlotly, markPartial, offerLogScale, plot, spansDecades, themed, TOUCH, trace } from "./plot.js";

export class Charts {
  #curves;
  #colours;
  #hasWorst = false;
  #metric = null;

  /** `colours` maps the name of each client that has its own curve to its colour. */
  constructor(curves, colours) {
    this.#curves = curves;
    this.#colours = colours;
    loadPlotly();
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
    await loadPlotly();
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

    this.#plot(id, lines, { logarithmic: offerLogScale(byId(`${id}-log`), lines) });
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
    const { range, rounds } = this.#curves;
    const shown = range ?? { first: 0, last: Math.max(rounds.at(-1)?.round ?? 0, 1) };
    plot(byId(id), lines, { ...shown, ...scale }, (range) => this.#curves.reload({ range }));
  }
}
