// All the timeline's tracks, and what ties slices of different tracks together: launches, gaps and
// collectives.

async function loadTracks() {
  const tables = [...document.querySelectorAll("script.slices")].map((script) =>
    unpackColumns(script.textContent),
  );
  const header = await inflate(byId("tracks").textContent).json();
  return new Tracks(
    header,
    (await Promise.all(tables)).map((packed) => new SliceTable(packed)),
  );
}

class Tracks {
  constructor({ origin, from, to, steady, tracks, collectives }, tables) {
    Object.assign(this, { origin, from, to: Math.max(to, from + 1), tables, all: tracks, groups: [] });
    this.byNumber = new Map(tracks.map((track) => [track.number, track]));
    for (const track of tracks) {
      const table = tables.find(({ name }) => name === track.table);
      const ranges = table?.lanesOfTracks[track.number] ?? [];
      track.lanes = ranges.map(([first, stop], depth) => ({ track, table, first, stop, depth }));
      if (track.curve) track.curve = curveOf(track.curve);
      if (track.group !== this.groups.at(-1)?.name) this.groups.push({ name: track.group, tracks: [] });
      this.groups.at(-1).tracks.push(track);
    }
    this.lanes = tracks.flatMap((track) => track.lanes);
    // Where start-up is most of the time, the page opens on the steady steps.
    const workEnd = largest(this.lanesOf("work").map(({ table, stop }) => table.reach[stop - 1]));
    const isBrief = steady !== null && workEnd > steady && workEnd - steady < (to - from) / 2;
    this.firstView = isBrief ? [steady, workEnd] : [from, this.to];
    this.collectives = collectives.map((arrivals) =>
      arrivals.map(([rank, start, end, waited]) => ({
        rank,
        start: start - origin,
        end: end - origin,
        waited,
      })),
    );
  }

  lanesOf(table, keep = () => true) {
    return this.lanes.filter((lane) => lane.table.name === table && keep(lane.track));
  }

  /** The call that launched a piece of work, if it was traced. */
  launchOf(work) {
    const submitted = startOf(work) - work.lane.table.number(work.at, "submit_ns");
    if (Number.isNaN(submitted)) return null;
    const [pid, thread] = [fieldOf(work, "pid"), fieldOf(work, "thread")];
    const isOwn = (track) =>
      track.source === work.lane.track.source && track.pid === pid && track.part === thread;
    const calls = this.lanesOf("calls", isOwn).map((lane) => sliceAt(lane, submitted));
    // A launch can lie inside a wait or another call, so it is the one that began last.
    const single = calls.filter((call) => call && !call.lane.table.isBlock(call.at));
    return single.sort((a, b) => startOf(b) - startOf(a))[0] ?? null;
  }

  /** The first piece of work that a call launched. */
  launchedBy(call) {
    const { source, pid, part } = call.lane.track;
    for (const lane of this.lanesOf("work", (track) => track.source === source)) {
      for (let at = slicesBetween(lane, startOf(call), Infinity)[0]; at < lane.stop; at++) {
        const submitted = lane.table.start[at] - lane.table.number(at, "submit_ns");
        const work = submitted >= startOf(call) && submitted <= endOf(call) && { lane, at };
        if (work && fieldOf(work, "pid") === pid && fieldOf(work, "thread") === part) return work;
      }
    }
    return null;
  }

  /** The gap around `time` on a track of work: its whole device's if that is idle too, or else its own. */
  gapAt(track, time) {
    const ofDevice = gapIn(
      this.lanesOf("work", (other) => other.group === track.group),
      time,
    );
    const gap = ofDevice ?? gapIn(track.lanes, time);
    if (!gap) return null;
    const [start, end] = [
      gap.before ? endOf(gap.before) : this.from,
      gap.after ? startOf(gap.after) : this.to,
    ];
    return { ...gap, track, time, start, end, ofDevice: Boolean(ofDevice) };
  }

  /** The number of the collective that a piece of work is a part of, or -1. */
  collectiveOf(work) {
    const isOwn = ({ rank, start, end }) =>
      rank === work.lane.track.rank && start === startOf(work) && end === endOf(work);
    return work.lane.table.name === "work"
      ? this.collectives.findIndex((arrivals) => arrivals.some(isOwn))
      : -1;
  }

  /** The slice of one rank's part of a collective, or else the block that it was merged into. */
  sliceOfArrival({ rank, start, end }) {
    const there = this.lanesOf("work", (track) => track.rank === rank).map((lane) => sliceAt(lane, start));
    const exact = there.find((slice) => slice && startOf(slice) === start && endOf(slice) === end);
    return exact ?? there.find((slice) => slice?.lane.table.isBlock(slice.at));
  }
}

/** The slices before and after `time` on these lanes, or null if one covers it. */
function gapIn(lanes, time) {
  let [before, after] = [null, null];
  for (const lane of lanes) {
    const next = firstIndex(lane.first, lane.stop, (at) => lane.table.start[at] > time);
    if (next > lane.first && lane.table.reach[next - 1] > time) return null;
    if (next > lane.first && !(before && endOf(before) >= lane.table.end[next - 1]))
      before = { lane, at: next - 1 };
    if (next < lane.stop && !(after && startOf(after) <= lane.table.start[next])) after = { lane, at: next };
  }
  return { before, after };
}

function curveOf({ steps, values, texts }) {
  let time = 0;
  return {
    times: steps.map((step) => (time += step)),
    values,
    texts,
    low: Math.min(0, smallest(values)),
    high: largest(values),
  };
}

const readingText = ({ curve, part }, value) => curve.texts?.[value] ?? valueOfField(part, value);

/** The index of the reading that holds at `time`, or -1 before the first. */
const readingAt = ({ times }, time) => firstIndex(0, times.length, (at) => times[at] > time) - 1;
