// The roofline, as SVG. The longest kernels lie on top, and are named.

const ROOFLINE = { height: 420, left: 62, right: 14, top: 12, bottom: 42 };
const MOST_ROOFS = 3;
const MOST_NAMED_POINTS = 8;
const MOST_TIMES_SHORTER = 10;
const LABEL_CHARACTER_WIDTH = 6.2;
const LIMIT_COLOURS = { compute: PALETTE[0], memory: PALETTE[1], cache: PALETTE[2], latency: PALETTE[3] };

const limitOf = ({ bound, unit }) => (bound === "memory" && /\bL[12]\b/.test(unit) ? "cache" : bound);
const limitColour = (limit) => LIMIT_COLOURS[limit] ?? theme.neutral;
const limitText = (limit) => (limit === "too small" ? "too small to fill the GPU" : `${limit}-bound`);

/** Each kernel has the roof of its own mix of precisions. Those of the longest are drawn, if they differ. */
function distinctRoofs(points) {
  const roofs = [];
  for (const point of points.filter(({ peakFlops, peakBytes }) => peakFlops && peakBytes)) {
    if (roofs.every((roof) => Math.abs(Math.log(roof.peakFlops / point.peakFlops)) > 0.8)) roofs.push(point);
  }
  return roofs.slice(0, MOST_ROOFS);
}

/** A logarithmic axis from `from` to `to` pixels, with some room around the values. */
function logAxis(values, from, to, room) {
  const [low, high] = [Math.log10(smallest(values) / room), Math.log10(largest(values) * room)];
  const every = Math.ceil((45 * (high - low)) / Math.abs(to - from));
  const powers = Array.from(
    { length: Math.floor(high) - Math.ceil(low) + 1 },
    (_, at) => Math.ceil(low) + at,
  );
  return {
    at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from),
    low: 10 ** low,
    high: 10 ** high,
    ticks: powers.filter((power) => power % every === 0).map((power) => Number(`1e${power}`)),
  };
}

function drawRoofline(box, { points }) {
  const { height, left, right, top, bottom } = ROOFLINE;
  const [width, roofs] = [box.clientWidth, distinctRoofs(points)];
  const ridges = roofs.map((roof) => roof.peakFlops / roof.peakBytes);
  const x = logAxis([...points.map((point) => point.intensity), ...ridges], left, width - right, 5);
  const y = logAxis(
    [...points.map((one) => one.flops), ...roofs.map((roof) => roof.peakFlops)],
    height - bottom,
    top,
    2.2,
  );
  const taken = [];
  const roofParts = roofs.flatMap((roof, at) => drawRoof(roof, x, y, at === 0, taken));
  const dots = points.map((point) => ({
    point,
    cx: x.at(point.intensity),
    cy: y.at(point.flops),
    r: 3.5 + 8.5 * Math.sqrt(point.time / points[0].time),
  }));
  const links = dots.map((dot) => kernelLink(dot, dots, box.dataset.measurement));
  moveByArrows(links);
  const labels = labelsBeside(dots.slice(0, MOST_NAMED_POINTS), taken, width - right);
  const chart = svgElement(
    "svg",
    { viewBox: `0 0 ${width} ${height}` },
    ...rooflineAxes(x, y, width),
    ...roofParts,
  );
  chart.append(...[...links].reverse(), ...labels);
  const legend = [...new Set(points.map(limitOf))].map((limit) =>
    element("span", {}, element("i", { style: { background: limitColour(limit) } }), limitText(limit)),
  );
  box.replaceChildren(chart, element("div", { className: "legend" }, legend));
}

function rooflineAxes(x, y, width) {
  const { height, left, right, top, bottom } = ROOFLINE;
  const line = (x1, y1, x2, y2) => svgElement("line", { class: "grid", x1, y1, x2, y2 });
  const text = (words, attributes) => svgElement("text", { "text-anchor": "middle", ...attributes }, words);
  return [
    ...x.ticks.flatMap((tick) => [
      line(x.at(tick), top, x.at(tick), height - bottom),
      text(tick < 1 ? String(tick) : quantity(tick), { x: x.at(tick), y: height - bottom + 16 }),
    ]),
    ...y.ticks.flatMap((tick) => [
      line(left, y.at(tick), width - right, y.at(tick)),
      text(quantity(tick), { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }),
    ]),
    text("FLOP for each byte of DRAM traffic", { x: (left + width) / 2, y: height - 6 }),
    text("FLOP/s", { transform: `translate(11 ${(height - bottom) / 2}) rotate(-90)` }),
  ];
}

/** Its line and labels. The room that a label takes is added to `taken`. */
function drawRoof({ peakFlops, peakBytes }, x, y, withSlope, taken) {
  const first = Math.max(x.low, y.low / peakBytes);
  const corners = [
    [first, first * peakBytes],
    [peakFlops / peakBytes, peakFlops],
    [x.high, peakFlops],
  ];
  const [start, ridge, end] = corners.map(([intensity, flops]) => [x.at(intensity), y.at(flops)]);
  const label = `peak ${quantity(peakFlops, "FLOP/s")}`;
  taken.push([end[0] - label.length * LABEL_CHARACTER_WIDTH, end[1] - 17, end[0], end[1]]);
  const angle = (180 / Math.PI) * Math.atan2(ridge[1] - start[1], ridge[0] - start[0]);
  const slope = { class: "roof", x: 14, y: -7, transform: `translate(${start}) rotate(${angle})` };
  return [
    svgElement("polyline", { class: "roof", points: [start, ridge, end].join(" ") }),
    svgElement("text", { class: "roof", x: end[0], y: end[1] - 5, "text-anchor": "end" }, label),
    ...(withSlope ? [svgElement("text", slope, `DRAM ${quantity(peakBytes, "B/s")}`)] : []),
  ];
}

/**
 * Of the dots under the pointer, the one whose centre is nearest. A far shorter kernel never hides a long
 * one.
 */
function dotAt(dots, event) {
  const { left, top } = event.target.ownerSVGElement.getBoundingClientRect();
  const distance = ({ cx, cy }) =>
    Math.round(Math.hypot(cx + left - event.clientX, cy + top - event.clientY));
  const under = dots.filter((dot) => distance(dot) <= dot.r + 1);
  const candidates = under.filter(({ point }) => point.time * MOST_TIMES_SHORTER >= under[0].point.time);
  return candidates.find((dot) => distance(dot) === smallest(candidates.map(distance)));
}

function kernelLink(dot, dots, measurement) {
  const view = `kernels-${measurement}`;
  const placeOfDot = ({ point }) => ({ show: view, [view]: point.index });
  const circle = svgElement("circle", {
    cx: dot.cx,
    cy: dot.cy,
    r: dot.r,
    fill: limitColour(limitOf(dot.point)),
  });
  const link = svgElement(
    "a",
    { href: `#${new URLSearchParams(placeOfDot(dot))}`, "aria-label": dot.point.label },
    circle,
  );
  link.classList.toggle("current", leadsHere(link));
  // A click that the keyboard makes has no place, and a `detail` of 0.
  link.addEventListener("click", (event) => {
    const meant = (event.detail && dotAt(dots, event)) || dot;
    link.setAttribute("href", `#${new URLSearchParams(placeOfDot(meant))}`);
  });
  giveTooltip(link, (pointer) => {
    const { point } = (pointer && dotAt(dots, pointer)) || dot;
    const facts = [
      ["Time", `${duration(point.time)} in ${counted(point.launches, "launch", "launches")}`],
      ["Rate", `${quantity(point.flops, "FLOP/s")} at ${quantity(point.intensity)} FLOP/byte`],
      ["Limit", `${limitText(limitOf(point))}. ${point.evidence}`],
      ["Its peak", point.peakFlops && quantity(point.peakFlops, "FLOP/s")],
    ];
    return [element("b", {}, point.label), factList(facts)];
  });
  return link;
}

/** A name for each dot beside which there is room. */
function labelsBeside(dots, taken, rightEdge) {
  taken.push(...dots.map(({ cx, cy, r }) => [cx - r, cy - r, cx + r, cy + r]));
  const isFree = ([x0, y0, x1, y1]) =>
    x0 > ROOFLINE.left &&
    x1 < rightEdge &&
    taken.every(([a0, b0, a1, b1]) => x1 < a0 || a1 < x0 || y1 < b0 || b1 < y0);
  return dots.flatMap(({ point, cx, cy, r }) => {
    const name = point.label.length > 32 ? `${point.label.slice(0, 31)}…` : point.label;
    const width = name.length * LABEL_CHARACTER_WIDTH;
    const corners = [
      [cx + r + 4, cy - 6],
      [cx - r - 4 - width, cy - 6],
      [cx - width / 2, cy + r + 2],
    ];
    const room = corners.map(([left, top]) => [left, top, left + width, top + 12]).find(isFree);
    if (!room) return [];
    taken.push(room);
    const anchor = room[2] < cx ? { x: room[2], "text-anchor": "end" } : { x: room[0] };
    return [svgElement("text", { class: "name", y: room[3] - 2, ...anchor }, name)];
  });
}
