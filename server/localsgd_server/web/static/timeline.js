import { byId, element, setText } from "./dom.js";
import { duration, percent, whole } from "./format.js";

const PHASES = ["computing", "transferring", "waiting"];

const sum = (phases) => PHASES.reduce((total, phase) => total + phases[phase], 0);

export function showTimeline(timeline) {
  const rounds = Object.entries(timeline.rounds);
  if (!rounds.length) {
    byId("timeline").replaceChildren();
    byId("phases").replaceChildren();
    setText(byId("holdup"), "No rounds yet.");
    return;
  }
  // Each round is as wide as it was long. Flex factors that sum to less than 1 would leave a gap.
  const span = rounds.reduce((total, [, seconds]) => total + seconds, 0) || 1;
  const row = (className, cell) =>
    element("div", { className }, ...rounds.map(([round, seconds]) => {
      const node = cell(Number(round), seconds);
      node.style.flexGrow = (1000 * seconds) / span;
      return node;
    }));
  const lanes = timeline.lanes.toSorted((a, b) => a.name.localeCompare(b.name, [], { numeric: true }));
  byId("timeline").replaceChildren(
    ...lanes.flatMap((lane) => [
      element("span", { className: Object.hasOwn(timeline.holdup.slow, lane.name) ? "slow" : "" }, lane.name),
      row("lane", (round, seconds) => cell(lane, round, seconds)),
    ]),
    element("span", { className: "muted" }, "round"),
    row("lane axis", (round) => element("div", {}, element("span", {}, whole(round)))),
  );

  const key = (className, text) => element("span", {}, element("i", { className }), text);
  const share = (phase) => percent(timeline.total[phase] / (sum(timeline.total) || 1));
  byId("phases").replaceChildren(
    ...PHASES.map((phase) => key(phase, `${phase} ${share(phase)}`)),
    lanes.some((lane) => lane.missed.length) ? key("missed", "missing or rejected") : "",
  );
  const part = timeline.clients > lanes.length ? ` ${lanes.length} of ${whole(timeline.clients)} sites are drawn.` : "";
  setText(byId("holdup"), timeline.summary + part);
}

function cell(lane, round, seconds) {
  const phases = lane.rounds[round];
  if (lane.missed.includes(round)) return element("div", { className: "missed", title: `Round ${round}: did not count` });
  if (!phases) return element("div");
  const title = `Round ${round}: ${PHASES.map((phase) => `${phase} ${duration(phases[phase])}`).join(", ")}`;
  const full = Math.max(seconds, sum(phases)) || 1;
  const bars = PHASES.map((phase) => element("i", { className: phase, style: { width: `${(100 * phases[phase]) / full}%` } }));
  return element("div", { title }, ...bars);
}
