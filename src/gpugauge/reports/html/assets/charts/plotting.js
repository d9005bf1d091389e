// Draws plots with Plotly, and lets the keyboard reach their points.

let plotlySource;

/** Plotly takes a second to start, so until a plot is needed it is only unpacked. */
async function unpackPlotly() {
  plotlySource = await inflate(byId("plotly").textContent).text();
}

function drawPlot(box, data) {
  if (!window.Plotly) document.head.append(element("script", { textContent: plotlySource }));
  const { traces, layout, place } = PLOTS[box.dataset.kind](data);
  if (layout.height) box.style.height = `${layout.height}px`;
  const options = { displayModeBar: false, showTips: false };
  Plotly.react(box, traces, { ...layout, width: box.clientWidth, template: chartTemplate() }, options);
  if (box.dataset.drawn) return;
  const follow = (trace, point) => place && address.follow(place(trace, point));
  box.on("plotly_click", ({ points: [first] }) => follow(first.curveNumber, first.pointNumber));
  box.classList.toggle("leads", Boolean(place));
  listenToPlotKeys(box, follow);
}

/** Left and right go from point to point, and up and down from series to series, or row to row. */
function listenToPlotKeys(box, follow) {
  let [row, column] = [0, -1];
  Object.assign(box, {
    tabIndex: 0,
    role: "application",
    ariaLabel: "Chart. The arrow keys choose a point.",
  });
  box.addEventListener("blur", () => Plotly.Fx.unhover(box));
  box.addEventListener("keydown", (event) => {
    const map = box.data[0].z;
    const rows = map ?? box.data.map((trace) => trace.y);
    const moves = {
      ArrowLeft: [0, -1],
      ArrowRight: [0, 1],
      ArrowUp: [-1, 0],
      ArrowDown: [1, 0],
      Enter: [0, 0],
    };
    if (!moves[event.key]) return;
    event.preventDefault();
    row = clamp(row + moves[event.key][0], 0, rows.length - 1);
    column = clamp(column + moves[event.key][1], 0, rows[row].length - 1);
    const [curveNumber, pointNumber] = map ? [0, [row, column]] : [row, column];
    if (event.key === "Enter") follow(curveNumber, pointNumber);
    else Plotly.Fx.hover(box, [{ curveNumber, pointNumber }], box.data[curveNumber].yaxis ? "xy2" : "xy");
  });
}

function chartTemplate() {
  const axis = {
    gridcolor: theme.rule,
    linecolor: theme.rule,
    zeroline: false,
    automargin: true,
    ticklabelstandoff: 6,
    title: { standoff: 6 },
  };
  const layout = {
    xaxis: axis,
    yaxis: axis,
    font: { family: theme.font, size: 12, color: theme.faint },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 8, r: 12, t: 28, b: 8 },
    hovermode: "closest",
    hoverlabel: { bgcolor: theme.card, bordercolor: theme.neutral, font: { color: theme.ink } },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
  };
  return { layout };
}
