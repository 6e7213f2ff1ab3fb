import { openDialog } from "./actions.js";
import { byId, element, own, setProse, setText } from "./dom.js";
import { configValue, number, whole } from "./format.js";
import { requestWithToken } from "./request.js";

const PAGE_ROWS = 50;

export const runPath = (name) => `runs/${encodeURIComponent(name)}/`;
export const runLink = (name) => element("a", { href: runPath(name) }, name);
export const pill = (state, label = state) => element("span", { className: "pill", dataset: { state } }, label);

const isPending = ({ state }) => state === "queued" || state === "running";
const variedText = ({ varied }) => Object.entries(varied).map(([name, value]) => `${name.replace(/^config\./, "")} = ${configValue(value)}`).join(", ");

/** The hub's runs. A row lasts as long as it is shown, so that the focus and a selection in it survive. */
export class RunTable {
  #choose;
  #rows = new Map();
  #limit = PAGE_ROWS;
  #runs = [];
  #chosen = [];
  #steerable = false;

  /** `choose` gets the names of the runs or sweeps to compare. */
  constructor(choose) {
    this.#choose = choose;
    byId("filter").oninput = () => this.#draw();
    byId("more").onclick = () => {
      this.#limit *= 4;
      this.#draw();
    };
  }

  show(runs, chosen, steerable) {
    [this.#runs, this.#chosen, this.#steerable] = [runs, chosen.map(({ name }) => name), steerable];
    this.#draw();
  }

  #draw() {
    const wanted = byId("filter").value.trim().toLowerCase();
    const matching = this.#runs.filter((run) => `${run.name} ${run.state} ${variedText(run)}`.toLowerCase().includes(wanted));
    const shown = matching.slice(0, this.#limit);
    this.#rows = new Map(shown.map((run) => [run.name, this.#fill(this.#rows.get(run.name) ?? this.#newRow(run), run)]));
    const rows = new Set(this.#rows.values());
    const body = byId("runs").tBodies[0];
    for (const row of [...body.rows]) if (!rows.has(row)) row.remove();
    [...rows].forEach((row, index) => body.rows[index] === row || body.insertBefore(row, body.rows[index] ?? null));
    setText(byId("shown"), this.#runs.length ? `${whole(shown.length)} of ${whole(this.#runs.length)} runs` : "No runs yet.");
    byId("more").hidden = shown.length === matching.length;
  }

  #newRow({ name, sweep }) {
    const onchange = ({ target }) => this.#choose(target.checked ? [...this.#chosen, name] : this.#chosen.filter((each) => each !== name));
    const compareSweep = () => {
      this.#choose([sweep]);
      byId("comparison").scrollIntoView({ block: "nearest" });
    };
    const sweepButton = sweep ? element("button", { className: "small", title: "Compare its runs", onclick: compareSweep }, sweep) : "";
    return element(
      "tr",
      {},
      element("td", {}, element("label", {}, element("input", { type: "checkbox", ariaLabel: `Compare ${name}`, onchange }), runLink(name))),
      element("td", {}, pill("")),
      element("td", { className: "sweep" }, sweepButton, element("span")),
      element("td", { className: "number" }),
      element("td"),
      element("td", { className: "prose muted" }),
      element("td", {}, element("button", { className: "small", ariaLabel: `Cancel ${name}`, onclick: () => this.#cancel(name, sweep) }, "Cancel…")),
    );
  }

  #fill(row, run) {
    const [name, state, sweep, round, latest, remark, actions] = row.cells;
    name.querySelector("input").checked = this.#chosen.includes(run.name);
    const incomplete = run.state === "finished" && run.incomplete;
    state.firstChild.dataset.state = incomplete ? "incomplete" : run.state;
    setText(state.firstChild, incomplete ? "finished, not with every site" : run.state);
    setText(sweep.lastChild, (sweep.title = variedText(run)));
    setText(round, run.rounds ? `${whole(run.round)} / ${whole(run.rounds)}` : "");
    const metric = [run.metric, ...Object.keys(run.metrics)].find((each) => own(run.metrics, each) !== undefined);
    setText(latest, metric === undefined ? "" : `${metric} ${number(run.metrics[metric])}`);
    setProse(remark, run.reason);
    actions.firstChild.hidden = !(this.#steerable && isPending(run));
    return row;
  }

  #cancel(name, sweep) {
    const others = this.#runs.filter((run) => sweep && run.sweep === sweep && run.name !== name && isPending(run));
    const [wholeSweep, label] = byId("whole-sweep").children;
    byId("whole-sweep").hidden = !others.length;
    wholeSweep.checked = false;
    setText(label, `and the rest of ${sweep}: ${whole(others.length)} more`);
    setText(byId("cancel-title"), `Cancel ${name}?`);
    openDialog("cancel-dialog", () => requestWithToken(`${runPath(wholeSweep.checked ? sweep : name)}cancel`, { method: "POST" }));
  }
}
