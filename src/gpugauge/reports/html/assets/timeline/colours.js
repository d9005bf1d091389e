// Which colour each description has, and the legend. The values that take most GPU time get the most distinct
// ones.

const MOST_IN_LEGEND = 8;
const MOST_HOST_LINES = 2;
// Stands for the main table in a timeline that has only curves.
const NO_SLICES = { descriptions: 0, description: [], values: {} };
// For each mode, what identifies a description's colour.
const COLOUR_MODES = {
  process: (table, description) => table.value(description, "process"),
  scope: (table, description) => table.scopePath(description),
  name: (table, description) => table.value(description, "key"),
  line: (table, description) => table.ownFrame(description)?.line,
  kind: (table, description) => table.value(description, "kind"),
};

// Long labels tend to differ at their ends, so it is the middle that is left out.
const shortened = (label) => (label.length > 66 ? `${label.slice(0, 40)}…${label.slice(-24)}` : label);

class Colours {
  constructor(tracks) {
    this.tracks = tracks;
    // Where there are only frames, they stand in for work.
    this.main = tracks.tables.find(({ name }) => name === "work") ?? tracks.tables[0] ?? NO_SLICES;
    this.timeOfDescription = new Float64Array(this.main.descriptions);
    for (let at = 0; at < this.main.description.length; at++)
      this.timeOfDescription[this.main.description[at]] += 1 + this.main.busyNs(at);
  }

  /**
   * The values that work has in a mode, each with its time and a description that has it. "" stands for none.
   */
  ranked(mode) {
    const found = new Map();
    this.timeOfDescription.forEach((ns, description) => {
      const value = COLOUR_MODES[mode](this.main, description) ?? "";
      if (!found.has(value)) found.set(value, { value, description, ns: 0 });
      found.get(value).ns += ns;
    });
    return [...found.values()].sort((a, b) => b.ns - a.ns);
  }

  /** The lines at which the host spent most time, of those that launch nothing, such as a data loader's. */
  linesWithoutWork(ranked) {
    const [samples, totals] = [this.tracks.tables.find(({ name }) => name === "stack_samples"), new Map()];
    const lines = Array.from(
      { length: samples?.descriptions ?? 0 },
      (_, description) => samples.ownFrame(description)?.line,
    );
    samples?.description.forEach((description, at) => {
      const isSteady = samples.start[at] >= this.tracks.firstView[0];
      if (isSteady && lines[description]) addTo(totals, lines[description], samples.busyNs(at));
    });
    for (const { value } of ranked) totals.delete(value);
    return largestFirst(totals)
      .slice(0, MOST_HOST_LINES)
      .map(([value]) => ({ value }));
  }

  /** The modes that this trace has values for. */
  modes() {
    const fields = { scope: "scope", name: "key", line: "stack", kind: "kind", process: "process" };
    return Object.keys(COLOUR_MODES).filter((mode) => this.main.values[fields[mode]]);
  }

  /** Process where processes share a device, else scope or line where most work has one, else name. */
  bestMode() {
    const devices = new Set(this.tracks.lanesOf("work").map((lane) => lane.track.group));
    if (!devices.size || this.ranked("process").length > devices.size) return "process";
    const tellsApart = (mode) => {
      const known = this.ranked(mode).filter(({ value }) => value);
      return known.length > 1 && sum(known.map(({ ns }) => ns)) > sum(this.timeOfDescription) / 2;
    };
    return ["line", "scope"].find((mode) => this.modes().includes(mode) && tellsApart(mode)) ?? "name";
  }

  /** Gives each table its `colours` by description, in which undefined is neutral. */
  choose(mode) {
    if (mode === this.mode) return;
    const ranked = this.ranked(mode);
    if (mode === "line") ranked.splice(MOST_IN_LEGEND - MOST_HOST_LINES, 0, ...this.linesWithoutWork(ranked));
    const colours = new Map(
      ranked.filter(({ value }) => value).map(({ value }, rank) => [value, PALETTE[rank % PALETTE.length]]),
    );
    for (const table of this.tracks.tables) {
      table.colours = Array.from({ length: table.descriptions }, (_, description) => {
        if (table.value(description, "dropped") === "true") return PALETTE[9];
        if (table.name === "calls")
          return { wait: PALETTE[9], allocation: PALETTE[6] }[table.value(description, "kind")];
        return colours.get(COLOUR_MODES[mode](table, description));
      });
    }
    const entries = ranked.slice(0, MOST_IN_LEGEND);
    const labels = this.labels(mode, entries);
    this.legend = entries.map(({ value }, at) => ({ value, label: labels[at], colour: colours.get(value) }));
    this.mode = mode;
  }

  /** No two are equal. A scope gets as many of its last levels as tell it from the others. */
  labels(mode, entries) {
    const ending = ({ description }, levels) =>
      this.main.value(description, "scope")?.slice(-levels).join("/");
    return entries.map((entry) => {
      if (!entry.value) return `no ${mode}`;
      if (mode !== "scope") return mode === "name" ? this.main.label(entry.description) : entry.value;
      const isClear = (levels) =>
        entries.every((other) => other === entry || ending(other, levels) !== ending(entry, levels));
      let levels = 1;
      while (ending(entry, levels) !== entry.value && !isClear(levels)) levels++;
      return ending(entry, levels);
    });
  }

  /** `mark(value)` is called with an entry's value, or with null if it was marked already. */
  showLegend(mark) {
    const buttons = this.legend.map(({ value, label, colour }, at) => {
      const pressed = address.get("legend") === value;
      const onclick = () => {
        mark(pressed ? null : value);
        byId("legend").children[at].focus({ preventScroll: true });
      };
      const swatch = element("i", { style: { background: colour ?? "var(--neutral)" } });
      const isClear = this.legend.filter((other) => shortened(other.label) === shortened(label)).length === 1;
      const text = isClear ? shortened(label) : label;
      return element(
        "button",
        { title: this.mode === "name" ? label : value, ariaPressed: pressed, onclick },
        swatch,
        text,
      );
    });
    byId("legend").replaceChildren(...buttons);
  }
}
