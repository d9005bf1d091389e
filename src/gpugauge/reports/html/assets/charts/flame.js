// The flame graph of GPU and idle time by the host's stacks, with callers on top.

const FLAME_TIMES = { both: "GPU and idle time", gpu: "GPU time", idle: "Idle time" };
const FLAME_ROW_HEIGHT = 20;
const NARROWEST_FRAME_PIXELS = 3;

/**
 * The nodes by their number in the data, each with its time and its callees'. Without `library`, only the
 * user's.
 */
function flameNodes({ frames, parents, gpu, idle }, library) {
  const made = (frame, parent, id) => ({ frame, parent, id, gpu: 0, idle: 0, children: new Map() });
  const nodes = [made({ name: "all" }, null, 0)];
  for (let id = 1; id < parents.length; id++) {
    const [frame, parent] = [frames[id], nodes[parents[id]]];
    const hidden = frame.library && !library;
    if (!hidden && !parent.children.has(frame.name)) parent.children.set(frame.name, made(frame, parent, id));
    nodes.push(hidden ? parent : parent.children.get(frame.name));
  }
  nodes.forEach((own, id) => {
    for (let node = own; node && gpu[id] + idle[id]; node = node.parent) {
      node.gpu += gpu[id];
      node.idle += idle[id];
    }
  });
  return nodes;
}

function drawFlame(box, data) {
  const times = Object.hasOwn(FLAME_TIMES, address.get("flame")) ? address.get("flame") : "both";
  const library = Boolean(address.get("flame-library"));
  const nodes = flameNodes(data, library);
  const weight = (node) => (times === "both" ? node.gpu + node.idle : node[times]);
  const wanted = nodes[address.numbers("flame-at")[0]];
  const focus = wanted && weight(wanted) ? wanted : nodes[0];
  const change = (changes, selector) => {
    address.set({ show: "flame", ...changes });
    drawFlame(box, data);
    box.querySelector(selector)?.focus({ preventScroll: true });
    hideTooltip();
  };

  const boxes = [];
  function add(node, depth, left, width) {
    const button = flameBox(node, times, weight(node) / weight(nodes[0]));
    Object.assign(button.style, {
      top: `${depth * FLAME_ROW_HEIGHT}px`,
      left: `${100 * left}%`,
      width: `${100 * width}%`,
    });
    button.classList.toggle("narrow", width * box.clientWidth < NARROWEST_LABELLED);
    button.classList.toggle("current", node === focus);
    button.addEventListener("click", () => change({ "flame-at": node.id || null }, ".current"));
    boxes.push({ button, depth });
  }
  function addWithCallees(node, depth, left) {
    const width = weight(node) / weight(focus);
    if (!(width * box.clientWidth >= NARROWEST_FRAME_PIXELS)) return;
    add(node, depth, left, width);
    for (const child of [...node.children.values()].sort((a, b) => weight(b) - weight(a))) {
      addWithCallees(child, depth + 1, left);
      left += weight(child) / weight(focus);
    }
  }
  const callers = [];
  for (let node = focus.parent; node; node = node.parent) callers.unshift(node);
  callers.forEach((node, depth) => add(node, depth, 0, 1));
  addWithCallees(focus, callers.length, 0);

  const buttons = boxes.map(({ button }) => button);
  moveByArrows(buttons, callers.length);
  const height = `${(largest([0, ...boxes.map(({ depth }) => depth)]) + 1) * FLAME_ROW_HEIGHT}px`;
  const graph = element(
    "div",
    { className: "frames", style: { height } },
    buttons.length ? buttons : "There is none.",
  );
  box.replaceChildren(flameToolbar(focus, times, library, change), graph);
}

function flameBox(node, times, share) {
  const gpuShare = times === "both" ? node.gpu / (node.gpu + node.idle) : Number(times === "gpu");
  const background = `linear-gradient(90deg, var(--gpu) ${100 * gpuShare}%, var(--idle) 0)`;
  const { name, code, module, library, line } = node.frame;
  const button = element(
    "button",
    { className: library ? "library" : line ? "own" : "", style: { background } },
    name,
  );
  giveTooltip(button, () => [
    element("b", {}, name),
    factList([
      ["Source", code && element("code", {}, code)],
      ["Module", module],
      ["GPU time", duration(node.gpu)],
      ["Idle time", duration(node.idle)],
      ["Share", percent(share)],
    ]),
  ]);
  return button;
}

function flameToolbar(focus, times, library, change) {
  const options = Object.entries(FLAME_TIMES).map(([value, text]) =>
    element("option", { value, selected: value === times }, text),
  );
  const chooser = element(
    "select",
    { ariaLabel: "Which time", onchange: () => change({ flame: chooser.value }, "select") },
    options,
  );
  const onchange = () => change({ "flame-library": library ? null : 1 }, "input");
  const key = (name, text) =>
    element("span", {}, element("i", { style: { background: `var(--${name})` } }), text);
  const { line, name } = focus.frame;
  const place = (line && { line }) || (focus.parent && !name.startsWith("[") && { find: name });
  return element(
    "div",
    { className: "toolbar" },
    element(
      "span",
      { className: "legend" },
      key("gpu", "GPU time of the work that it launched"),
      key("idle", "GPU idle while the host was here"),
    ),
    place && linkTo({ show: "timeline", ...place }, `Show ${line ?? name} in the timeline`),
    element(
      "label",
      {},
      element("input", { type: "checkbox", checked: library, onchange }),
      " library frames",
    ),
    chooser,
  );
}
