// Lines over numbers or over time, with their values under the pointer.

import { Widget, h, patch, svg } from "./dom.js";
import { clock, number } from "./format.js";

const HEIGHT = 170;
const MARGIN = { left: 58, right: 8, top: 8, bottom: 22 };
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];

/**
 * A series is `{name, points: [[x, y], ...], tone}`, with x rising. The options are `time` (x is
 * seconds since the epoch), `format(y)`, `zero` (show it; true by default) and `max`.
 */
export function chart(series, options = {}) {
  return h("line-chart", { data: { series, ...options } });
}

export function seriesColor(index) {
  return `var(--series-${index % 8})`;
}

/** A round step that divides a span into about `count` parts. */
export function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => power * factor * count >= span * 0.999);
}

export function multiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-9);
  const length = Math.floor(to / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step || 0);
}

function extent(series, axis) {
  let [low, high] = [Infinity, -Infinity];
  for (const { points } of series) {
    for (const point of points)
      [low, high] = [Math.min(low, point[axis]), Math.max(high, point[axis])];
  }
  return [low, high];
}

class LineChart extends Widget {
  resizing = new ResizeObserver(() => requestAnimationFrame(() => this.draw()));
  pointer = null;

  connectedCallback() {
    this.resizing.observe(this);
    this.onpointermove = ({ clientX }) => this.point(clientX - this.getBoundingClientRect().left);
    this.onpointerleave = () => this.point(null);
    this.draw();
  }

  disconnectedCallback() {
    this.resizing.disconnect();
  }

  point(position) {
    this.pointer = position;
    this.draw();
  }

  draw() {
    const { time, format = number } = this.data;
    const series = this.data.series.map(({ name, points, tone }, index) => ({
      name,
      points: points.filter((point) => point.every(Number.isFinite)),
      color: tone ? `var(--${tone})` : seriesColor(index),
    }));
    if (!series.some(({ points }) => points.length)) {
      return patch(this, h("p", { class: "empty" }, "No data yet"));
    }
    const axes = this.axes(series);
    const xText = time ? clock : number;
    const label = (text, attributes) => svg("text", attributes, text);
    const picture = svg(
      "svg",
      {
        width: "100%",
        height: HEIGHT,
        role: "img",
        "aria-label": series.map((s) => s.name).join(", "),
      },
      axes.yTicks.map((value) => [
        svg("line", { x1: MARGIN.left, x2: axes.right, y1: axes.y(value), y2: axes.y(value) }),
        label(format(value), { x: MARGIN.left - 8, y: axes.y(value) + 4, "text-anchor": "end" }),
      ]),
      axes.xTicks.map((x) =>
        label(xText(x), { x: axes.x(x), y: HEIGHT - 4, "text-anchor": "middle" }),
      ),
      series.map((one) => line(one, axes, series.length <= 3 && this.data.zero !== false)),
    );
    const pointedAt = this.pointer !== null && axes.xAt(this.pointer);
    const readings = series.map(({ name, points, color }) => {
      const point = pointedAt === false ? points.at(-1) : nearest(points, pointedAt);
      if (point && pointedAt !== false) picture.append(dot(point, axes, color));
      return { name, color, point };
    });
    const entry = ({ name, color, point }) =>
      h(
        "span",
        {},
        h("i", { style: { background: color } }),
        name,
        h("b", {}, point && format(point[1])),
      );
    const when = pointedAt !== false && xText(readings.find(({ point }) => point).point[0]);
    patch(this, [picture, h("div", { class: "legend" }, readings.map(entry), h("time", {}, when))]);
  }

  axes(series) {
    const { time, zero = true, max } = this.data;
    let [x0, x1] = extent(series, 0);
    let [y0, y1] = extent(series, 1);
    if (x0 === x1) [x0, x1] = [x0 - 1, x1 + 1];
    if (zero) [y0, y1] = [Math.min(y0, 0), Math.max(y1, 0)];
    y1 = Math.max(y1, max ?? y1);
    if (y1 - y0 <= 1e-9 * Math.abs(y1)) y1 += Math.abs(y1) / 10 || 1;
    const yStep = roundStep(y1 - y0, 4);
    [y0, y1] = [Math.floor(y0 / yStep) * yStep, Math.ceil(y1 / yStep - 1e-9) * yStep];
    const right = Math.max(this.clientWidth, 200) - MARGIN.right;
    const [width, height] = [right - MARGIN.left, HEIGHT - MARGIN.top - MARGIN.bottom];
    const count = width / 90;
    const xStep =
      (time && TIME_STEPS.find((step) => step * count >= x1 - x0)) || roundStep(x1 - x0, count);
    const x = (value) => MARGIN.left + (width * (value - x0)) / (x1 - x0);
    return {
      right,
      x,
      y: (value) => MARGIN.top + (height * (y1 - value)) / (y1 - y0),
      xAt: (position) => x0 + ((position - MARGIN.left) * (x1 - x0)) / width,
      xTicks: multiples(xStep, x0, x1).filter((value) => x(value) < right - 20),
      yTicks: multiples(yStep, y0, y1),
    };
  }
}

function line({ points, color }, axes, filled) {
  if (points.length < 2) return points.map((point) => dot(point, axes, color));
  const d = `M${points.map(([x, y]) => `${axes.x(x).toFixed(1)},${axes.y(y).toFixed(1)}`).join("L")}`;
  const area = `${d}V${axes.y(0)}H${axes.x(points[0][0])}Z`;
  return [
    filled && svg("path", { class: "area", d: area, style: { fill: color } }),
    svg("path", { d, style: { stroke: color } }),
  ];
}

function dot([x, y], axes, color) {
  return svg("circle", { cx: axes.x(x), cy: axes.y(y), r: 3.5, style: { fill: color } });
}

function nearest(points, x) {
  const closer = (best, point) => (Math.abs(point[0] - x) < Math.abs(best[0] - x) ? point : best);
  return points.reduce(closer, points[0]);
}

customElements.define("line-chart", LineChart);
