// Buttons and dialogs that send a request, and say why if it is refused.

import { byId, showText } from "./dom.js";
import { sentence } from "./format.js";

byId("dismiss").onclick = () => showRefusal(null);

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

export function onClick(node, action) {
  node.onclick = guarded(node, action, showRefusal);
}

/** The dialog stays, with its fields, until `submit` resolves to true or the user cancels. */
export function openDialog(id, submit) {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  const report = (message) =>
    dialog.open ? showText(form.querySelector("[role=alert]"), message && sentence(message)) : showRefusal(message);
  form.onsubmit = guarded(form, async () => (await submit()) && dialog.close(), report);
  form.querySelector(".cancel").onclick = () => dialog.close();
  // The button that opened it is gone if the run has ended meanwhile.
  const opener = document.activeElement;
  dialog.onclose = () => opener.offsetParent || byId("headline").focus();
  showRefusal(null);
  dialog.showModal();
  report(null);
}
