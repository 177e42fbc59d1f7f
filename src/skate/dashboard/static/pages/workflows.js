import { get, link } from "../lib/api.js";
import { h, svg } from "../lib/dom.js";
import { ago, duration, number } from "../lib/format.js";
import { badge, card, empty, facts, pre, progress, stats, table, toneOf } from "../lib/parts.js";

const BOX = { width: 168, height: 42, across: 44, down: 14, margin: 4 };
const LONGEST_LABEL = 22;
const TONES = { CONTINUED: "busy", SLEEPING: "warn", WAITING: "idle" };

const tone = (state) => TONES[state] ?? toneOf(state);
const took = (row) => (row.end_time ? duration(row.end_time - row.start_time) : "");

/** Puts each step one column after the last that it follows, and as near their rows as is free. */
function layOut(steps) {
  const places = new Map();
  const freeRow = [];
  for (const step of steps) {
    const before = step.after.map((id) => places.get(id));
    const column = Math.max(-1, ...before.map((place) => place.column)) + 1;
    const near = before.length ? Math.min(...before.map((place) => place.row)) : 0;
    const row = Math.max(near, freeRow[column] ?? 0);
    freeRow[column] = row + 1;
    const x = BOX.margin + column * (BOX.width + BOX.across);
    const y = BOX.margin + row * (BOX.height + BOX.down);
    places.set(step.task_id, { column, row, x, y });
  }
  return places;
}

function edge(from, to) {
  const [x1, y1] = [from.x + BOX.width, from.y + BOX.height / 2];
  const [x2, y2] = [to.x, to.y + BOX.height / 2];
  const bend = x2 - BOX.across;
  const middle = bend + BOX.across / 2;
  const d = `M${x1},${y1} H${bend} C${middle},${y1} ${middle},${y2} ${x2},${y2}`;
  return svg("path", { d, fill: "none", style: { stroke: "var(--muted)", opacity: 0.6 } });
}

function box(step, { x, y }) {
  const colour = `var(--${tone(step.state)})`;
  const id = step.task_id;
  const label = id.length > LONGEST_LABEL ? `…${id.slice(1 - LONGEST_LABEL)}` : id;
  const fill = `color-mix(in srgb, ${colour} 12%, var(--surface))`;
  const line = (text, top, style) => svg("text", { x: 10, y: top, style }, text);
  return svg(
    "g",
    { transform: `translate(${x},${y})`, "data-step": id, "data-state": step.state },
    svg("title", {}, id),
    svg("rect", { width: BOX.width, height: BOX.height, rx: 6, style: { fill, stroke: colour } }),
    line(label, 17, { fill: "var(--text)", fontSize: "12px" }),
    line(`${step.state} ${took(step)}`, 33, { fill: colour, fontSize: "10px" }),
  );
}

function drawing(steps) {
  const places = layOut(steps);
  const extent = (key, size) => Math.max(...[...places.values()].map((place) => place[key])) + size;
  const picture = svg(
    "svg",
    {
      width: extent("x", BOX.width + BOX.margin),
      height: extent("y", BOX.height + BOX.margin),
      role: "img",
      "aria-label": "The workflow's steps, each to the right of those that it follows",
    },
    steps.map((step) => step.after.map((id) => edge(places.get(id), places.get(step.task_id)))),
    steps.map((step) => box(step, places.get(step.task_id))),
  );
  return h("div", { tabindex: 0, style: { overflow: "auto", maxHeight: "60vh" } }, picture);
}

async function oneWorkflow(id, storage) {
  const workflow = await get(`api/workflows/${encodeURIComponent(storage)}`, { id });
  const { steps, step_count: count, metadata } = workflow;
  const counts = {};
  for (const { state } of steps) counts[state] = (counts[state] ?? 0) + 1;
  return [
    card(
      "Workflow",
      facts({
        Id: workflow.workflow_id,
        Status: badge(workflow.status),
        Started: ago(workflow.start_time),
        Took: took(workflow),
        Steps: number(count),
        Metadata: Object.keys(metadata).length > 0 && JSON.stringify(metadata),
      }),
      progress(counts),
      workflow.error && pre(workflow.error),
    ),
    card(["Graph", count > steps.length && `the first ${number(steps.length)} steps`], drawing(steps)),
    card(
      "Steps",
      table(steps, [
        { title: "Step", cell: (step) => step.task_id },
        { title: "State", cell: (step) => badge(step.state, tone(step.state)) },
        { title: "Started", cell: (step) => (step.start_time ? ago(step.start_time) : "") },
        { title: "Took", cell: took, numeric: true },
        { title: "Error", cell: (step) => step.error?.split("\n").at(-1) },
      ]),
    ),
  ];
}

function oneStorage({ key, name, error, workflows }) {
  const columns = [
    { title: "Id", cell: (row) => link(row.workflow_id, "workflows", row.workflow_id, { storage: key }) },
    { title: "Status", cell: (row) => badge(row.status), sort: (row) => row.status },
    { title: "Started", cell: (row) => ago(row.start_time), sort: (row) => row.start_time },
    { title: "Took", cell: took, numeric: true },
  ];
  return card(name, error ? pre(error) : table(workflows, columns, { empty: "No workflows" }));
}

export default {
  title: "Workflows",
  async render({ id, query }) {
    if (id !== undefined) return oneWorkflow(id, query.storage);
    const storages = await get("api/workflows");
    if (!storages.length) return empty("No workflows yet", "They appear here once a job runs one.");
    const tile = (status, label, warning) => {
      const count = storages.reduce((sum, { counts }) => sum + (counts[status] ?? 0), 0);
      return { label, value: number(count), tone: count ? warning : undefined };
    };
    const tiles = [
      tile("RUNNING", "Running"),
      tile("SUCCESSFUL", "Successful"),
      tile("RESUMABLE", "Resumable", "warn"),
      tile("FAILED", "Failed", "bad"),
    ];
    return [stats(tiles), storages.map(oneStorage)];
  },
};
