// One kernel of a measurement, or two side by side: causes first, then stalls by line, then every figure.

function drawKernels(box, data) {
  const key = `kernels-${box.dataset.measurement}`;
  const keys = [key, `${key}-beside`];
  const [chosen, beside] = keys.map((own) =>
    data.kernels.find((one) => String(one.index) === address.get(own)),
  );
  const kernels = [chosen ?? data.kernels[0], beside];
  const choosers = keys.map((own, side) => {
    const options = data.kernels.map((one) => element("option", { value: one.index }, kernelTitle(one)));
    const chooser = element("select", { ariaLabel: side ? "Beside it" : "Kernel" });
    chooser.append(...(side ? [element("option", { value: "" }, "Put another beside it…")] : []), ...options);
    chooser.value = kernels[side]?.index ?? "";
    chooser.addEventListener("change", () => {
      address.set({ show: key, [own]: chooser.value || null });
      drawKernels(box, data);
      box.querySelectorAll("select")[side].focus();
    });
    return chooser;
  });
  const shown = kernels.filter(Boolean);
  box.replaceChildren(
    element("div", { className: "sides" }, data.kernels.length > 1 && choosers),
    element(
      "div",
      { className: "sides" },
      shown.map((one) => element("div", {}, one.causes.map(causeCard), stallTable(one))),
    ),
    element("div", { className: "sideways" }, kernelFigures(shown, data.counters)),
  );
}

const kernelTitle = ({ index, label, time }) => `#${index} ${label}, ${duration(time)}`;

function causeCard({ title, evidence, next, stake, line, code }) {
  const staked = stake !== null && [element("b", {}, duration(stake)), element("small", {}, "at stake")];
  const source =
    line && element("p", { className: "source" }, element("b", {}, line), code && element("code", {}, code));
  const remedy = element("p", { className: "next" }, element("b", {}, "Next: "), next);
  return element(
    "article",
    { className: "finding" },
    element("div", { className: "stake" }, staked),
    element("div", {}, element("h3", {}, title), source, element("p", {}, evidence), remedy),
  );
}

function figuresTable(headings, rows) {
  const head = element("thead", {}, element("tr", {}, headings));
  return element(
    "table",
    { className: "figures" },
    head,
    element(
      "tbody",
      {},
      rows.map((cells) => element("tr", {}, cells)),
    ),
  );
}

function stallTable({ lines }) {
  if (!lines.length) return null;
  const withCode = lines.some((line) => line.code);
  const rows = lines.map(({ line, code, share, stalls }) => {
    const reasons = Object.entries(stalls)
      .slice(0, 3)
      .map(([reason, part]) => `${reason.replaceAll("_", " ")} ${percent(part)}`);
    return [
      element("td", { className: "name" }, line),
      withCode && element("td", { className: "code long" }, code),
      element("td", { className: "number" }, percent(share), shareBar(share)),
      element("td", { className: "long" }, reasons.join(", ")),
    ];
  });
  const headings = ["Line", withCode && "Source", "Samples", "Stalled on"].filter(Boolean);
  const cells = headings.map((heading) =>
    element("th", { className: heading === "Samples" ? "number" : "" }, heading),
  );
  return element("div", { className: "sideways" }, figuresTable(cells, rows));
}

/** A row for each figure. Beside a second kernel, numbers get their ratio. */
function kernelFigures(kernels, counters) {
  const row = (name, title, texts, [first, second] = []) => {
    const ratio = first && second ? second / first : null;
    const tone = ratio && Math.abs(Math.log(ratio)) > Math.log(1.25) ? "warn" : "note";
    return [
      element("td", { className: "name long", title: title ?? "" }, name),
      ...texts.map((text) => element("td", { className: "long" }, text ?? "-")),
      kernels[1] &&
        element("td", { className: `number ${tone}` }, ratio && `×${Number(ratio.toPrecision(3))}`),
    ];
  };
  const times = kernels.map((one) => one.time);
  const facts = [...new Set(kernels.flatMap((one) => Object.keys(one.facts)))];
  const rows = [
    row("Time", null, times.map(duration), times),
    ...facts.map((name) =>
      row(
        name,
        null,
        kernels.map((one) => one.facts[name]),
      ),
    ),
    ...counters.map(({ name, unit, help }, at) => {
      const values = kernels.map((one) => one.values[at]);
      const text = (value) =>
        `${Math.abs(value) < 1e6 ? valueOfField("", value) : quantity(value)} ${unit ?? ""}`;
      return row(
        name,
        help,
        values.map((value) => (value === null ? null : text(value))),
        values,
      );
    }),
  ];
  const headings = ["", ...kernels.map(({ index, label }) => `#${index} ${label}`)].map((text) =>
    element("th", {}, text),
  );
  return figuresTable([...headings, kernels[1] && element("th", { className: "number" }, "Ratio")], rows);
}
