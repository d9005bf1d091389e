// The slices that a link, the legend or the search marks. All but the search go by identity, not by text.

// Whether a look agrees with the value that the address has under each key.
const LOOK_TESTS = {
  work: (table, look, key) => table.value(look, "key") === key,
  kind: (table, look, kind) => table.value(look, "kind") === kind,
  pid: (table, look, pid) => table.value(look, "pid") === pid,
  module: (table, look, module) => table.stack(look).some((frame) => frame.module === module),
  scope(table, look, path) {
    let own;
    return (table.value(look, "scope") ?? []).some((name) => (own = own === undefined ? name : `${own}/${name}`) === path);
  },
  line(table, look, line) {
    const name = address.get("function");
    const isThere = (frame) => frame.line === line || (frame.line?.startsWith(`${line}:`) && (!name || frame.function === name));
    return table.stack(look).some(isThere);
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
    const tests = { ...LOOK_TESTS, find: searchTest(tracks), legend: legendTest(colours) };
    const [lookTests, trackTests] = [given(tests), given(TRACK_TESTS)];
    this.collective = tracks.collectives[address.numbers("collective")[0]];
    this.chosen = this.collective?.map((arrival) => tracks.sliceOfArrival(arrival)).filter(Boolean);
    const agrees = (table) => (_, look) => lookTests.every(([key, test]) => test(table, look, address.get(key)));
    this.hits = new Map(this.active ? tracks.tables.map((table) => [table, new Uint8Array(table.looks).map(agrees(table))]) : []);
    const lanes = tracks.lanes.filter(({ track }) => trackTests.every(([key, test]) => test(track, address.get(key))));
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
    const [hit, { look }] = [this.hits.get(lane.table), lane.table];
    return (at) => hit[look[at]] === 1;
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
        if (end[at] - start[at] + bonusNs > longestNs) [longestNs, this.longest] = [end[at] - start[at] + bonusNs, { lane, at }];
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
      if (slice) at = lane === slice.lane ? slice.at + direction : this.firstAfter(lane, slice) - (direction < 0);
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
      work: () => longest && valueOf(longest, "label"),
      collective: () => "one collective",
      legend: (value) => colours.legend.find((entry) => entry.value === value)?.label,
      rank: (rank) => `rank ${rank}`,
      pid: (pid) => `process ${pid}`,
      find: () => null,
    };
    const given = MARK_KEYS.filter((key) => address.get(key) !== null);
    return given.map((key) => (words[key] ?? String)(address.get(key))).filter(Boolean).join(", ");
  }
}

function legendTest(colours) {
  const valueIn = COLOUR_MODES[colours.mode];
  const counts = (table, value) => table === colours.main || (value && colours.mode === "line" && table.name === "stack_samples");
  return (table, look, value) => Boolean(counts(table, value)) && (valueIn(table, look) ?? "") === value;
}

/** The whole short name of a kernel finds that kernel alone. Other text is looked for in every name. */
function searchTest(tracks) {
  const query = address.get("find")?.trim();
  const isKernel = tracks.tables.some((table) => table.values.label?.includes(query));
  const wanted = query?.toLowerCase();
  return (table, look) => {
    if (isKernel) return table.value(look, "label") === query;
    const texts = [table.scopePath(look), table.ownFrame(look)?.line];
    texts.push(...["name", "label", "process", "kind", "op"].map((field) => table.value(look, field)));
    return texts.some((text) => text?.toLowerCase().includes(wanted));
  };
}
