// The part of the address after "#" holds the view, so that a reload, a link or Back brings it back.
// Whoever has a part of the view writes it with `set`, and reads it again on "addresschange".
// drawing.py writes the links of tables and findings.

// What slices are marked by.
const MARK_KEYS = [
  "work",
  "kind",
  "scope",
  "line",
  "function",
  "module",
  "queue",
  "pid",
  "rank",
  "collective",
  "legend",
  "find",
];
const SELECTION_KEYS = ["slice", "gap", "range"];
// Browsers refuse a page that rewrites its address on every frame.
const ADDRESS_DELAY_MS = 120;

const cleared = (keys) => Object.fromEntries(keys.map((key) => [key, null]));

const address = {
  fields: new URLSearchParams(location.hash.slice(1)),

  get: (key) => address.fields.get(key),

  /** The numbers in a field, or none if any of them is not one. */
  numbers(key) {
    const numbers = address.get(key) ? address.get(key).split(",").map(Number) : [];
    return numbers.every(Number.isFinite) ? numbers : [];
  },

  /** Notes a change that is on the screen already. Null removes a field. */
  set(changes) {
    for (const [key, value] of Object.entries(changes)) {
      if (value === null) address.fields.delete(key);
      else address.fields.set(key, value);
    }
    clearTimeout(address.timer);
    address.timer = setTimeout(() => history.replaceState(null, "", address.text()), ADDRESS_DELAY_MS);
  },

  text: () => `#${address.fields}`.replaceAll("%2C", ","),

  /** Goes to a place. What it does not speak of, such as folded lanes, stays as it is. */
  follow(place) {
    history.replaceState(null, "", address.text());
    const movesTimeline = place.show === "timeline" && Object.keys(place).length > 1;
    address.set({
      ...(movesTimeline && cleared([...MARK_KEYS, ...SELECTION_KEYS, "view", "only", "lanes"])),
      ...place,
    });
    history.pushState(null, "", address.text());
    announceAddress();
  },
};

const placeOf = (link) => Object.fromEntries(new URLSearchParams(link.getAttribute("href").slice(1)));
const linkTo = (place, ...children) => element("a", { href: `#${new URLSearchParams(place)}` }, ...children);

function announceAddress() {
  const target = byId(address.get("show"));
  const folded = target?.closest("details");
  if (folded) folded.open = true;
  dispatchEvent(new Event("addresschange"));
  target?.scrollIntoView();
}

function startAddress() {
  addEventListener("hashchange", () => {
    address.fields = new URLSearchParams(location.hash.slice(1));
    announceAddress();
  });
  addEventListener("click", (event) => {
    // A click anywhere on a row follows its link, unless it selected text.
    const row = getSelection().isCollapsed ? event.target.closest(".panel tbody tr") : null;
    const link = event.target.closest("a[href^='#']") ?? row?.querySelector("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    address.follow(placeOf(link));
    // The keyboard goes on from where the link led.
    const target = byId(address.get("show"));
    if (!target) return;
    target.tabIndex = -1;
    (target.querySelector("canvas") ?? target).focus({ preventScroll: true });
  });
  announceAddress();
}
