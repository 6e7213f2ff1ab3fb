const REFRESH_MS = 2000;

/** A sample of the history that grows with the run. Only new points are fetched. */
export class Curves {
  every = 1;
  rounds = [];
  evaluations = [];
  clients = [];
  range = null;

  #changed;
  #path;
  #request = null;
  #timer = null;
  #stale = false;
  #startOver = true;

  constructor(changed, path = "curves") {
    this.#changed = changed;
    this.#path = path;
  }

  /** Fetch everything again, for these clients or this range of rounds. */
  reload({ clients = this.clients, range = this.range } = {}) {
    Object.assign(this, { clients, range });
    this.#startOver = true;
    this.refresh({ now: true });
  }

  /** Drop points that are no longer the run's, without waiting for those that replace them. */
  clear() {
    Object.assign(this, { rounds: [], evaluations: [] });
    this.#changed();
    this.reload({ range: null });
  }

  refresh({ now = false } = {}) {
    this.#stale = true;
    if (now || (!this.#request && !this.#timer)) this.#fetch();
  }

  async #fetch() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    const request = (this.#request = new AbortController());
    this.#timer = null;
    this.#stale = false;
    const [rounds, evaluations] = this.#startOver ? [[], []] : [this.rounds, this.evaluations];
    const query = new URLSearchParams([
      ...this.clients.map((name) => ["client", name]),
      ...Object.entries(this.range ?? {}),
      ["rounds_from", rounds.at(-1)?.round ?? 0],
      ["evaluations_from", evaluations.at(-1)?.round ?? 0],
    ]);
    const reply = await fetch(`${this.#path}?${query}`, { signal: request.signal })
      .then((response) => (response.ok ? response.json() : null))
      .catch(() => null); // The feed reports a lost coordinator, and reloads when it is back.
    if (request.signal.aborted) return;
    this.#request = null;
    this.#timer = setTimeout(() => {
      this.#timer = null;
      if (this.#stale) this.#fetch();
    }, REFRESH_MS);
    if (!reply) return;
    this.#startOver = false;
    this.every = reply.every;
    this.rounds = merge(rounds, reply.rounds, reply.every);
    this.evaluations = merge(evaluations, reply.evaluations, reply.every);
    this.#changed();
  }
}

/** Keep the first point of each stretch of `every` rounds, and the newest. */
function merge(known, fresh, every) {
  const all = [...known.filter((point) => !(point.round >= fresh[0]?.round)), ...fresh];
  const stretch = (point) => Math.floor(point.round / every);
  return all.filter((point, i) => i === 0 || i === all.length - 1 || stretch(point) !== stretch(all[i - 1]));
}
