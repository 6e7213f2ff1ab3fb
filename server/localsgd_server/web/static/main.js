import { Charts } from "./charts.js";
import { ClientTable } from "./clients.js";
import { Controls } from "./controls.js";
import { Curves } from "./curves.js";
import { byId, setText, showText } from "./dom.js";
import { follow } from "./feed.js";
import { moment } from "./format.js";
import { showLog, showSummary } from "./summary.js";
import { showTimeline } from "./timeline.js";

let status = null;
let coordinatorClock = 0;
let heardAt = Date.now();

const curves = new Curves(() => charts.draw());
const table = new ClientTable((clients) => curves.reload({ clients }));
const charts = new Charts(curves, table.colours);
const controls = new Controls(showStatus);

function showState(state) {
  document.body.dataset.state = state;
  setText(byId("state"), state);
  document.title = `${state === "training" ? `${status.round}/${status.rounds}` : state} · localsgd`;
}

function showStatus(latest) {
  const previous = status;
  status = latest;
  showState(status.state);
  showText(byId("connection"), null);
  showSummary(status, coordinatorClock);
  table.show(status.clients);
  controls.show(status, true);
  const history = (of) => JSON.stringify([of.round, of.state, of.evaluation?.round, of.evaluation?.metrics]);
  // When a run ends, its coordinator may exit in a moment, so the last points cannot wait.
  if (previous && history(previous) !== history(status)) curves.refresh({ now: previous.state !== status.state });
}

function showDisconnected() {
  const ended = ["finished", "failed"].includes(status?.state);
  byId("connection").classList.toggle("calm", ended);
  showText(
    byId("connection"),
    ended
      ? "The coordinator has exited. To explore this run again: localsgd dashboard --dir RUN"
      : `No answer from the coordinator since ${moment(heardAt / 1000)}. This is what it last reported. Trying again…`,
  );
  if (!ended) showState("disconnected");
  setText(byId("finish"), "");
  if (status) controls.show(status, false);
}

follow(
  {
    status: showStatus,
    timeline: showTimeline,
    log: showLog,
    clock: (seconds) => {
      coordinatorClock = seconds;
      heardAt = Date.now();
    },
  },
  // After a restart, the history may have been cut back to an earlier checkpoint.
  { connected: () => curves.reload(), disconnected: showDisconnected },
);
