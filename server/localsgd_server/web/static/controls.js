import { fillChangeForm } from "./change.js";
import { byId, element, setText, showText } from "./dom.js";
import { sentence } from "./format.js";
import { request, requestWithToken, Unreachable } from "./request.js";

/** The buttons that steer the run, and the links to its files. */
export class Controls {
  #changed;
  #status = null;
  #source = null;

  /** `changed` gets the status that follows each action. */
  constructor(changed) {
    this.#changed = changed;
    onClick(byId("pause"), () => this.#steer("POST", this.#status.state === "paused" ? "resume" : "pause"));
    byId("stop").onclick = () => openDialog("stop-dialog", () => this.#steer("POST", "stop"));
    byId("change").onclick = () => {
      const readChanges = fillChangeForm(this.#status);
      openDialog("change-dialog", () => this.#steer("PATCH", "settings", JSON.stringify(readChanges())));
    };
    onClick(byId("model"), downloadModel);
    for (const link of document.querySelectorAll("footer a")) onClick(link, () => this.#follow(link));
    byId("dismiss").onclick = () => showRefusal(null);
  }

  /** The buttons stay while a live run's coordinator is away, so that the focus is not lost. */
  show(status, source, connected) {
    [this.#status, this.#source] = [status, source];
    const live = source.steerable && !["stopping", "finished", "failed"].includes(status.state);
    const paused = status.state === "paused";
    setText(byId("pause"), paused ? "Resume" : "Pause");
    byId("pause").classList.toggle("primary", paused);
    byId("pause").hidden = byId("change").hidden = byId("stop").hidden = !live;
    byId("model").hidden = !status.round || !(connected || live);
  }

  /** Resolve to whether it was done. */
  async #steer(method, path, body) {
    const reply = await requestWithToken(path, { method, body });
    if (reply) this.#changed(await reply.json());
    return Boolean(reply);
  }

  /** Left to the browser, a link to a coordinator that has gone would replace this page with an error. */
  async #follow({ href, download }) {
    await request("healthz").catch((error) => {
      const table = new URL(href).searchParams.get("table");
      if (!(error instanceof Unreachable && table && this.#source)) throw error;
      const command = `localsgd history --dir ${this.#source.folder} --table ${table}`;
      throw new Error(`The coordinator does not answer. On its machine, \`${command}\` writes this table.`);
    });
    element("a", { href, ...(download && { download }) }).click();
  }
}

/** Show why an action outside a dialog failed, or clear that. */
export function showRefusal(message) {
  showText(byId("refusal-text"), message && sentence(message));
  byId("refusal").hidden = !message;
}

/** Wrap an action so that it runs once at a time. Disabling `node` for that would drop the focus. */
function guarded(node, action, report) {
  return async (event) => {
    event.preventDefault();
    if (node.ariaBusy) return;
    node.ariaBusy = "true";
    report(null);
    await action().catch((error) => report(error.message));
    node.ariaBusy = null;
  };
}

function onClick(node, action) {
  node.onclick = guarded(node, action, showRefusal);
}

/** The dialog stays, with its fields, until `submit` resolves to true or the user cancels. */
function openDialog(id, submit) {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  const report = (message) =>
    dialog.open ? showText(form.querySelector("[role=alert]"), message && sentence(message)) : showRefusal(message);
  form.onsubmit = guarded(form, async () => (await submit()) && dialog.close(), report);
  form.querySelector(".cancel").onclick = () => dialog.close();
  // The button that opened it is gone if the run has ended meanwhile.
  dialog.onclose = () => byId("stop").hidden && byId("headline").focus();
  showRefusal(null);
  dialog.showModal();
  report(null);
}

async function downloadModel() {
  const reply = await requestWithToken("model", { patient: true });
  if (!reply) return;
  const blob = await reply.blob().catch(() => Promise.reject(new Unreachable()));
  const href = URL.createObjectURL(blob);
  element("a", { href, download: "model.safetensors" }).click();
  URL.revokeObjectURL(href);
}
