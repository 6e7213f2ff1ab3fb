import { onClick, openDialog, showRefusal } from "./actions.js";
import { fillChangeForm } from "./change.js";
import { byId, element, setText } from "./dom.js";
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

async function downloadModel() {
  const reply = await requestWithToken("model", { patient: true });
  if (!reply) return;
  const blob = await reply.blob().catch(() => Promise.reject(new Unreachable()));
  const href = URL.createObjectURL(blob);
  element("a", { href, download: "model.safetensors" }).click();
  URL.revokeObjectURL(href);
}
