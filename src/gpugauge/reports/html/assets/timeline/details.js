// What there is to say of one slice, for the tooltip and for the panel of the selection.

// Fields whose name alone would not be clear. All others are headed by their name.
const FIELD_HEADINGS = { op: "Operator", packet_type: "Packet", submit_ns: "Queued for", dtypes: "Types" };
// These are in the title, or are shown in another form.
const UNLISTED_FIELDS = ["name", "label", "key", "pid", "process", "scope", "stack", "id"];

function sliceTitle(slice) {
  const { table, track } = slice.lane;
  if (table.name !== "frames" || table.isBlock(slice.at)) return sliceLabel(slice);
  return `${track.group.slice(0, -1)} ${table.number(slice.at, "id") ?? ""}`;
}

/** Pairs of a heading and a text, which is undefined where it is unknown. */
function sliceFacts(slice, origin) {
  const {
    lane: { table },
    at,
  } = slice;
  const description = table.description[at];
  const times = [
    ["Start", moment(origin + startOf(slice), 1)],
    ["Duration", duration(endOf(slice) - startOf(slice))],
  ];
  if (table.isBlock(at))
    return [...times, ["Together", duration(table.busy[at])], ["Longest", table.label(description)]];
  const listed = (fields) => fields.filter((field) => !UNLISTED_FIELDS.includes(field));
  const numbers = listed(
    Object.keys(table.columns)
      .filter((name) => name.startsWith("own."))
      .map((name) => name.slice(4)),
  );
  const numberText = (field, value) => {
    const isMoment = table.moments.includes(field) && field !== "submit_ns";
    return isMoment ? moment(origin + startOf(slice) - value, 1) : valueOfField(field, value);
  };
  const flagged = (text) => (text === "true" ? "yes" : text === "false" ? undefined : text);
  const heading = (field) => FIELD_HEADINGS[field] ?? headingOf(field);
  return [
    ...times,
    ...numbers
      .filter((field) => table.number(at, field) !== undefined)
      .map((field) => [heading(field), numberText(field, table.number(at, field))]),
    ["Process", table.value(description, "process")],
    [
      "Scope",
      table.scopePath(description) ?? (table.name === "work" && table.values.scope ? "none" : undefined),
    ],
    ["Line", table.ownFrame(description)?.line],
    ...listed(Object.keys(table.values)).map((field) => [
      heading(field),
      flagged(table.value(description, field)),
    ]),
  ];
}

/** The frames of a slice's stack, the innermost first. Those of libraries are faint. */
function stackList(slice) {
  const frames = slice.lane.table.stack(slice.lane.table.description[slice.at]);
  const items = frames.map(({ function: name, line, module, code, user }) => {
    const place = line && (user ? linkTo({ show: "timeline", line }, line) : line);
    const text = [name, " ", place, module && ` in ${module}`, code && element("code", {}, code)];
    return element("li", { className: user ? "own" : "" }, text);
  });
  return items.length ? element("ol", { className: "stack" }, items) : null;
}
