// Draws each chart when it comes into view or the page is printed, and again when its width or the theme
// changes.

// Each is called with its box and its data. Those of PLOTS are drawn by Plotly.
const OWN_CHARTS = { roofline: drawRoofline, kernels: drawKernels, flame: drawFlame };
// The data of each chart, by its box.
const chartData = new Map();

async function startCharts() {
  const boxes = [...document.querySelectorAll(".chart")];
  const unpacked = await Promise.all(boxes.map((box) => inflate(box.dataset.packed).json()));
  boxes.forEach((box, at) => chartData.set(box, unpacked[at]));
  // The timeline's first picture comes first.
  const plotlyReady = byId("plotly") && new Promise((done) => setTimeout(done)).then(unpackPlotly);
  const isOwn = (box) => box.dataset.kind in OWN_CHARTS;

  function draw(box) {
    if (!box.clientWidth) return;
    (OWN_CHARTS[box.dataset.kind] ?? drawPlot)(box, chartData.get(box));
    box.dataset.drawn = box.clientWidth;
  }

  const inView = new IntersectionObserver(async (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      await plotlyReady;
      if (!target.dataset.drawn) draw(target);
    }
  });
  const resized = new ResizeObserver((entries) => {
    const changed = entries.filter(
      ({ target }) => target.dataset.drawn && target.dataset.drawn != target.clientWidth,
    );
    requestAnimationFrame(() => changed.forEach(({ target }) => draw(target)));
  });
  for (const box of boxes) {
    inView.observe(box);
    resized.observe(box);
  }
  const unfolded = () => boxes.filter((box) => !box.closest("details:not([open])"));
  // These have no fixed height, so the page would move if they were drawn after a link had scrolled it.
  addEventListener("addresschange", () => unfolded().filter(isOwn).forEach(draw));
  addEventListener("themechange", () => boxes.filter((box) => box.dataset.drawn).forEach(draw));
  addEventListener("beforeprint", () => unfolded().forEach(draw));
}
