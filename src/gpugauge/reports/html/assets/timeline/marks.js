// The slices that a link, the legend or the search marks. All but the search go by identity, not by text.

// Whether a description agrees with the value that the address has under each key.
const DESCRIPTION_TESTS = {
  work: (table, description, key) => table.value(description, "key") === key,
  kind: (table, description, kind) => table.value(description, "kind") === kind,
  pid: (table, description, pid) => table.value(description, "pid") === pid,
  module: (table, description, module) => table.stack(description).some((frame) => frame.module === module),
  scope(table, description, path) {
    let own;
    return (table.value(description, "scope") ?? []).some(
      (name) => (own = own === undefined ? name : `${own}/${name}`) === path,
    );
  },
  line(table, description, line) {
    const name = address.get("function");
    const isThere = (frame) =>
      frame.line === line || (frame.line?.startsWith(`${line}:`) && (!name || frame.function === name));
    return table.stack(description).some(isThere);
  },
};
// The same for a track.
const TRACK_TESTS = {
  queue: (track, queue) => track.table === "work" && track.part === queue,
  rank: (track, rank) => String(track.rank) === rank,
};

class Marks {
  /** Reads the address. `colours` tells what an entry of the legend stands for. */
  constructor(tracks, colours) {
    this.all = tracks;
    this.active = MARK_KEYS.some((key) => address.get(key) !== null);
    const given = (tests) => Object.entries(tests).filter(([key]) => address.get(key) !== null);
    const tests = { ...DESCRIPTION_TESTS, find: searchTest(tracks), legend: legendTest(colours) };
    const [descriptionTests, trackTests] = [given(tests), given(TRACK_TESTS)];
    this.collective = tracks.collectives[address.numbers("collective")[0]];
    this.chosen = this.collective?.map((arrival) => tracks.sliceOfArrival(arrival)).filter(Boolean);
    const agrees = (table) => (_, description) =>
      descriptionTests.every(([key, test]) => test(table, description, address.get(key)));
    this.hits = new Map(
      this.active
        ? tracks.tables.map((table) => [table, new Uint8Array(table.descriptions).map(agrees(table))])
        : [],
    );
    const lanes = tracks.lanes.filter(({ track }) =>
      trackTests.every(([key, test]) => test(track, address.get(key))),
    );
    this.lanes = new Set(this.active ? lanes : []);
    this.count();
  }

  /** A function that says whether a slice of this lane is marked, or null if none is. */
  testFor(lane) {
    if (!this.lanes.has(lane)) return null;
    if (this.chosen) {
      const own = this.chosen.filter((slice) => slice.lane === lane).map(({ at }) => at);
      return own.length ? (at) => own.includes(at) : null;
    }
    const [hit, { description }] = [this.hits.get(lane.table), lane.table];
    return (at) => hit[description[at]] === 1;
  }

  /** Finds `total`, the `tracks` with matches, and the `longest` match, which is work if any work matches. */
  count() {
    Object.assign(this, { total: 0, byTable: new Map(), tracks: new Set(), longest: null, inBlocks: false });
    let longestNs = -1;
    for (const lane of this.lanes) {
      const [has, { start, end, name, merged }] = [this.testFor(lane), lane.table];
      const bonusNs = name === "work" ? this.all.to : 0;
      let found = 0;
      for (let at = lane.first; has && at < lane.stop; at++) {
        if (!has(at)) continue;
        found++;
        if (end[at] - start[at] + bonusNs > longestNs)
          [longestNs, this.longest] = [end[at] - start[at] + bonusNs, { lane, at }];
      }
      if (!found) {
        this.lanes.delete(lane);
        continue;
      }
      this.total += found;
      this.inBlocks ||= Boolean(merged) && !this.chosen;
      this.tracks.add(lane.track);
      addTo(this.byTable, name, found);
    }
  }

  /** On a lane, the index of the first slice after `slice`, in the order of time and then of lanes. */
  firstAfter(lane, slice) {
    if (lane === slice.lane) return slice.at + 1;
    const isBelow = this.all.lanes.indexOf(lane) > this.all.lanes.indexOf(slice.lane);
    const [{ start }, time] = [lane.table, startOf(slice)];
    return firstIndex(lane.first, lane.stop, (at) => start[at] > time || (isBelow && start[at] === time));
  }

  /** The match after `slice`, or before it for a direction of -1. It goes round at the ends. */
  next(slice, direction) {
    let best = null;
    for (const lane of this.lanes) {
      const has = this.testFor(lane);
      let at = direction > 0 ? lane.first : lane.stop - 1;
      if (slice)
        at = lane === slice.lane ? slice.at + direction : this.firstAfter(lane, slice) - (direction < 0);
      while (at >= lane.first && at < lane.stop && !has(at)) at += direction;
      if (at < lane.first || at >= lane.stop) continue;
      if (!best || lane.table.start[at] < startOf(best) === direction > 0) best = { lane, at };
    }
    return best ?? (slice && this.next(null, direction));
  }

  /** As in "3 of 20 matches", where `slice` is the third. */
  status(slice) {
    if (!this.active) return "";
    if (!this.total) return "Nothing in the timeline matches.";
    const matches = `${counted(this.total, "match", "matches")}${this.inBlocks ? " or more" : ""}`;
    if (!slice || !this.testFor(slice.lane)?.(slice.at)) return matches;
    let place = 0;
    for (const lane of this.lanes) {
      const has = this.testFor(lane);
      for (let at = this.firstAfter(lane, slice) - 1; at >= lane.first; at--) place += has(at);
    }
    return `${count(place)} of ${matches}`;
  }

  /** What is marked, in words. */
  subject(colours) {
    const { longest } = this;
    const words = {
      work: () => longest && fieldOf(longest, "label"),
      collective: () => "one collective",
      legend: (value) => colours.legend.find((entry) => entry.value === value)?.label,
      rank: (rank) => `rank ${rank}`,
      pid: (pid) => `process ${pid}`,
      find: () => null,
    };
    const given = MARK_KEYS.filter((key) => address.get(key) !== null);
    return given
      .map((key) => (words[key] ?? String)(address.get(key)))
      .filter(Boolean)
      .join(", ");
  }
}

function legendTest(colours) {
  const valueIn = COLOUR_MODES[colours.mode];
  const counts = (table, value) =>
    table === colours.main || (value && colours.mode === "line" && table.name === "stack_samples");
  return (table, description, value) =>
    Boolean(counts(table, value)) && (valueIn(table, description) ?? "") === value;
}

/** The whole short name of a kernel finds that kernel alone. Other text is looked for in every name. */
function searchTest(tracks) {
  const query = address.get("find")?.trim();
  const isKernel = tracks.tables.some((table) => table.values.label?.includes(query));
  const wanted = query?.toLowerCase();
  return (table, description) => {
    if (isKernel) return table.value(description, "label") === query;
    const texts = [table.scopePath(description), table.ownFrame(description)?.line];
    texts.push(...["name", "label", "process", "kind", "op"].map((field) => table.value(description, field)));
    return texts.some((text) => text?.toLowerCase().includes(wanted));
  };
}
