import { byId, element, showText } from "./dom.js";
import { sentence } from "./format.js";

const TOKEN_KEY = "localsgd-token";

/** The buttons that steer the run. `changed` gets the status that follows each action. */
export class Controls {
  constructor(changed) {
    const steer = async (method, path, body) => {
      const reply = await send(method, path, body);
      if (reply) changed(await reply.json());
    };
    const actions = {
      pause: () => steer("POST", "pause"),
      resume: () => steer("POST", "resume"),
      stop: async () => (await ask("stop-dialog")) && steer("POST", "stop"),
      change: async () => {
        const fields = await ask("change-dialog");
        if (!fields) return;
        const filled = [...fields].filter(([, text]) => text).map(([name, text]) => [name, Number(text)]);
        await steer("PATCH", "settings", JSON.stringify(Object.fromEntries(filled)));
      },
      model: async () => {
        const reply = await send("GET", "model");
        if (!reply) return;
        const href = URL.createObjectURL(await reply.blob());
        element("a", { href, download: "model.safetensors" }).click();
        URL.revokeObjectURL(href);
      },
    };
    for (const [id, action] of Object.entries(actions)) {
      byId(id).onclick = async () => {
        showText(byId("refusal"), null);
        byId(id).disabled = true;
        await action().catch((error) => showText(byId("refusal"), sentence(error.message)));
        byId(id).disabled = false;
      };
    }
    byId("refusal").onclick = () => showText(byId("refusal"), null);
  }

  show(status, connected) {
    const live = connected && !["finished", "failed"].includes(status.state);
    byId("pause").hidden = !live || status.state === "paused";
    byId("resume").hidden = !live || status.state !== "paused";
    byId("change").hidden = byId("stop").hidden = !live;
    byId("model").hidden = !connected || !status.round;
    for (const input of byId("change-dialog").querySelectorAll("input")) input.placeholder = status[input.name];
  }
}

/** Resolve to the dialog's fields, or to null if the user cancels. */
function ask(id) {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(dialog.returnValue === "ok" ? new FormData(form) : null);
      form.reset();
    };
  });
}

/** Send a request with the token, asking for it until it is right or the user gives up. */
async function send(method, path, body) {
  for (let refused = false; ; refused = true) {
    if (refused || !sessionStorage.getItem(TOKEN_KEY)) {
      sessionStorage.removeItem(TOKEN_KEY);
      byId("token-wrong").hidden = !refused;
      const fields = await ask("token-dialog");
      if (!fields) return null;
      sessionStorage.setItem(TOKEN_KEY, fields.get("token").trim());
    }
    const headers = { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`, "Content-Type": "application/json" };
    // Without "omit", a refusal would bring up the browser's own password prompt as well.
    const reply = await fetch(path, { method, headers, body, credentials: "omit" });
    if (reply.ok) return reply;
    if (reply.status !== 401) throw new Error((await reply.json()).detail);
  }
}
