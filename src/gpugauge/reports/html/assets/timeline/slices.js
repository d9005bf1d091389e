// The slices of one table, as slices.py packed them. Times count from the timeline's origin, so they stay
// exact.
// A slice is given as { lane, at }, where `at` is its index in the arrays of `lane.table`.
// What many slices share, such as name and stack, is a description, which is given by its number.

class SliceTable {
  constructor({ table, lanes, values, moments, columns }) {
    Object.assign(this, { name: table, lanesOfTracks: lanes, values, moments, columns });
    if (values.stack) {
      const { parents, frameOfNode, frames } = values.stack;
      values.stack = parents.map((parent, node) => ({ parent, ...frames[frameOfNode[node]] }));
    }
    const { gap, length } = columns;
    this.start = new Float64Array(gap.rows);
    this.end = new Float64Array(gap.rows);
    for (let at = 0, end = 0; at < gap.rows; at++) {
      this.start[at] = end + gap.get(at);
      this.end[at] = end = this.start[at] + length.get(at);
    }
    this.description = columns.description.all(Int32Array);
    this.nameCodes = columns["description.name"].all(Int32Array);
    this.descriptions = this.nameCodes.length;
    // For a block of merged slices, how many they are and their lengths together. NaN for a single one.
    this.merged = columns.slices?.all();
    this.busy = columns.busy?.all();
    // The latest end so far on each lane, which can be searched even where slices overlap.
    this.reach = this.end.slice();
    for (const [first, stop] of Object.values(lanes).flat()) {
      for (let at = first + 1; at < stop; at++) this.reach[at] = Math.max(this.reach[at], this.reach[at - 1]);
    }
  }

  isBlock(at) {
    return this.merged?.[at] > 1;
  }

  busyNs(at) {
    return this.isBlock(at) ? this.busy[at] : this.end[at] - this.start[at];
  }

  /** A number that each slice has of its own, or undefined. */
  number(at, column) {
    const value = this.columns[`own.${column}`]?.get(at);
    return Number.isNaN(value) || this.isBlock(at) ? undefined : value;
  }

  /** A field of a description, or undefined. Work has a short `label` and a `key` beside its name. */
  value(description, field) {
    const column = this.columns[`description.${field === "label" || field === "key" ? "name" : field}`];
    return this.values[field]?.[column.get(description)];
  }

  label(description) {
    return this.value(description, "label") ?? this.value(description, "name");
  }

  scopePath(description) {
    return this.value(description, "scope")?.join("/") || undefined;
  }

  /** The frames of a description's stack, the innermost first. */
  stack(description) {
    const frames = [];
    for (let frame = this.value(description, "stack"); frame; frame = this.values.stack[frame.parent])
      frames.push(frame);
    return frames;
  }

  /** The innermost frame that is the user's own code, or undefined. */
  ownFrame(description) {
    let frame = this.value(description, "stack");
    while (frame && !frame.user) frame = this.values.stack[frame.parent];
    return frame;
  }
}

/** The range of a lane's slices that may touch the time from `from` to `to`. */
function slicesBetween({ table, first, stop }, from, to) {
  const low = firstIndex(first, stop, (at) => table.reach[at] >= from);
  return [low, firstIndex(low, stop, (at) => table.start[at] > to)];
}

/** The slice of a lane at `time`, or else the longest within `slack` of it. */
function sliceAt(lane, time, slack = 0) {
  const { start, end } = lane.table;
  const [first, stop] = slicesBetween(lane, time - slack, time + slack);
  let best;
  for (let at = first; at < stop; at++) {
    if (start[at] <= time && time < end[at]) return { lane, at };
    if (best === undefined || end[at] - start[at] > end[best] - start[best]) best = at;
  }
  return best === undefined ? null : { lane, at: best };
}

function nearestSlice(lane, time) {
  const { start, end } = lane.table;
  const at = Math.min(slicesBetween(lane, time, time)[0], lane.stop - 1);
  return { lane, at: at > lane.first && time - end[at - 1] < start[at] - time ? at - 1 : at };
}

const startOf = ({ lane, at }) => lane.table.start[at];
const endOf = ({ lane, at }) => lane.table.end[at];
const fieldOf = ({ lane, at }, field) => lane.table.value(lane.table.description[at], field);

function sliceLabel({ lane: { table }, at }) {
  if (table.isBlock(at)) return `${count(table.merged[at])} merged`;
  if (table.name !== "frames") return table.label(table.description[at]);
  return table.value(table.description[at], "dropped") === "true" ? "dropped" : duration(table.busyNs(at));
}
