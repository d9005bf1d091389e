// A selection has `start` and `end`, and is a `slice`, a `gap`, or else just that range.
// These make selections, step from one to the next, and turn them into the address and back.

/** A call's `partner` is the work that it launched, and that work's is the call. */
function sliceSelection(tracks, slice) {
  const { name } = slice.lane.table;
  const launches = name === "calls" && fieldOf(slice, "kind") !== "wait";
  const partner = name === "work" ? tracks.launchOf(slice) : launches ? tracks.launchedBy(slice) : null;
  return { slice, partner, start: startOf(slice), end: endOf(slice) };
}

function gapSelection(tracks, track, time) {
  const gap = track.table === "work" ? tracks.gapAt(track, time) : null;
  return gap && gap.end > gap.start ? { gap, start: gap.start, end: gap.end } : null;
}

const rangeSelection = (a, b) => ({ start: Math.round(Math.min(a, b)), end: Math.round(Math.max(a, b)) });

function selectionFields(selection, origin) {
  const fields = cleared(SELECTION_KEYS);
  if (!selection) return fields;
  const { slice, gap, start, end } = selection;
  if (slice) return { ...fields, slice: [slice.lane.track.number, slice.lane.depth, slice.at] };
  return gap
    ? { ...fields, gap: [gap.track.number, origin + Math.floor(gap.time)] }
    : { ...fields, range: [origin + start, origin + end] };
}

/** Null if the address has none, or one that this page lacks. */
function selectionInAddress(tracks) {
  const [[number, depth, at], [gapTrack, time], range] = SELECTION_KEYS.map(address.numbers);
  const lane = tracks.byNumber.get(number)?.lanes[depth];
  if (lane && Number.isInteger(at) && at >= lane.first && at < lane.stop)
    return sliceSelection(tracks, { lane, at });
  if (tracks.byNumber.has(gapTrack) && time !== undefined)
    return gapSelection(tracks, tracks.byNumber.get(gapTrack), time - tracks.origin);
  if (range.length !== 2) return null;
  // A link to a stutter, or to a point of a chart of frames, gives that frame's times.
  const [start, end] = range.map((moment) => moment - tracks.origin);
  const frames = tracks.lanesOf("frames").map((frameLane) => sliceAt(frameLane, start));
  const frame = frames.find((slice) => slice && startOf(slice) === start && endOf(slice) === end);
  return frame ? sliceSelection(tracks, frame) : rangeSelection(start, end);
}

/** The slice that an arrow key leads to: `across` along a lane, or `down` from lane to lane. */
function neighbour({ lanes, view: { selection, from, to } }, across, down) {
  const shown = lanes.shown.flatMap((track) => track.shownLanes);
  const { slice, gap, lastSlice } = selection ?? {};
  const current = slice ?? lastSlice;
  if (gap && across) return across > 0 ? gap.after : gap.before;
  const middle = selection ? (selection.start + selection.end) / 2 : (from + to) / 2;
  if (!current) {
    const lane = gap?.track.lanes[0] ?? shown.find(({ table }) => table.name === "work") ?? shown[0];
    return lane && nearestSlice(lane, selection ? middle : from);
  }
  if (across)
    return { lane: current.lane, at: clamp(current.at + across, current.lane.first, current.lane.stop - 1) };
  const lane = shown[shown.indexOf(current.lane) + down];
  return lane && nearestSlice(lane, middle);
}

/** A range from the slice at which it began to the next one in this direction. */
function widened({ view: { selection } }, across) {
  const [firstSlice, last] = [
    selection?.slice ?? selection?.firstSlice,
    selection?.slice ?? selection?.lastSlice,
  ];
  if (!firstSlice) return selection;
  const lastSlice = { lane: last.lane, at: clamp(last.at + across, last.lane.first, last.lane.stop - 1) };
  const both = [firstSlice, lastSlice];
  return { ...rangeSelection(smallest(both.map(startOf)), largest(both.map(endOf))), firstSlice, lastSlice };
}

/** The next gap on the selection's track that is wide enough to see. */
function nextGap({ tracks, canvas, view: { selection, from, to } }) {
  const own = selection?.gap?.track ?? selection?.slice?.lane.track;
  const track = own?.table === "work" ? own : tracks.lanesOf("work")[0]?.track;
  if (!track) return null;
  const [lane] = track.lanes;
  const { start, reach } = lane.table;
  const narrowest = (3 * (to - from)) / canvas.clientWidth;
  for (
    let at = slicesBetween(
      lane,
      (selection?.gap ? selection.end : (selection?.start ?? from)) + 1,
      Infinity,
    )[0];
    at + 1 < lane.stop;
    at++
  ) {
    const found =
      start[at + 1] - reach[at] >= narrowest && gapSelection(tracks, track, (reach[at] + start[at + 1]) / 2);
    if (found) return found;
  }
  return null;
}
