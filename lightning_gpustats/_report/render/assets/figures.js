// What each kind of chart looks like, in the current theme's colours, and how its values read in words.
// A kind takes its data and gives `positions` along the x axis, `figure(view)` for Plotly, and `describe(position)`.
"use strict";

const PHASE_SERIES = { forward: 0, step: 0, backward: 1, optimizer: 2, "between steps": 3 };
const SERIES_COUNT = 8;

// Plotly reads a little HTML in labels, so a name has to be escaped to stay a name.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

// A CSS variable holds both themes' colours, so the current one is read from an element that uses the variable.
function colour(name, opacity = 1) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const channels = getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3);
  probe.remove();
  return `rgba(${channels.join(",")},${opacity})`;
}

const series = (number, opacity) => colour(`series-${number % SERIES_COUNT}`, opacity);
const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

function scaled(unit, values) {
  const top = highest(values);
  if (unit === "MiB" && top >= 2048) return { unit: "GiB", factor: 1 / 1024 };
  if (unit === "MiB" && top < 1) return { unit: "KiB", factor: 1024 };
  if (unit === "TFLOP/s" && top < 1) return { unit: "GFLOP/s", factor: 1000 };
  return { unit, factor: 1 };
}

const ascending = (values) => [...new Set(values)].sort((a, b) => a - b);
const inWords = (value, unit) => `${value.toLocaleString("en", { maximumSignificantDigits: 4 })} ${unit}`;

function layout({ range, width, height }, { x = {}, y = {}, ...rest }) {
  const axis = { ticks: "outside", ticklen: 4, tickcolor: "rgba(0,0,0,0)", gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true };
  return {
    width,
    height,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("faint") },
    margin: { l: 36, r: 12, t: 22, b: 24 },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("ink"), size: 12 } },
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal", uirevision: "kept" },
    xaxis: { ...axis, range, showgrid: false, showline: true, spikecolor: colour("faint"), spikethickness: -2, ...x },
    yaxis: { ...axis, rangemode: "tozero", fixedrange: true, nticks: 5, ...y },
    ...rest,
  };
}

// Left to itself, Plotly puts ticks between two steps, and rounds large steps to "1.2M".
function stepTicks({ range: [first, last], width }) {
  const labelWidth = 44 + 7 * last.toLocaleString("en").length;
  const least = Math.max(1, ((last - first) * labelWidth) / Math.max(width - 60, 2.5 * labelWidth));
  const power = 10 ** Math.floor(Math.log10(least));
  const dtick = power * [1, 2, 5, 10].find((times) => power * times >= least);
  return { tick0: 0, dtick, tickangle: 0, tickformat: ",d", hoverformat: ",d", tickprefix: "step ", showtickprefix: "first" };
}

function byStep(lines, unit, figure, remark = () => "") {
  const describe = (step) => {
    const values = lines.filter(({ x }) => x.includes(step)).map(({ name, x, y }) => `${name} ${inWords(y[x.indexOf(step)], unit)}`);
    return `step ${step.toLocaleString("en")}: ${values.join(", ")}${remark(step)}`;
  };
  return { positions: ascending(lines.flatMap((line) => line.x)), unit, figure, describe };
}

function lineChart(chart) {
  const { unit, factor } = scaled(chart.unit, chart.lines.flatMap((line) => line.y));
  const lines = chart.lines.map((line) => ({ ...line, y: line.y.map((value) => value * factor) }));
  const isAlone = lines.length === 1;
  const top = highest(lines.flatMap((line) => line.y));
  const range = [0, unit === "%" ? Math.max(100, top) * 1.04 : top * 1.12 || 1];
  const isFlagged = (step) => chart.above_peak.includes(step);
  const remark = (step) => (isFlagged(step) ? ` (${chart.flag})` : "");
  const figure = (view) => ({
    data: lines.map((line, number) => ({
      ...line,
      mode: line.x.length > 1 ? "lines" : "markers",
      ...(chart.above_peak.length && {
        mode: "lines+markers",
        marker: { color: colour("critical"), size: line.x.map((step) => (isFlagged(step) ? 8 : 0)), opacity: 1 },
      }),
      line: { color: series(number), width: 1.8 },
      fill: isAlone ? "tozeroy" : "none",
      fillcolor: series(number, 0.1),
      hovertemplate: line.x.map((step) => `%{y:,.4~r} ${unit}${remark(step)}`),
    })),
    layout: layout(view, { showlegend: !isAlone, x: stepTicks(view), y: { range } }),
  });
  return byStep(lines, unit, figure, remark);
}

function phaseChart({ lines }) {
  return byStep(lines, "ms", (view) => ({
    data: lines.map((line) => ({
      ...line,
      mode: "lines",
      stackgroup: "batch",
      stackgaps: "interpolate",
      line: { width: 0, color: series(PHASE_SERIES[line.name]) },
      fillcolor: series(PHASE_SERIES[line.name], 0.8),
      hovertemplate: "%{y:,.3~r} ms",
    })),
    layout: layout(view, { x: stepTicks(view), y: { ticksuffix: " ms" } }),
  }));
}

function phaseBands(curve) {
  const bands = [];
  curve.phase.forEach((phase, index) => {
    const last = bands.at(-1);
    if (last?.phase === phase) last.end = index;
    else bands.push({ phase, start: Math.max(0, index - 1), end: index });
  });
  return bands.filter((band) => Object.hasOwn(PHASE_SERIES, band.phase) && band.end > band.start);
}

// Events are spaced evenly: their times are the host's, which on a GPU say little about the work.
function memoryChart(curve) {
  const { unit, factor } = scaled("MiB", curve.peak);
  const x = curve.peak.map((_, index) => index);
  const inUnit = (values) => values.map((value) => value * factor);
  const [modelData, allocated, peak] = [curve.model_data, curve.allocated, curve.peak].map(inUnit);
  const facts = (index) => [
    curve.module[index] || "outside any module",
    `${curve.edge[index]} ${curve.phase[index]}, at ${curve.time_ms[index].toFixed(2)} ms`,
    `allocated ${inWords(allocated[index], unit)}`,
    `peak since the event before ${inWords(peak[index], unit)}`,
    `model data ${inWords(modelData[index], unit)}`,
  ];
  const labels = x.map((index) => facts(index).map((fact, line) => (line ? plain(fact) : `<b>${plain(fact)}</b>`)).join("<br>"));
  const area = (name, y, number, fill) => ({
    name, x, y, fill, mode: "lines", line: { color: series(number), width: 1.5 }, fillcolor: series(number, 0.3), hoverinfo: "skip",
  });
  const top = peak.indexOf(highest(peak));

  // The phases are a strip under the curve. Their names are in a key below it, where they cannot collide.
  const strip = ([first, last]) =>
    phaseBands(curve)
      .filter((band) => band.end > first && band.start < last)
      .map((band) => ({
        type: "rect", yref: "paper", x0: Math.max(band.start, first), x1: Math.min(band.end, last), y0: -0.035, y1: -0.012,
        line: { width: 0 }, fillcolor: series(PHASE_SERIES[band.phase]),
      }));
  const figure = (view) => ({
    data: [
      area("model data", modelData, 0, "tozeroy"),
      { ...area("allocated", allocated, 3, "tonexty"), hoverinfo: "text", hovertext: labels },
      { name: "peak between events", x, y: peak, mode: "lines", line: { color: colour("faint", 0.8), width: 1, dash: "dot" }, hoverinfo: "skip" },
      { x: [top], y: [peak[top]], mode: "markers", marker: { color: colour("critical"), size: 9 }, showlegend: false, hoverinfo: "skip", cliponaxis: false },
    ],
    layout: layout(view, {
      hovermode: "x",
      showlegend: true,
      shapes: strip(view.range),
      margin: { l: 36, r: 8, t: 26, b: 14 },
      x: { showticklabels: false, showspikes: true, spikemode: "across", spikethickness: 1 },
      y: { ticksuffix: ` ${unit}` },
    }),
  });
  return { positions: x, unit, figure, describe: (index) => facts(index).join(", ") };
}
