import { byId, element, showText } from "./dom.js";
import { configValue } from "./format.js";

const SET_BY = { epochs: "local_epochs", seconds: "round_seconds" };

/** Fill the "Change" dialog from a status. Return a function that reads what the user has changed. */
export function fillChangeForm(status) {
  const form = byId("change-dialog").querySelector("form");
  const { rounds, local_steps: steps, automatic } = form.elements;
  const wasAutomatic = status.round_length === "auto";
  const setBy = SET_BY[status.round_length];
  form.reset();
  rounds.placeholder = status.rounds;
  steps.placeholder = status.local_steps || "";
  automatic.checked = wasAutomatic;
  steps.oninput = () => (automatic.checked = wasAutomatic && !steps.value);
  automatic.onchange = () => (steps.value = wasAutomatic && !automatic.checked ? steps.placeholder : "");
  byId("steps-fields").hidden = Boolean(setBy);
  showText(byId("steps-fixed"), setBy && `H cannot be set, because \`${setBy}\` decides how long a round is.`);

  const config = Object.entries(status.config).map(([name, value]) => ({
    name,
    value,
    input: element("input", { defaultValue: configValue(value), autocomplete: "off", spellcheck: false }),
  }));
  byId("config-fields").replaceChildren(
    ...config.map(({ name, input }) => element("label", {}, element("span", {}, "config ", element("code", {}, name)), input)),
  );

  return () => {
    const changes = {};
    if (rounds.value) changes.rounds = Number(rounds.value);
    if (steps.value) changes.local_steps = Number(steps.value);
    else if (automatic.checked && !wasAutomatic) changes.local_steps = "auto";
    // An input drops the line breaks of its default, which is no change by the user.
    const edited = config.filter(({ input }) => input.value !== input.defaultValue.replace(/[\r\n]/g, ""));
    if (edited.length) changes.config = Object.fromEntries(edited.map((field) => [field.name, readConfigField(field)]));
    return changes;
  };
}

/** The new value must be of the old one's kind, or a typing slip would reach every site's code. */
function readConfigField({ name, value, input }) {
  if (typeof value === "string") return input.value;
  const parsed = typeof value === "number" ? Number(input.value.trim() || NaN) : parseJson(input.value);
  if (kind(parsed) === kind(value) || (value === null && kind(parsed))) return parsed;
  input.focus();
  throw new Error(`\`${name}\` must be ${kind(value)}.`);
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

function kind(value) {
  if (value === null) return "JSON";
  if (Array.isArray(value)) return "a JSON list";
  if (Number.isFinite(value)) return "a number";
  return { string: "text", boolean: "true or false", object: "a JSON table" }[typeof value];
}
