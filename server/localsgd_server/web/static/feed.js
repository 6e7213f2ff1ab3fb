const RETRY_MS = 1000;
// The coordinator sends its clock every second, so a long silence means a dead link.
const SILENCE_MS = 15000;

/** Call `handlers[kind]` for each event of the coordinator, and reconnect for as long as it takes. */
export function follow(handlers, { connected, disconnected }) {
  let source, timer;

  function close() {
    source?.close();
    clearTimeout(timer);
  }

  function lose() {
    close();
    disconnected();
    timer = setTimeout(open, RETRY_MS);
  }

  function expectMore() {
    clearTimeout(timer);
    timer = setTimeout(lose, SILENCE_MS);
  }

  function open() {
    close();
    // A browser allows six connections to a host, so tabs in the background give theirs up.
    if (document.hidden) return;
    source = new EventSource("events");
    source.onopen = connected;
    source.onerror = lose;
    for (const [kind, handle] of Object.entries(handlers)) {
      source.addEventListener(kind, (event) => {
        expectMore();
        handle(JSON.parse(event.data));
      });
    }
    expectMore();
  }

  document.addEventListener("visibilitychange", open);
  open();
}
