import { byId, element, setProse, setText, showText } from "./dom.js";
import { follow } from "./feed.js";
import { moment, sentence, whole } from "./format.js";
import { Overlay } from "./overlay.js";
import { pill, runLink, RunTable } from "./runs.js";

// Whoever may be holding the queue up comes first.
const URGENCY = ["failed", "asking", "declined", "offline", "exited", "running", "idle"];

const lists = { queued: [], ended: [] };
let status = null;
let heardAt = Date.now();
let shownHeadline, shownSites;

const overlay = new Overlay(choose);
const table = new RunTable(choose);

/** The runs to compare are in the address, so that Back returns to them and a link shares them. */
const chosenNames = () => new URLSearchParams(location.hash.slice(1)).getAll("run");

function choose(names) {
  history.replaceState(null, "", `#${new URLSearchParams(names.map((name) => ["run", name]))}`);
  showRuns();
}

function showRuns() {
  if (!status) return;
  const ended = lists.ended.toSorted((a, b) => b.ended_at - a.ended_at || b.position - a.position);
  const runs = [...(status.running ? [status.running] : []), ...lists.queued, ...ended];
  const names = new Set(chosenNames());
  const chosen = runs.filter((run) => names.has(run.name) || names.has(run.sweep));
  table.show(runs, chosen, status.steerable);
  overlay.show(chosen);
}

function showState(state) {
  document.body.dataset.state = state;
  setText(byId("state"), state);
  document.title = `${state} · localsgd hub`;
}

function showConnection(message, { calm }) {
  byId("connection").classList.toggle("calm", calm);
  showText(byId("connection"), message);
}

function showStatus(latest) {
  status = latest;
  const { running, runs, reason, steerable, folder } = status;
  showState(reason ? "stopped" : running?.reason ? "waiting" : running ? "running" : "idle");
  showConnection(steerable ? null : `This page only reads the hub in \`${folder}\`.`, { calm: true });
  const headline = running ? `: ${whole(running.round)} of ${whole(running.rounds)} rounds` : runs.queued ? "No run is open" : "The queue is empty";
  if (shownHeadline !== (running?.name ?? "")) byId("headline").replaceChildren(running ? runLink(running.name) : "", element("span"));
  shownHeadline = running?.name ?? "";
  setText(byId("headline").lastChild, headline);
  setProse(byId("reason"), sentence(reason || running?.reason || (running || runs.queued ? "" : "`localsgd submit` adds a run."), status.sites));
  byId("progress").value = running ? running.round / (running.rounds || 1) : 0;
  setText(byId("counts"), counts(Object.entries(runs)));
  showSites(status.sites);
  showRuns();
}

const counts = (entries) => entries.flatMap(([word, count]) => (count ? [`${whole(count)} ${word}`] : [])).join(" · ");

function showSites(sites) {
  byId("sites").dataset.empty = status.steerable ? "Nobody is invited yet." : "Only the running hub knows what its sites are doing.";
  if (shownSites === (shownSites = JSON.stringify(sites))) return;
  setText(byId("site-counts"), counts(URGENCY.map((word) => [word, sites.filter(({ activity }) => activity === word).length])));
  const rows = sites.toSorted((a, b) => URGENCY.indexOf(a.activity) - URGENCY.indexOf(b.activity)).map(siteRow);
  byId("sites").replaceChildren(...rows);
}

function siteRow({ name, activity, tasks, reason, restarts }) {
  const remarks = [reason, restarts && `restarts: ${whole(restarts)}`, tasks.some(Boolean) && `tasks: ${tasks.filter(Boolean).join(", ")}`];
  const remark = element("span", { className: "muted" }, remarks.filter(Boolean).join(" · "));
  return element("li", {}, pill(activity), element("span", {}, element("b", {}, name), " ", remark));
}

function showDisconnected() {
  showConnection(`No answer from the hub since ${moment(heardAt / 1000)}. This is what it last reported. Trying again…`, { calm: false });
  showState("disconnected");
}

addEventListener("hashchange", showRuns);
follow(
  {
    queued: (runs) => (lists.queued = runs),
    ended: (runs) => (lists.ended = runs),
    status: (latest) => (status = latest),
    // It follows the others, so a run that moves between them is never drawn twice or not at all.
    clock: () => {
      heardAt = Date.now();
      showStatus(status);
    },
  },
  { connected: () => overlay.reload(), disconnected: showDisconnected },
);
