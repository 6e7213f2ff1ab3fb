export const whole = (value) => value.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const shareOfSites = (sites, of) => (sites < of ? `${whole(sites)} of ${whole(of)} sites` : "");
export const configValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Start with a capital, unless that would change the name of one of `clients`. */
export const sentence = (text, clients = []) =>
  clients.some(({ name }) => name === text.split(/[\s:,;']/, 1)[0]) ? text : text.charAt(0).toUpperCase() + text.slice(1);

/** The first `most` of `total` items. */
export function listing(items, most = 3, total = items.length) {
  const shown = items.slice(0, most);
  return shown.join(", ") + (total > shown.length ? ` and ${whole(total - shown.length)} more` : "");
}

export function number(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(2) : String(+value.toPrecision(4));
}

/** Round ε up, so as never to show less than was spent. */
export const epsilonText = (epsilon) => (Math.ceil(epsilon * 100) / 100).toFixed(2);

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 5);
  return `${+(count / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${+(1000 * seconds).toPrecision(2)} ms`;
  if (seconds < 90) return `${+seconds.toPrecision(2)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${Math.round(minutes / 1440)} days`;
}

/** A time of day, with its date unless that is today. */
export function moment(epochSeconds, { seconds = true } = {}) {
  const date = new Date(1000 * epochSeconds);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  const second = seconds ? "2-digit" : undefined;
  return date.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", second, hourCycle: "h23" });
}
