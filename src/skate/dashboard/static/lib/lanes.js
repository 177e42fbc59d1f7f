// Tasks as bars, a lane for each worker. It is a canvas, since there may be 100,000 of them.

import { href } from "./api.js";
import { multiples, roundStep, seriesColor } from "./chart.js";
import { Widget, h, patch } from "./dom.js";
import { clock, duration } from "./format.js";

const LABEL_WIDTH = 150;
const AXIS_HEIGHT = 22;
const LANE_HEIGHT = 26;
// Browsers refuse a much taller canvas.
const TALLEST = 8000;
const HINT = "Drag to zoom in. Click a task to open it.";

/** A lane is `{node_id, pid, spans}`, and a span `[start, end, index of its name, failed, id]`. */
export function lanes(timeline) {
  return h("task-timeline", { data: timeline });
}

class Timeline extends Widget {
  resizing = new ResizeObserver(() => requestAnimationFrame(() => this.draw()));
  canvas = h("canvas", { role: "img", "aria-label": "Tasks over time, by worker" });
  readout = h("div", { class: "readout" });
  legend = h("div", { class: "legend" });
  // While the reader looks closely, the picture holds still.
  zoom = null;
  drag = null;

  connectedCallback() {
    this.replaceChildren(this.readout, h("div", { class: "lanes" }, this.canvas), this.legend);
    this.canvas.onpointerdown = (event) => {
      this.drag = [event.offsetX, event.offsetX];
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => this.move(event);
    this.canvas.onpointerup = (event) => this.release(event);
    this.canvas.onpointercancel = () => (this.drag = null);
    this.resizing.observe(this);
    this.draw();
  }

  disconnectedCallback() {
    this.resizing.disconnect();
  }

  draw() {
    if (!this.zoom && !this.drag) this.shown = this.data;
    const { names, lanes, start, end } = this.shown;
    [this.from, this.to] = this.zoom ?? [start, Math.max(end, start + 1e-3)];
    this.width = this.canvas.clientWidth;
    this.laneHeight = Math.min(LANE_HEIGHT, TALLEST / lanes.length);
    const entry = (name, color) => h("span", {}, h("i", { style: { background: color } }), name);
    const entries = names.slice(0, 24).map((name, index) => entry(name, seriesColor(index)));
    patch(this.legend, [
      entries,
      entry("failed", "var(--bad)"),
      h("time", {}, `from ${clock(start)}`),
    ]);
    this.say();
    this.paint();
  }

  x(time) {
    return LABEL_WIDTH + ((time - this.from) * (this.width - LABEL_WIDTH)) / (this.to - this.from);
  }

  timeAt(x) {
    const fraction = Math.min(Math.max((x - LABEL_WIDTH) / (this.width - LABEL_WIDTH), 0), 1);
    return this.from + fraction * (this.to - this.from);
  }

  resolve(color) {
    this.canvas.style.color = color;
    return getComputedStyle(this.canvas).color;
  }

  paint() {
    const { canvas, width, laneHeight, shown } = this;
    const height = AXIS_HEIGHT + laneHeight * shown.lanes.length;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${getComputedStyle(this).fontFamily}`;
    pen.textBaseline = "middle";
    const [muted, line, bad, surface] = ["muted", "line", "bad", "surface"].map((name) =>
      this.resolve(`var(--${name})`),
    );
    const colors = Array.from({ length: 8 }, (_, index) => this.resolve(seriesColor(index)));

    const step = roundStep(this.to - this.from, Math.max(1, (width - LABEL_WIDTH) / 100));
    const digits = Math.max(0, -Math.floor(Math.log10(step)));
    for (const offset of multiples(step, this.from - shown.start, this.to - shown.start)) {
      const x = Math.round(this.x(shown.start + offset));
      pen.fillStyle = line;
      pen.fillRect(x, 4, 1, height);
      pen.fillStyle = muted;
      if (x < width - 50) pen.fillText(`${offset.toFixed(digits)} s`, x + 5, 10);
    }
    shown.lanes.forEach((lane, index) => {
      const top = AXIS_HEIGHT + index * laneHeight;
      pen.fillStyle = muted;
      if (laneHeight > 12)
        pen.fillText(`${lane.node_id.slice(0, 8)}  pid ${lane.pid}`, 0, top + laneHeight / 2);
      this.paintLane(pen, lane.spans, top, (span) => colors[span[2] % 8], surface);
      // Last, so that a failure shows even among a thousand tasks in one pixel.
      this.paintLane(
        pen,
        lane.spans.filter((span) => span[3]),
        top,
        () => bad,
        surface,
      );
    });
    if (this.drag) {
      pen.fillStyle = "#8884";
      pen.fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], height);
    }
  }

  paintLane(pen, spans, top, colorOf, textColor) {
    let paintedPixel = -1;
    for (const span of spans) {
      if (span[1] < this.from || span[0] > this.to) continue;
      const left = Math.max(this.x(span[0]), LABEL_WIDTH);
      const length = Math.min(this.x(span[1]), this.width) - left;
      if (length < 1 && Math.floor(left) === paintedPixel) continue;
      paintedPixel = Math.floor(left);
      pen.fillStyle = colorOf(span);
      const drawn = length > 4 ? length - 1 : Math.max(Math.ceil(length), span[3] ? 2 : 1);
      pen.fillRect(
        length > 4 ? left : paintedPixel,
        top + 0.1 * this.laneHeight,
        drawn,
        0.8 * this.laneHeight,
      );
      const name = this.shown.names[span[2]];
      if (length > 30 && this.laneHeight > 16 && pen.measureText(name).width < length - 10) {
        pen.fillStyle = textColor;
        pen.fillText(name, left + 5, top + this.laneHeight / 2);
      }
    }
  }

  spanAt({ offsetX, offsetY }) {
    const lane = this.shown.lanes[Math.floor((offsetY - AXIS_HEIGHT) / this.laneHeight)];
    if (!lane || offsetX < LABEL_WIDTH) return undefined;
    const near = (pixels) => (span) =>
      this.x(span[0]) - pixels <= offsetX && offsetX <= this.x(span[1]) + pixels;
    const close = lane.spans.filter(near(2));
    return close.find((span) => span[3]) ?? close.findLast(near(0)) ?? close.at(-1);
  }

  say(span) {
    const onclick = () => ((this.zoom = null), this.draw());
    const about =
      span &&
      `${span[3] ? "failed after" : "ran for"} ${duration(span[1] - span[0])}, from ${clock(span[0])}`;
    const text = span ? [h("b", {}, this.shown.names[span[2]]), " ", about] : HINT;
    patch(this.readout, [
      h("span", { class: !span && "muted" }, text),
      this.zoom && h("button", { onclick }, "Zoom out"),
    ]);
  }

  move(event) {
    if (!this.drag) return this.say(this.spanAt(event));
    this.drag[1] = event.offsetX;
    this.paint();
  }

  release(event) {
    if (!this.drag) return;
    const [from, to] = this.drag.sort((a, b) => a - b).map((x) => this.timeAt(x));
    const isClick = this.drag[1] - this.drag[0] < 4;
    const span = isClick && this.spanAt(event);
    this.drag = null;
    if (span) location.hash = href("tasks", span[4]);
    else if (!isClick && to - from > 1e-5) this.zoom = [from, to];
    this.draw();
  }
}

customElements.define("task-timeline", Timeline);
