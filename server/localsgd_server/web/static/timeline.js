import { byId, element, setText } from "./dom.js";
import { duration, percent, whole } from "./format.js";

const PHASES = ["computing", "transferring", "waiting"];

const sum = (phases) => PHASES.reduce((total, phase) => total + phases[phase], 0);

export function showTimeline(timeline) {
  const rounds = Object.entries(timeline.rounds);
  if (!rounds.length) return;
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
      element("span", { title: lane.name }, lane.name),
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
  setText(byId("bottleneck"), bottleneck(timeline, rounds.length));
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

function bottleneck({ lanes, clients }, rounds) {
  const most = (count) => lanes.reduce((best, lane) => (count(lane) > count(best) ? lane : best), lanes[0]);
  const among = (count) => (rounds === 1 ? "the last round" : `${count} of the last ${rounds} rounds`);
  const slow = most((lane) => lane.slowest);
  const absent = most((lane) => lane.missed.length);
  return [
    absent?.missed.length ? `${absent.name} did not count in ${among(absent.missed.length)}.` : "",
    clients < 2 ? "" : slow.slowest > rounds / 2 ? `${slow.name} was the slowest in ${among(slow.slowest)}.` : "No one client is holding the run up.",
    clients > lanes.length ? `These are the slowest ${lanes.length} of ${whole(clients)} clients.` : "",
  ].join(" ").trim();
}
