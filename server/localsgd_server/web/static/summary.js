import { byId, element, own, setText, showText } from "./dom.js";
import { bytes, duration, moment, number, sentence, whole } from "./format.js";

const METRIC_TILES = 3;

/** `now` is the coordinator's clock, which need not agree with this machine's. */
export function showSummary(status, now) {
  setText(byId("headline"), headline(status));
  setText(byId("reason"), sentence(status.reason));
  setText(byId("finish"), finish(status, now));
  byId("progress").value = status.state === "finished" ? 1 : status.round / status.rounds;
  byId("tiles").replaceChildren(...metricTiles(status), ...runTiles(status));
  showText(byId("advice"), status.advice);
}

function headline({ state, round, rounds }) {
  if (state === "finished") return `Finished after ${whole(round)} ${round === 1 ? "round" : "rounds"}`;
  if (state === "failed") return round ? `Failed after round ${whole(round)}` : "Failed before the first round";
  if (state === "waiting" && !round) return "Waiting to start";
  return `${whole(round)} of ${whole(rounds)} rounds`;
}

function finish({ state, estimated_finish: end }, now) {
  if (state !== "training" || end === null) return "";
  const left = Math.max(end - now, 1);
  return `About ${duration(left)} left, until ${moment(Date.now() / 1000 + left, { seconds: false })}`;
}

function metricTiles({ metrics, evaluation }) {
  const evaluated = (name) => own(evaluation?.metrics, name) !== undefined;
  // A value that is not finite is the first thing an operator must see.
  const rank = ([name, value]) => (value === null ? 0 : evaluated(name) ? 1 : 2);
  const shown = Object.entries(metrics).sort((a, b) => rank(a) - rank(b)).slice(0, METRIC_TILES);
  return shown.map(([name, value]) => {
    const worst = own(evaluation?.worst, name);
    const source = evaluated(name) ? "held-out data" : name.startsWith("train_") ? "training data" : "";
    const note = worst ? `worst: ${worst.name}, ${number(worst.value)}` : source;
    return tile([name], number(value), note, value === null);
  });
}

function runTiles(status) {
  const count = (state) => status.clients.filter((client) => client.state === state).length;
  const absent = ["lost", "late", "left"].filter(count).map((state) => `${whole(count(state))} ${state}`);
  const examples = status.clients.reduce((sum, client) => sum + client.examples, 0);
  const present = status.clients.length - count("lost") - count("left");
  const clients = present < status.clients.length ? `${whole(present)} of ${whole(status.clients.length)}` : whole(present);
  const sigma = ["heterogeneity σ", element("sub", {}, "f"), "²"];
  const orDash = (value, format) => (value === null ? "–" : format(value));
  const measured = status.heterogeneity_biased ? "a biased estimate" : "from control variates";
  return [
    tile(["clients"], clients, absent.join(", ") || `${whole(examples)} examples`, count("lost") > 0),
    tile(["time per round"], orDash(status.round_seconds, duration), status.model_bytes ? `${bytes(status.model_bytes)} model` : ""),
    tile(["local steps H"], orDash(status.local_steps || null, whole), status.algorithm),
    tile(sigma, orDash(status.heterogeneity, number), status.heterogeneity === null ? "" : measured),
  ];
}

function tile(label, value, note, alarming = false) {
  return element(
    "div",
    {},
    element("dt", {}, ...label),
    element("dd", { className: alarming ? "value bad" : "value" }, value),
    element("dd", { className: "note" }, note),
  );
}

export function showLog(log) {
  for (const [group, events] of Object.entries(log)) {
    byId(group).replaceChildren(
      ...events.map(({ time, kind, client, message }) => {
        const label = group === "faults" ? [element("b", {}, kind), " "] : [];
        const text = client && !message.includes(client) ? `${client}: ${message}` : message;
        return element("li", {}, element("time", {}, moment(time)), element("span", {}, ...label, text));
      }),
    );
  }
  byId("decisions").parentElement.hidden = !log.decisions.length;
}
