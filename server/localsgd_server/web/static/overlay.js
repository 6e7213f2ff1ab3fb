import { showRefusal } from "./actions.js";
import { Curves } from "./curves.js";
import { byId, element, own, setProse, setText } from "./dom.js";
import { bytes, configValue, duration, epsilonText, number, whole } from "./format.js";
import { choose, DARK, loadPlotly, markPartial, offerLogScale, PALETTE, plot, trace } from "./plot.js";
import { request, Unreachable } from "./request.js";
import { pill, runLink, runPath } from "./runs.js";

// A comparison reads every one of its runs, so it follows a run's rounds only this often.
const REFRESH_MS = 5000;

/** Several runs: the table of `localsgd compare`, and the curves of the best of them. */
export class Overlay {
  #runs = [];
  #comparison = null;
  /** For each run that is drawn: its `curves`, its `colour`, and the `progress` that they show. */
  #drawn = new Map();
  #range = null;
  #asked = { what: "", progress: "", at: 0 };
  #frame = null;

  constructor(chooseRuns) {
    const draw = () => this.#draw();
    DARK.addEventListener("change", draw);
    byId("evaluation-log").onchange = byId("training-log").onchange = draw;
    for (const id of ["evaluation-metric", "training-metric"]) {
      byId(id).onchange = ({ target }) => {
        target.dataset.picked = target.value;
        draw();
        this.show(this.#runs);
      };
    }
    byId("unzoom").onclick = () => this.#zoom(null);
    byId("clear").onclick = () => chooseRuns([]);
  }

  /** Take the queue's entries of the runs to compare. Only a change in them causes a request. */
  show(runs) {
    this.#runs = runs;
    byId("comparison").hidden = !runs.length;
    const what = JSON.stringify([runs.map(({ name, state }) => [name, state]), this.#pickedMetric()]);
    const progress = JSON.stringify(runs.map(({ round, metrics }) => [round, metrics]));
    const asked = this.#asked;
    if (what === asked.what && (progress === asked.progress || Date.now() < asked.at + REFRESH_MS)) return;
    this.#asked = { what, progress, at: Infinity };
    if (runs.length) this.#fetch(this.#asked);
    else [this.#comparison, this.#drawn, this.#range] = [null, new Map(), null];
  }

  /** Ask for everything again, as after a lost connection. */
  reload() {
    this.#asked = { what: "", progress: "", at: 0 };
    for (const each of this.#drawn.values()) each.progress = null;
  }

  #pickedMetric() {
    const { picked } = byId("evaluation-metric").dataset;
    return this.#runs.some(({ metrics }) => own(metrics, picked) !== undefined) ? picked : null;
  }

  async #fetch(asked) {
    loadPlotly();
    const query = new URLSearchParams(this.#runs.map(({ name }) => ["run", name]));
    if (this.#pickedMetric()) query.set("metric", this.#pickedMetric());
    const reply = await request(`compare?${query}`, { patient: true, credentials: "same-origin" })
      .then((response) => response.json())
      .catch((error) => (error instanceof Unreachable ? null : showRefusal(error.message)));
    asked.at = Date.now();
    if (asked !== this.#asked || !reply?.runs) return;
    this.#comparison = reply;
    this.#follow(reply.runs.filter(({ folder }) => folder).slice(0, PALETTE.length));
    this.#showTable();
    this.#draw();
  }

  /** Keep curves of these runs and no others. A run keeps its colour while it is among them. */
  #follow(runs) {
    for (const name of this.#drawn.keys()) if (!runs.some((run) => run.name === name)) this.#drawn.delete(name);
    for (const { name, state, round, metrics } of runs) {
      if (!this.#drawn.has(name)) {
        const colour = PALETTE.find((each) => ![...this.#drawn.values()].some((other) => other.colour === each));
        this.#drawn.set(name, { colour, curves: new Curves(() => this.#draw(), `${runPath(name)}curves`) });
      }
      const each = this.#drawn.get(name);
      const progress = JSON.stringify([state, round, metrics]);
      // Starting over also drops rounds that a rollback has discarded.
      if (each.progress !== progress) each.curves.reload({ range: this.#range });
      each.progress = progress;
    }
  }

  #zoom(range) {
    this.#range = range;
    for (const { curves } of this.#drawn.values()) curves.reload({ range });
  }

  /** Ten runs' curves arrive at about the same time, and are drawn once. */
  async #draw() {
    await loadPlotly();
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => {
      if (!this.#comparison) return;
      const samples = [...this.#drawn.values()].map(({ curves }) => curves);
      const view = this.#range ?? { first: 0, last: Math.max(1, ...samples.map(({ rounds }) => rounds.at(-1)?.round ?? 0)) };
      const lines = [
        ...this.#chart("evaluation", "evaluations", this.#comparison.metric, view),
        ...this.#chart("training", "rounds", "loss", view),
      ];
      const every = Math.max(...samples.map((sample) => sample.every));
      const remarks = [
        this.#comparison.runs.filter(({ folder }) => folder).length > samples.length && `The first ${samples.length} runs are drawn.`,
        every > 1 && `Of the longest, one round in ${whole(every)} is drawn.`,
        lines.some(({ line }) => line.dash === "dot") && "A run with caveats is dotted.",
        lines.some((line) => line.customdata) && "A ring marks a value that lacks a site.",
      ];
      setText(byId("drawn"), remarks.filter(Boolean).join(" "));
      byId("unzoom").hidden = !this.#range;
    });
  }

  #chart(id, table, preferred, view) {
    const histories = [...this.#drawn].map(([name, { colour, curves }]) => [name, colour, curves[table]]);
    const names = new Set(histories.flatMap(([, , history]) => history.flatMap((point) => Object.keys(point.metrics))));
    const metric = choose(byId(`${id}-metric`), [...names], preferred);
    const lines = histories.toReversed().map(([name, color, history]) => {
      const points = history.filter((point) => Object.hasOwn(point.metrics, metric));
      const dash = this.#comparison.runs.find((run) => run.name === name).caveats.length ? "dot" : "solid";
      const line = trace(name, points, (point) => point.metrics[metric], { color, dash, width: 1.8 });
      markPartial(line, points, (point) => (point.central?.includes(metric) ? point.sites : own(point.covered, metric)));
      return line;
    });
    plot(byId(id), lines, { ...view, logarithmic: offerLogScale(byId(`${id}-log`), lines) }, (range) => this.#zoom(range));
    return lines;
  }

  #showTable() {
    const { metric, mode, differing, runs } = this.#comparison;
    setText(byId("ranking"), metric ? `best first by ${metric}; ${mode === "max" ? "higher" : "lower"} is better` : "");
    const isPrivate = runs.some(({ epsilon }) => epsilon !== null);
    const headings = ["Run", ...differing, "State", "Rounds done", "Best", "Final", ...(isPrivate ? ["Spent ε"] : []), "Time", "Traffic", "Caveats"];
    byId("compared").tHead.replaceChildren(element("tr", {}, ...headings.map((text) => element("th", {}, text))));
    byId("compared").tBodies[0].replaceChildren(...runs.map((run) => this.#row(run, differing, isPrivate)));
  }

  #row(run, differing, isPrivate) {
    const cell = (text) => element("td", { title: text }, text);
    const score = (of, last) => (of ? number(of.value) + (of.round === last ? "" : ` (round ${whole(of.round)})`) : "–");
    const swatch = element("i", { style: { background: this.#drawn.get(run.name)?.colour ?? "none" } });
    return element(
      "tr",
      {},
      element("td", {}, swatch, runLink(run.name)),
      ...differing.map((name) => cell(configValue(own(run.settings, name) ?? "–"))),
      element("td", {}, pill(run.state)),
      ...[whole(run.round), score(run.best), score(run.final, run.round)].map(cell),
      isPrivate ? cell(run.epsilon === null ? "–" : epsilonText(run.epsilon)) : "",
      ...[run.round ? duration(run.seconds) : "–", run.bytes ? bytes(run.bytes) : "–"].map(cell),
      setProse(element("td", { className: "prose caveats" }), run.caveats.map(({ text }) => text).join("; ")),
    );
  }
}
