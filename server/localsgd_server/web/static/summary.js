import { byId, element, own, setProse, setText, showText } from "./dom.js";
import { bytes, configValue, duration, listing, moment, number, sentence, shareOfSites, whole } from "./format.js";

const METRIC_TILES = 3;
const ABSENT_STATES = ["lost", "excluded", "late", "left"];
const ROUND_LENGTHS = { steps: "fixed", auto: "chosen automatically", epochs: "set by local_epochs", seconds: "set by round_seconds" };

const absentSites = (status) => status.clients.filter(({ state }) => ABSENT_STATES.includes(state)).map(({ name }) => name);

/** The sites that a finished run ended without. */
export const finishedWithout = (status) => (status.state === "finished" ? absentSites(status) : []);

/** `now` is the coordinator's clock, which need not agree with this machine's. */
export function showSummary(status, now, cancelled) {
  setText(byId("headline"), headline(status, cancelled));
  setProse(byId("reason"), sentence(status.reason, status.clients));
  setText(byId("finish"), finish(status, now));
  byId("progress").value = status.state === "finished" ? 1 : status.round / (status.rounds || 1);
  byId("tiles").replaceChildren(...metricTiles(status), ...runTiles(status));
  setText(byId("facts"), facts(status).join("  ·  "));
  showText(byId("advice"), status.advice);
  byId("in-force").replaceChildren(...status.in_force.map((text) => setProse(element("li"), text)));
}

function headline(status, cancelled) {
  const { state, round, rounds } = status;
  const absent = finishedWithout(status);
  const without = absent.length ? `, without ${listing(absent)}` : "";
  if (state === "finished" && !rounds) return `Evaluated, with no training${without}`;
  if (state === "finished") return `Finished after ${whole(round)} ${round === 1 ? "round" : "rounds"}${without}`;
  if (state === "failed") return `${cancelled ? "Cancelled" : "Failed"} ${round ? `after round ${whole(round)}` : "before the first round"}`;
  if (state === "stopping") return `Stopping after round ${whole(round)}`;
  if (state === "waiting" && !round) return "Waiting to start";
  return `${whole(round)} of ${whole(rounds)} rounds`;
}

function finish({ state, estimated_finish: end }, now) {
  if (state !== "training" || end === null) return "";
  const left = Math.max(end - now, 1);
  return `About ${duration(left)} left, until ${moment(Date.now() / 1000 + left, { seconds: false })}`;
}

function facts({ algorithm, secure_aggregation: secure, config, round, complete_round: complete, rollbacks, kept_rounds: kept }) {
  const values = Object.entries(config).map(([name, value]) => `${name} = ${configValue(value)}`);
  return [
    `Algorithm: ${algorithm}`,
    secure && "Secure aggregation: the coordinator sees only sums",
    values.length && `Config: ${values.join(", ")}`,
    complete !== null && complete < round && `Last round with every site: ${whole(complete)}`,
    rollbacks && `Rollbacks: ${whole(rollbacks)}`,
    kept.length && `Kept rounds: ${listing(kept, 12)}`,
  ].filter(Boolean);
}

function metricTiles({ metrics, metric, coverage, evaluation, best_round: best }) {
  const evaluated = (name) => own(evaluation?.metrics, name) !== undefined;
  // After the metric that picks the best model comes any that is not finite.
  const rank = ([name, value]) => (name === metric ? 0 : value === null ? 1 : evaluated(name) ? 2 : 3);
  const shown = Object.entries(metrics).sort((a, b) => rank(a) - rank(b)).slice(0, METRIC_TILES);
  return shown.map(([name, value]) => {
    const worst = own(evaluation?.worst, name);
    const source = evaluated(name) ? "held-out data" : name.startsWith("train_") ? "training data" : "";
    const notes = [
      name === metric && best !== null && `best in round ${whole(best)}`,
      worst ? `worst: ${worst.name}, ${number(worst.value)}` : source,
    ];
    return tile([name], number(value), notes, { alarming: value === null, coverage: own(coverage, name) });
  });
}

function runTiles(status) {
  const { clients } = status;
  const count = (state) => clients.filter((client) => client.state === state).length;
  const trouble = ABSENT_STATES.filter(count).map((state) => `${whole(count(state))} ${state === "left" ? "left the run" : state}`);
  const examples = clients.reduce((sum, client) => sum + client.examples, 0);
  const present = clients.length - absentSites(status).length;
  const sites = present < clients.length ? `${whole(present)} of ${whole(clients.length)}` : whole(present);
  const orDash = (value, format) => (value === null ? "–" : format(value));
  return [
    tile(["sites"], sites, [trouble.join(", ") || `${whole(examples)} examples`], { alarming: count("lost") + count("excluded") > 0 }),
    tile(["time per round"], orDash(status.round_seconds, duration), [status.model_bytes && `${bytes(status.model_bytes)} model`]),
    tile(["local steps H"], orDash(status.local_steps || null, whole), [ROUND_LENGTHS[status.round_length]]),
    heterogeneityTile(status),
  ];
}

function heterogeneityTile({ heterogeneity, heterogeneity_biased: biased, clients, round }) {
  const label = ["heterogeneity σ", element("sub", {}, "f"), "²"];
  if (heterogeneity === null) return tile(label, "–", []);
  const absent = clients.filter((client) => client.last_round < round).map(({ name }) => name);
  const coverage = { sites: clients.length - absent.length, of: clients.length, absent };
  return tile(label, number(heterogeneity), [biased ? "a biased estimate" : "from control variates"], { coverage });
}

function tile(label, value, notes, { alarming = false, coverage } = {}) {
  return element(
    "div",
    {},
    element("dt", {}, ...label),
    element("dd", { className: alarming ? "value bad" : "value" }, value),
    coverage?.sites < coverage?.of ? coverageNote(coverage) : "",
    ...notes.filter(Boolean).map((note) => element("dd", { className: "note" }, note)),
  );
}

function coverageNote({ sites, of, absent }) {
  const text = `${shareOfSites(sites, of)}, without ${listing(absent, 2, of - sites)}`;
  return element("dd", { className: "note coverage", title: `Without ${listing(absent, 20, of - sites)}` }, text);
}

export function showLog(log) {
  for (const [group, events] of Object.entries(log)) {
    byId(group).replaceChildren(
      ...events.map(({ time, kind, client, message }) => {
        const label = group === "faults" ? [element("b", {}, kind), " "] : [];
        const text = client && !message.split(/[\s:,;]/).includes(client) ? `${client}: ${message}` : message;
        return element("li", {}, element("time", {}, moment(time)), element("span", {}, ...label, setProse(element("span"), text)));
      }),
    );
  }
}
