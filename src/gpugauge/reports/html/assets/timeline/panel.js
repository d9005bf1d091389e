// The panel under the timeline, which tells of the selection for as long as it stays.

const MOST_FACTS_IN_A_COLUMN = 10;

function showPanel(timeline) {
  const { selection } = timeline.view;
  const panel = byId("selection");
  panel.hidden = !selection;
  if (!selection) return;
  const describe = selection.slice ? describeSlice : selection.gap ? describeGap : describeRange;
  const { title, parts, actions = [] } = describe(timeline, selection);
  const [heading, body] = [element("h3", {}, title), element("div", { className: "parts" }, parts)];
  const copy = async (event) => {
    await navigator.clipboard.writeText(`${title}\n${body.innerText}`);
    event.target.textContent = "Copied";
  };
  const close = () => {
    timeline.select(null);
    timeline.canvas.focus({ preventScroll: true });
  };
  const all = [
    ...actions.filter(Boolean),
    ["Zoom to it", () => timeline.fitSelection()],
    ["Copy", copy],
    ["Close", close],
  ];
  const buttons = all.map(([text, onclick]) => element("button", { onclick }, text));
  panel.replaceChildren(
    element("div", { className: "toolbar" }, heading, element("span", { className: "buttons" }, buttons)),
    body,
  );
}

const titled = (heading, content) => content && element("div", {}, element("h4", {}, heading), content);
const timeFacts = (origin, start, end) => [
  ["From", moment(origin + start, 1)],
  ["To", moment(origin + end, 1)],
];

function describeSlice(timeline, { slice, partner, start, end }) {
  const { tracks } = timeline;
  const { table, track } = slice.lane;
  const [name, key, collective] = [fieldOf(slice, "name"), fieldOf(slice, "key"), tracks.collectiveOf(slice)];
  const isSingle = !table.isBlock(slice.at);
  const ofOwnSource = (other) => other.source === track.source;
  // The GPU's work tells what a frame was spent on, and what a wait waited for.
  const showsGpu =
    table.name === "frames" || table.name === "stack_samples" || fieldOf(slice, "kind") === "wait";
  const facts = [["On", `${track.name} of ${track.group}`], ...sliceFacts(slice, tracks.origin)].filter(
    ([, value]) => value,
  );
  const half = facts.length > MOST_FACTS_IN_A_COLUMN ? Math.ceil(facts.length / 2) : facts.length;
  return {
    title: sliceTitle(slice),
    parts: [
      factList(facts.slice(0, half)),
      half < facts.length && factList(facts.slice(half)),
      collective >= 0 && collectiveBars(timeline, tracks.collectives[collective]),
      isSingle && titled("Stack, innermost first", stackList(slice)),
      isSingle &&
        key &&
        name !== sliceTitle(slice) &&
        titled("Full name", element("code", { className: "whole" }, name)),
      ...(showsGpu ? gpuActivity(tracks, start, end, ofOwnSource) : []),
      ...(table.name === "frames"
        ? hostActivity(tracks, start, end, (other) => ofOwnSource(other) && other.pid === track.pid)
        : []),
    ],
    actions: [
      collective >= 0 && ["On all ranks", () => address.follow({ show: "timeline", collective })],
      partner && [table.name === "work" ? "Its launch" : "Its work", () => timeline.goTo(partner)],
      isSingle && key && ["Mark all alike", () => timeline.mark({ work: key })],
    ],
  };
}

/** A collective ends on all ranks together, so its bars end together too, whatever the ranks' clocks say. */
function collectiveBars(timeline, arrivals) {
  const longest = largest(arrivals.map(({ start, end }) => end - start));
  const last = arrivals.find(({ waited }) => waited === 0).rank;
  const rows = [...arrivals]
    .sort((a, b) => a.waited - b.waited)
    .map((arrival) => {
      const { rank, start, end, waited } = arrival;
      const [waiting, width] = [
        Math.min(waited, end - start),
        (ns) => ({ width: `${(100 * ns) / longest}%` }),
      ];
      const bars = [
        element("i", { className: "waiting", style: width(waiting) }),
        element("i", { style: width(end - start - waiting) }),
      ];
      const slice = timeline.tracks.sliceOfArrival(arrival);
      return element(
        "li",
        {},
        element("button", { disabled: !slice, onclick: () => timeline.goTo(slice) }, `rank ${rank}`),
        element("span", { className: "bars" }, bars),
        element("span", {}, rank === last ? "came last" : `waited ${duration(waited)} for rank ${last}`),
      );
    });
  return titled("On all ranks", element("ul", { className: "arrivals" }, rows));
}

function describeGap(timeline, { gap, start, end }) {
  const { tracks } = timeline;
  const { track, before, after, ofDevice } = gap;
  // The work after the gap was late, so it is that work's process that the GPU waited for.
  const pid = (after ?? before) && fieldOf(after ?? before, "pid");
  const host = hostActivity(
    tracks,
    start,
    end,
    (other) => other.source === track.source && (!pid || other.pid === pid),
  );
  const submitted = after && startOf(after) - after.lane.table.number(after.at, "submit_ns");
  const when =
    submitted <= start
      ? "before the gap began, so the host was not late"
      : `${duration(submitted - start)} into the gap`;
  const facts = [
    ...timeFacts(tracks.origin, start, end),
    ["After", before && sliceLabel(before)],
    ["Before", after && sliceLabel(after)],
    ["Next submitted", after && !Number.isNaN(submitted) ? when : undefined],
  ];
  return {
    title: `${ofDevice ? track.group : track.name} was idle for ${duration(end - start)}`,
    parts: [
      factList(facts),
      ...(host.length
        ? host
        : [element("p", { className: "note" }, "Nothing was traced of the host in this time.")]),
      ...(ofDevice ? [] : gpuActivity(tracks, start, end, (other) => other.group === track.group)),
    ],
  };
}

/** It counts the tracks that are shown and, where some are marked, only their sources. */
function describeRange({ tracks, view: { marks } }, { start, end }) {
  const sources = new Set([...marks.tracks].map((track) => track.source));
  const keep = (track) => track.top !== undefined && (!sources.size || sources.has(track.source));
  const parts = [
    factList(timeFacts(tracks.origin, start, end)),
    ...gpuActivity(tracks, start, end, keep),
    ...hostActivity(tracks, start, end, keep),
  ];
  return { title: `A range of ${duration(end - start)}`, parts };
}
