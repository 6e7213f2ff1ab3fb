import { byId, element, setText } from "./dom.js";
import { bytes, epsilonText, percent, whole } from "./format.js";
import { PALETTE } from "./plot.js";

const PAGE_ROWS = 15;
// One colour for each client that has curves of its own. All read on light and on dark.
const URGENCY = ["lost", "excluded", "late", "left", "downloading", "uploading", "training", "reported", "idle", "finished"];
const NO_PRIVACY = "no privacy";
const TEXT_ORDER = new Intl.Collator([], { numeric: true });

/** The table of clients. It draws one page, so its cost does not grow with the run. */
export class ClientTable {
  /** The colour of each client whose curves are drawn, by name. */
  colours = new Map();

  #clients = [];
  #rows = new Map();
  #picked = false;
  #sort = null;
  #page = 0;
  #chosen;

  constructor(chosen) {
    this.#chosen = chosen;
    const turnTo = (page) => {
      this.#page = page;
      this.#draw();
    };
    byId("filter").oninput = () => turnTo(0);
    byId("previous").onclick = () => turnTo(this.#page - 1);
    byId("next").onclick = () => turnTo(this.#page + 1);
    for (const button of document.querySelectorAll("[data-sort]")) {
      button.onclick = () => {
        const field = button.dataset.sort;
        this.#sort = { field, sign: this.#sort?.field === field ? -this.#sort.sign : 1 };
        document.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
        button.parentElement.ariaSort = this.#sort.sign > 0 ? "ascending" : "descending";
        turnTo(0);
      };
    }
  }

  /** Forget which clients the user has picked, since another run has others. */
  reset() {
    this.#picked = false;
  }

  show(clients) {
    this.#clients = clients;
    byId("clients").classList.toggle("private", clients.some((client) => spent(client) !== NO_PRIVACY));
    if (!this.#picked) {
      // Until the user picks, a small run has a curve for every client and a large one for none.
      const names = clients.length <= PALETTE.length ? clients.map(({ name }) => name).sort(TEXT_ORDER.compare) : [];
      if (names.length !== this.colours.size || names.some((name) => !this.colours.has(name))) {
        this.colours.clear();
        names.forEach((name, index) => this.colours.set(name, PALETTE[index]));
        this.#chosen([...this.colours.keys()]);
      }
    }
    this.#draw();
  }

  #toggle(name) {
    this.#picked = true;
    const used = new Set(this.colours.values());
    if (!this.colours.delete(name)) this.colours.set(name, PALETTE.find((colour) => !used.has(colour)));
    this.#chosen([...this.colours.keys()]);
    this.#draw();
  }

  #compare(a, b) {
    const byName = TEXT_ORDER.compare(a.name, b.name);
    // Unsorted, clients in trouble come first and the rest keep their places.
    const trouble = (client) => ["left", "late", "excluded", "lost"].indexOf(client.state);
    if (!this.#sort) return trouble(b) - trouble(a) || byName;
    const { field, sign } = this.#sort;
    const [x, y] = [a, b].map((client) => (field === "state" ? URGENCY.indexOf(client.state) : client[field]));
    return sign * (typeof x === "string" ? TEXT_ORDER.compare(x, y) : x - y) || byName;
  }

  #draw() {
    const wanted = byId("filter").value.trim().toLowerCase();
    const found = this.#clients
      .filter(({ name, state, device }) => `${name} ${state} ${device}`.toLowerCase().includes(wanted))
      .sort((a, b) => this.#compare(a, b));
    const lastPage = Math.max(Math.ceil(found.length / PAGE_ROWS) - 1, 0);
    this.#page = Math.min(this.#page, lastPage);
    const start = this.#page * PAGE_ROWS;
    const page = found.slice(start, start + PAGE_ROWS);

    // Rows are kept between updates, so that a click or the focus is not lost under a redraw.
    this.#rows = new Map(page.map((client) => [client.name, this.#row(client)]));
    const body = byId("clients").tBodies[0];
    const rows = [...this.#rows.values()];
    if (rows.length !== body.rows.length || rows.some((row, i) => row !== body.rows[i])) body.replaceChildren(...rows);

    const range = lastPage ? `${whole(start + 1)} to ${whole(start + page.length)} of ${whole(found.length)}` : "";
    setText(byId("shown"), found.length ? range : wanted ? "No site matches." : "No site has joined yet.");
    byId("filter").hidden = this.#clients.length <= PAGE_ROWS && !wanted;
    byId("pages").hidden = !lastPage;
    byId("previous").disabled = !this.#page;
    byId("next").disabled = this.#page === lastPage;
  }

  #row(client) {
    const { name, state, progress } = client;
    const row = this.#rows.get(name) ?? emptyRow(name, () => this.#toggle(name));
    const box = row.querySelector("input");
    box.checked = this.colours.has(name);
    box.disabled = !box.checked && this.colours.size === PALETTE.length;
    box.style.accentColor = this.colours.get(name) ?? "";
    const pill = row.querySelector(".pill");
    pill.dataset.state = state;
    pill.title = state === "excluded" ? "Connected, but its updates are being left out" : "";
    setText(pill, progress === null ? state : `${state} ${percent(progress)}`);
    const counts = [client.examples, client.last_round, client.rounds_missed].map(whole);
    const texts = [client.device, ...counts, bytes(client.bytes_up), bytes(client.bytes_down), spent(client)];
    texts.forEach((text, index) => setText(row.cells[index + 2], text));
    return row;
  }
}

function spent({ epsilon }) {
  return typeof epsilon === "number" ? epsilonText(epsilon) : NO_PRIVACY;
}

function emptyRow(name, onchange) {
  const box = element("input", { type: "checkbox", title: "Draw its own curves", onchange });
  return element(
    "tr",
    {},
    element("td", {}, element("label", {}, box, name)),
    element("td", {}, element("span", { className: "pill" })),
    element("td"),
    ...Array.from({ length: 5 }, () => element("td", { className: "number" })),
    element("td", { className: "number epsilon" }),
  );
}
