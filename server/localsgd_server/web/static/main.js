import { showRefusal } from "./actions.js";
import { Charts } from "./charts.js";
import { ClientTable } from "./clients.js";
import { Controls } from "./controls.js";
import { Curves } from "./curves.js";
import { byId, setText, showText } from "./dom.js";
import { follow } from "./feed.js";
import { moment } from "./format.js";
import { finishedWithout, showLog, showSummary } from "./summary.js";
import { showTimeline } from "./timeline.js";

let source = null;
let status = null;
let coordinatorClock = 0;
let heardAt = Date.now();

const curves = new Curves(() => charts.draw());
const table = new ClientTable((clients) => curves.reload({ clients }));
const charts = new Charts(curves, table.colours);
const controls = new Controls(showStatus);

function showState(state) {
  const incomplete = state === "finished" && finishedWithout(status).length > 0;
  // A run's own status has no word for these two.
  if (state !== "disconnected" && ["queued", "cancelled"].includes(source.queue_state)) state = source.queue_state;
  const label = incomplete ? "finished, not with every site" : state;
  document.body.dataset.state = incomplete ? "incomplete" : state;
  setText(byId("state"), label);
  document.title = `${state === "training" ? `${status.round}/${status.rounds}` : label} · ${source?.name ?? "localsgd"}`;
}

function showStatus(latest) {
  const previous = status ?? latest;
  status = latest;
  const anotherRun = status.run_id !== previous.run_id;
  if (anotherRun) table.reset();
  // The rounds after a rollback are trained again, under the same numbers.
  if (anotherRun || status.rollbacks !== previous.rollbacks || status.round < previous.round) curves.clear();
  showState(status.state);
  showConnection(source.steerable || source.name ? null : `This page only reads the run in \`${source.folder}\`.`, { calm: true });
  byId("hub-link").hidden = !source.name;
  setText(byId("run-name"), source.name ?? "");
  showSummary(status, coordinatorClock, source.queue_state === "cancelled");
  table.show(status.clients);
  controls.show(status, source, true);
  charts.prefer(status.metric);
  const history = (of) => JSON.stringify([of.round, of.state, of.evaluation?.round, of.evaluation?.metrics]);
  // When a run ends, its coordinator may exit in a moment, so the last points cannot wait.
  if (history(previous) !== history(status)) curves.refresh({ now: previous.state !== status.state });
}

function showConnection(message, { calm }) {
  byId("connection").classList.toggle("calm", calm);
  showText(byId("connection"), message);
}

function showDisconnected() {
  if (status && (!(source.steerable || source.name) || ["finished", "failed"].includes(status.state))) {
    const server = source.steerable ? "The coordinator" : "This page's server";
    showConnection(`${server} has exited. To explore this run again: \`localsgd dashboard --dir ${source.folder}\``, { calm: true });
  } else {
    const since = moment(heardAt / 1000);
    showConnection(`No answer from the coordinator since ${since}. This is what it last reported. Trying again…`, { calm: false });
    showState("disconnected");
  }
  setText(byId("finish"), "");
  if (status) controls.show(status, source, false);
}

function showConnected() {
  showRefusal(null);
  curves.reload(); // After a restart, the history may have been cut back to an earlier checkpoint.
}

follow(
  {
    source: (latest) => (source = latest),
    status: showStatus,
    timeline: showTimeline,
    log: showLog,
    clock: (seconds) => {
      coordinatorClock = seconds;
      heardAt = Date.now();
    },
  },
  { connected: showConnected, disconnected: showDisconnected },
);
