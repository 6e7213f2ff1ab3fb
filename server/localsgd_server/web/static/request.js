import { byId } from "./dom.js";

const TOKEN_KEY = "localsgd-token";
const ANSWER_MS = 15000;

/** Nothing answered, or only a proxy did. */
export class Unreachable extends Error {
  message = "The coordinator does not answer. Try again once it is back.";
}

/** Resolve to a reply that is a success or asks for the token. Throw anything else in plain words. */
export async function request(path, { patient = false, ...options } = {}) {
  const signal = patient ? null : AbortSignal.timeout(ANSWER_MS);
  // Without "omit", a refusal would bring up the browser's own password prompt as well.
  const reply = await fetch(path, { credentials: "omit", ...options, signal }).catch(() => null);
  if (reply?.ok || reply?.status === 401) return reply;
  const refusal = await reply?.json().catch(() => null);
  if (refusal?.detail) throw new Error(refusal.detail);
  throw reply && reply.status < 502 ? new Error(`The request failed with HTTP status ${reply.status}.`) : new Unreachable();
}

/** Send a request with the token, asking for it until it is right. Resolve to null if the user gives up. */
export async function requestWithToken(path, options) {
  for (let refused = false; ; refused = true) {
    if (refused || !sessionStorage.getItem(TOKEN_KEY)) {
      sessionStorage.removeItem(TOKEN_KEY);
      byId("token-wrong").hidden = !refused;
      const token = await askForToken();
      if (!token) return null;
      sessionStorage.setItem(TOKEN_KEY, token);
    }
    const headers = { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`, "Content-Type": "application/json" };
    const reply = await request(path, { ...options, headers });
    if (reply.ok) return reply;
  }
}

function askForToken() {
  const dialog = byId("token-dialog");
  const form = dialog.querySelector("form");
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(dialog.returnValue === "ok" ? form.elements.token.value.trim() : null);
      form.reset();
    };
  });
}
