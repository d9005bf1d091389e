// One kernel of a measurement, alone or beside any other of the page: causes first, then stalls by line, and
// then every figure.

/** A measurement's kernels, each with an `id` that no other on the page has, and its counters by name. */
function kernelsOf(box) {
  const { title, counters, kernels } = chartData.get(box);
  return kernels.map((kernel) => ({
    ...kernel,
    id: `${box.dataset.measurement}.${kernel.index}`,
    measurement: title,
    counters: () =>
      new Map(counters.map((counter, at) => [counter.name, { ...counter, value: kernel.values[at] }])),
  }));
}

function drawKernels(box) {
  const key = `kernels-${box.dataset.measurement}`;
  const own = kernelsOf(box);
  const everyMeasurement = [...document.querySelectorAll("[data-kind=kernels]")].map(kernelsOf);
  const chosen = own.find(({ index }) => String(index) === address.get(key)) ?? own[0];
  const beside = everyMeasurement.flat().find(({ id }) => id === address.get(`${key}-beside`));

  function chooser(field, ariaLabel, value, options) {
    const select = element("select", { ariaLabel, id: `choose-${field}` }, options);
    select.value = value;
    select.addEventListener("change", () => {
      address.set({ show: key, [field]: select.value || null });
      drawKernels(box);
      byId(select.id).focus();
    });
    return select;
  }
  const optionsOf = (kernels, field) =>
    kernels.map((one) => element("option", { value: one[field] }, kernelTitle(one)));
  const others = everyMeasurement.map((kernels) =>
    element("optgroup", { label: kernels[0].measurement }, optionsOf(kernels, "id")),
  );
  const choosers = [
    chooser(key, "Kernel", chosen.index, optionsOf(own, "index")),
    chooser(`${key}-beside`, "Beside it", beside?.id ?? "", [
      element("option", { value: "" }, "Put another beside it…"),
      ...others,
    ]),
  ];
  const shown = beside ? [chosen, beside] : [chosen];
  // The measurement itself has shown the causes of its only kernel, and maybe its counters.
  const isRepeated = own.length === 1 && !beside;
  const sides = shown.map((one) =>
    element("div", {}, !isRepeated && one.causes.map(causeCard), stallTable(one)),
  );
  box.replaceChildren(
    element("div", { className: "pair" }, everyMeasurement.flat().length > 1 && choosers),
    element("div", { className: "pair" }, sides),
    element(
      "div",
      { className: "sideways" },
      kernelFigures(shown, !(isRepeated && chartData.get(box).countersShown)),
    ),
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
  const rows = lines.map(({ line, code, share, doing }) => [
    element("td", { className: "name" }, line),
    withCode && element("td", { className: "code long" }, code),
    element("td", { className: "number" }, percent(share), shareBar(share)),
    element("td", { className: "long" }, doing),
  ]);
  const headings = ["Line", withCode && "Source", "Samples", "Doing"].filter(Boolean);
  const cells = headings.map((heading) =>
    element("th", { className: heading === "Samples" ? "number" : "" }, heading),
  );
  return element("div", { className: "sideways" }, figuresTable(cells, rows));
}

/** A row for each figure. Beside a second kernel, numbers get their ratio. */
function kernelFigures(kernels, withCounters) {
  const counters = kernels.map((one) => one.counters());
  const described = new Map(withCounters ? counters.flatMap((own) => [...own]) : []);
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
    ...[...described.values()].map(({ name, unit, help }) => {
      const values = counters.map((own) => own.get(name)?.value ?? null);
      const text = (value) =>
        `${Math.abs(value) < 1e6 ? valueOfField("", value) : quantity(value)}${unit === "percent" ? "%" : ` ${unit ?? ""}`}`;
      return row(
        name,
        help,
        values.map((value) => (value === null ? null : text(value))),
        values,
      );
    }),
  ];
  const elsewhere = (one) =>
    kernels.some((other) => other.measurement !== one.measurement) ? ` of ${one.measurement}` : "";
  const names = kernels.map((one) => `#${one.index} ${one.label}${elsewhere(one)}`);
  const headings = ["", ...names].map((text) => element("th", {}, text));
  return figuresTable([...headings, kernels[1] && element("th", { className: "number" }, "Ratio")], rows);
}
