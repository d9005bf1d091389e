// What the GPU and the host did in a stretch of time.

const MOST_ACTIVITIES = 5;
// For each of the host's tables: its heading, and the text and the place to mark for a description.
const HOST_ACTIVITIES = {
  stack_samples: {
    heading: "The host was at",
    describe(table, description) {
      const [frame, state] = [table.ownFrame(description), table.value(description, "state")];
      return {
        text: table.label(description) + (state ? `, ${state}` : ""),
        code: frame?.code,
        place: frame?.line && { line: frame.line },
      };
    },
  },
  calls: {
    heading: "In these calls",
    describe: (table, description) => ({ text: table.label(description) }),
  },
  scopes: {
    heading: "In these scopes",
    describe: (table, description) => ({
      text: table.scopePath(description) ?? "unnamed",
      place: { scope: table.scopePath(description) },
    }),
  },
};

/**
 * The time of the slices on these lanes between `start` and `end`, by what `describe` makes of their
 * descriptions.
 */
function timeByDescription(lanes, start, end, describe) {
  const totals = new Map();
  for (const lane of lanes) {
    const { table } = lane;
    const [first, stop] = slicesBetween(lane, start, end);
    for (let at = first; at < stop; at++) {
      const inside = Math.min(table.end[at], end) - Math.max(table.start[at], start);
      // A block's time is not all its longest slice's, so it has a description of its own.
      if (inside > 0 && table.isBlock(at))
        addTo(totals, -1, (inside * table.busy[at]) / (table.end[at] - table.start[at]));
      else if (inside > 0) addTo(totals, table.description[at], inside);
    }
  }
  const found = new Map();
  for (const [description, ns] of totals) {
    const activity = description < 0 ? { text: "merged slices" } : describe(lanes[0].table, description);
    found.set(activity.text, { ...activity, ns: ns + (found.get(activity.text)?.ns ?? 0) });
  }
  // Of scopes that were open equally long, the innermost says most.
  return [...found.values()].sort((a, b) => b.ns - a.ns || b.text.length - a.text.length);
}

/** The time in which any slice of these lanes ran. Overlaps count once. */
function busyBetween(lanes, start, end) {
  const ranges = lanes.map((lane) => slicesBetween(lane, start, end));
  const sorted = (column) => {
    const times = new Float64Array(sum(ranges.map(([first, stop]) => stop - first)));
    ranges.reduce(
      (at, [first, stop], lane) => (
        times.set(lanes[lane].table[column].subarray(first, stop), at),
        at + stop - first
      ),
      0,
    );
    return times.sort();
  };
  const [starts, ends] = [sorted("start"), sorted("end")];
  let [busy, reached] = [0, start];
  starts.forEach((own, at) => {
    const until = Math.min(ends[at], end);
    busy += Math.max(0, until - Math.max(own, reached));
    reached = Math.max(reached, until);
  });
  return busy;
}

function activityList(heading, activities, wholeNs) {
  if (!activities.length) return null;
  const rows = activities
    .slice(0, MOST_ACTIVITIES)
    .map(({ text, code, place, ns }) =>
      element(
        "li",
        {},
        element(
          "span",
          {},
          place ? linkTo({ show: "timeline", ...place }, text) : text,
          code && element("code", {}, code),
        ),
        element("span", { className: "number" }, duration(ns), shareBar(Math.min(1, ns / wholeNs))),
      ),
    );
  const more = activities.length - rows.length;
  const rest = more > 0 && element("li", { className: "note" }, `and ${count(more)} more`);
  return element(
    "div",
    {},
    element("h4", {}, heading),
    element("ul", { className: "activities" }, rows, rest),
  );
}

/** `keep` chooses the tracks that count. */
function hostActivity(tracks, start, end, keep) {
  return Object.entries(HOST_ACTIVITIES)
    .map(([table, { heading, describe }]) =>
      activityList(
        heading,
        timeByDescription(tracks.lanesOf(table, keep), start, end, describe),
        end - start,
      ),
    )
    .filter(Boolean);
}

function gpuActivity(tracks, start, end, keep) {
  const lanes = tracks.lanesOf("work", keep);
  const devices = [...new Set(lanes.map((lane) => lane.track.group))].map((name) => ({
    text: name,
    ns: busyBetween(
      lanes.filter((lane) => lane.track.group === name),
      start,
      end,
    ),
  }));
  const describe = (table, description) => ({
    text: table.label(description),
    place: { work: table.value(description, "key") },
  });
  const busy = lanes[0]?.table.merged ? "Busy for at most" : "Busy for";
  const processes = timeByDescription(lanes, start, end, (table, description) => ({
    text: table.value(description, "process"),
  }));
  return [
    activityList(busy, devices, end - start),
    activityList("Running", timeByDescription(lanes, start, end, describe), end - start),
    processes.length > devices.length && activityList("For these processes", processes, end - start),
  ];
}
