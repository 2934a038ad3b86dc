// Draws the charts of figures.js in both themes and on paper, and handles the mouse, touch and the keyboard.
"use strict";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

// An x axis that charts share, so that they zoom together. It shows whole points, and at least two.
class Axis {
  constructor(name) {
    this.charts = [];
    this.positions = [];
    // The position that was last pointed at. Zooming centres on it.
    this.cursor = null;
    this.buttons = document.querySelectorAll(`.zoom[data-axis="${name}"] button`);
    const actions = { in: () => this.zoomBy(0.5), out: () => this.zoomBy(2), reset: () => this.reset() };
    for (const button of this.buttons) button.addEventListener("click", actions[button.value]);
  }

  add(chart) {
    this.charts.push(chart);
    this.positions = ascending([...this.positions, ...chart.kind.positions]);
    [this.first, this.last] = [0, this.positions.length - 1];
  }

  get range() {
    return [this.positions[this.first], this.positions[this.last]];
  }

  // Shows the points from the index `first` to `first + span`, moved and narrowed to stay within the data.
  show(first, span) {
    const end = this.positions.length - 1;
    span = clamp(span, 1, end);
    this.first = clamp(first, 0, end - span);
    this.last = this.first + span;
    this.draw();
  }

  reset() {
    this.show(0, Infinity);
  }

  zoomTo(from, to) {
    const first = Math.max(0, this.positions.findLastIndex((position) => position <= from));
    const last = this.positions.findIndex((position) => position >= to);
    this.show(first, (last < 0 ? this.positions.length - 1 : last) - first);
  }

  zoomBy(factor) {
    const pointed = this.positions.indexOf(this.cursor);
    const centre = pointed >= this.first && pointed <= this.last ? pointed : (this.first + this.last) / 2;
    const span = Math.ceil((this.last - this.first) * factor);
    this.show(Math.round(centre - span / 2), span);
  }

  bringIntoView(position) {
    const index = this.positions.indexOf(position);
    const span = this.last - this.first;
    if (index < this.first || index > this.last) this.show(index < this.first ? index : index - span, span);
  }

  draw() {
    for (const chart of this.charts) chart.draw();
    const span = this.last - this.first;
    for (const button of this.buttons) {
      button.setAttribute("aria-disabled", button.value === "in" ? span === 1 : span === this.positions.length - 1);
    }
  }
}

class Chart {
  constructor(element, kind, axis) {
    Object.assign(this, { element, kind, axis });
    axis.add(this);
    element.setAttribute("aria-valuemin", kind.positions[0]);
    element.setAttribute("aria-valuemax", kind.positions.at(-1));
    this.select(0);
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.element;
    this.width = width;
    Plotly.react(this.element, { ...this.kind.figure({ range: this.axis.range, width, height }), config: CONFIG });
  }

  // Call this after `draw`, since an element has no `on` method until Plotly has drawn in it.
  listen() {
    const { element, axis } = this;
    // Plotly would take a swipe for a zoom. If the touch never reaches it, the page scrolls and a tap is a click.
    element.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
    element.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) axis.zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"]);
    });
    element.on("plotly_doubleclick", () => axis.reset());
    element.on("plotly_hover", ({ points }) => {
      axis.cursor = points[0].x;
      this.select(this.kind.positions.indexOf(axis.cursor));
    });
    element.addEventListener("keydown", (event) => this.press(event));
    element.addEventListener("focus", () => element.matches(":focus-visible") && this.pointAt(this.indexInView()));
    element.addEventListener("blur", () => Plotly.Fx.unhover(element));
    new ResizeObserver(() => element.clientWidth !== this.width && this.draw()).observe(element);
  }

  select(index) {
    this.index = clamp(index, 0, this.kind.positions.length - 1);
    const position = this.kind.positions[this.index];
    this.element.setAttribute("aria-valuenow", position);
    this.element.setAttribute("aria-valuetext", this.kind.describe(position));
    return position;
  }

  // The point that was last pointed at in any chart of this axis, or else the first one in view.
  indexInView() {
    const from = clamp(this.axis.cursor ?? 0, ...this.axis.range);
    const index = this.kind.positions.findIndex((position) => position >= from);
    return index < 0 ? Infinity : index;
  }

  pointAt(index) {
    const position = (this.axis.cursor = this.select(index));
    this.axis.bringIntoView(position);
    // Plotly shows nothing for a point that lies exactly on the plot's edge, so it is asked for one a hair inside.
    const [first, last] = this.axis.range;
    const hair = (last - first) * 1e-6;
    Plotly.Fx.hover(this.element, { xval: clamp(position, first + hair, last - hair) });
  }

  press(event) {
    const leap = Math.ceil(this.kind.positions.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageDown: -leap, PageUp: leap, Home: -Infinity, End: Infinity };
    const zooms = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity, Escape: Infinity };
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in moves || event.key in zooms)) return;
    event.preventDefault();
    if (event.key in zooms) zooms[event.key] === Infinity ? this.axis.reset() : this.axis.zoomBy(zooms[event.key]);
    this.pointAt(this.index + (moves[event.key] ?? 0));
  }
}

function runCharts(data) {
  const [steps, events] = [new Axis("steps"), new Axis("events")];
  const charts = [...document.querySelectorAll(".chart")].map((element) => {
    if (element.id === "memory-curve") return new Chart(element, memoryChart(data.memory_curve), events);
    if (element.id === "phase-chart") return new Chart(element, phaseChart(data.phases), steps);
    const kind = lineChart(data[element.dataset.group].charts[element.dataset.index]);
    element.parentElement.querySelector(".unit").textContent = kind.unit;
    return new Chart(element, kind, steps);
  });
  const drawAll = () => [steps, events].forEach((axis) => axis.draw());
  drawAll();
  for (const chart of charts) chart.listen();

  const settings = document.documentElement.dataset;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.addEventListener("change", drawAll);
  document.getElementById("theme").addEventListener("click", () => {
    const isDark = settings.theme ? settings.theme === "dark" : prefersDark.matches;
    settings.theme = isDark ? "light" : "dark";
    drawAll();
  });
  // No script runs while a browser lays out its pages, so the charts are drawn for paper just before.
  for (const [name, isPrinting] of [["beforeprint", true], ["afterprint", false]]) {
    addEventListener(name, () => {
      document.documentElement.toggleAttribute("data-printing", isPrinting);
      for (const chart of charts) Plotly.Fx.unhover(chart.element);
      drawAll();
    });
  }
}

runCharts(JSON.parse(document.getElementById("chart-data").textContent));
