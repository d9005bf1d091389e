// From each kind of plot's data to Plotly's traces and layout. `place(trace, point)` is where a point leads.

/** An axis in the unit that suits `typicalNs`, and the function that scales values to it. */
function timeAxis(typicalNs, more = {}) {
  const { size, name } = timeUnit(typicalNs);
  const scaled = (values) => values.map((ns) => (ns === null ? null : ns / size));
  return [{ ticksuffix: ` ${name}`, hoverformat: ".5~g", exponentformat: "none", ...more }, scaled];
}

function framesChart({ unit, start, time, gpu, stutters }) {
  const [xaxis, x] = timeAxis(start.at(-1), { showgrid: false });
  const [yaxis, y] = timeAxis(largest(time), { rangemode: "tozero" });
  const series = (name, colour, starts, values, lengths) => ({
    name,
    x: x(starts),
    y: y(values),
    customdata: starts.map((at, index) => [at, at + lengths[index]]),
    mode: starts.length < 60 ? "lines+markers" : "lines",
    line: { color: colour, width: 1.5, shape: starts.length < 60 ? "linear" : "hv" },
    hovertemplate: `${name}: %{y}<br>at %{x}<extra></extra>`,
  });
  const traces = [series(`${unit} time`, theme.first, start, time, time)];
  if (gpu.some((ns) => ns !== null)) traces.push(series("GPU busy", theme.second, start, gpu, time));
  if (stutters.length) {
    const [starts, lengths] = [stutters.map(([at]) => at), stutters.map(([, ns]) => ns)];
    const marker = { color: theme.alarm, size: 7 };
    traces.push({ ...series("Stutter", theme.alarm, starts, lengths, lengths), mode: "markers", marker });
  }
  const place = (trace, point) => ({ show: "timeline", range: traces[trace].customdata[point] });
  return { traces, layout: { xaxis, yaxis, showlegend: true }, place };
}

function ranksChart({ ranks, edges, percent }) {
  const [xaxis, x] = timeAxis(edges.at(-1), { showgrid: false });
  const map = {
    type: "heatmap",
    x: x(edges),
    y: ranks.map((rank) => `rank ${rank}`),
    z: percent,
    zmin: 0,
    zmax: 100,
    ygap: ranks.length <= 32 ? 2 : 0,
    colorscale: [
      [0, theme.band],
      [1, theme.first],
    ],
    colorbar: { thickness: 10, outlinewidth: 0, ticksuffix: "%", tickvals: [0, 50, 100], ypad: 0 },
    hoverongaps: false,
    hovertemplate: "%{y} computes %{z}% of the time<br>around %{x}<extra></extra>",
  };
  const yaxis = { type: "category", autorange: "reversed", showgrid: false, nticks: 24 };
  const height = clamp(50 + 28 * ranks.length, 130, 560);
  const place = (_, [row, cell]) => ({
    show: "timeline",
    rank: ranks[row],
    range: edges.slice(cell, cell + 2),
  });
  return { traces: [map], layout: { xaxis, yaxis, height, margin: { t: 12 } }, place };
}

/** The mean as a line and its interval as a band, across the other axis. */
function meanShapes(axis, [mean, low, high]) {
  const other = axis === "x" ? "y" : "x";
  const across = (from, to) => ({
    [`${axis}0`]: from,
    [`${axis}1`]: to,
    [`${other}ref`]: "paper",
    [`${other}0`]: 0,
    [`${other}1`]: 1,
  });
  const line = { type: "line", ...across(mean, mean), line: { color: theme.ink, width: 1 } };
  const band = { type: "rect", ...across(low, high), fillcolor: theme.ink, opacity: 0.1, line: { width: 0 } };
  return [{ ...line, name: "Mean and interval", showlegend: true }, ...(low === null ? [] : [band])];
}

function distributionChart({ counts, edges, mean, low, high }) {
  const [xaxis, x] = timeAxis(mean, { showgrid: false });
  const bars = {
    type: "bar",
    x: x(counts.map((_, at) => (edges[at] + edges[at + 1]) / 2)),
    y: counts,
    marker: { color: theme.first },
    showlegend: false,
    hovertemplate: "%{y} samples near %{x}<extra></extra>",
  };
  const yaxis = { title: { text: "samples" } };
  const shapes = meanShapes("x", x([mean, low, high]));
  return { traces: [bars], layout: { xaxis, yaxis, bargap: 0.08, shapes, showlegend: true } };
}

function samplesChart({ time, clock, mean, low, high }) {
  const [yaxis, y] = timeAxis(mean);
  const dots = (name, colour, warmUp) => {
    const own = (_, at) => (time.scored[at] === false) === warmUp;
    return {
      name,
      x: time.iteration.filter(own),
      y: y(time.value.filter(own)),
      mode: "markers",
      marker: { color: colour, size: time.value.length > 500 ? 3 : 5, opacity: 0.75 },
      hovertemplate: "%{y}<br>iteration %{x}<extra></extra>",
    };
  };
  const speed = {
    name: "Clock",
    x: clock.iteration,
    y: clock.value,
    yaxis: "y2",
    mode: "lines",
    line: { color: theme.second, width: 1.5, shape: "hv" },
    hovertemplate: "%{y}<br>iteration %{x}<extra></extra>",
  };
  const range = [0.9 * smallest(clock.value), 1.02 * largest(clock.value)];
  const layout = {
    xaxis: { title: { text: "iteration" }, showgrid: false },
    yaxis,
    yaxis2: { overlaying: "y", side: "right", ticksuffix: " MHz", showgrid: false, tickmode: "auto", range },
    shapes: meanShapes("y", y([mean, low, high])),
    showlegend: true,
  };
  const traces = [dots("Time", theme.first, false), dots("Warm-up", theme.faint, true), speed];
  return { traces: traces.filter((trace) => trace.x.length), layout };
}

const PLOTS = {
  frames: framesChart,
  ranks: ranksChart,
  distribution: distributionChart,
  samples: samplesChart,
};
