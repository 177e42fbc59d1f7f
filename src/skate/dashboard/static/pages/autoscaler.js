import { link, published } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, duration, number, shortId } from "../lib/format.js";
import { badge, card, empty, meter, plain, stats, table } from "../lib/parts.js";

// Three times as long as the autoscaler ever waits between reports.
const SILENT_SECONDS = 30;
const TONES = {
  running: "good",
  launching: "busy",
  starting: "busy",
  pending: "wait",
  draining: "idle",
  terminating: "idle",
  ended: "bad",
};

const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
const text = (words) => h("div", { style: { whiteSpace: "pre-wrap" } }, plain(words));
const list = (title, lines) =>
  lines.length ? [card(title, h("ul", {}, ...lines.map((line) => h("li", {}, text(line)))))] : [];

function launches(type, now) {
  if (!type.failure) return badge("OK", "good");
  const wait = type.retry_at - now;
  const label = wait > 0 ? `Failing; next try in ${duration(Math.ceil(wait))}` : "Failed last time";
  return h("div", {}, badge(label, "bad"), text(type.failure));
}

export default {
  title: "Autoscaler",
  async render() {
    const { report } = await published("autoscaler", "report");
    if (!report) {
      return empty("This cluster has no autoscaler", "Start its head with --autoscaling-config.");
    }
    const now = Date.now() / 1000;
    const silent = [`The autoscaler last reported ${ago(report.time)}, and seems not to be running`];
    const failing = report.types.filter((type) => type.failure).length;
    return [
      stats([
        { label: "Workers", value: number(sum(report.types, "running")), hint: report.provider },
        { label: "Starting", value: number(sum(report.types, "starting")) },
        { label: "Failing types", value: number(failing), tone: failing ? "bad" : undefined },
      ]),
      ...list("Problems", now - report.time > SILENT_SECONDS ? silent : report.problems),
      ...list("Getting no new node", report.unmet),
      ...list("Asked for by request_resources", report.requested),
      card("Node types", table(report.types, [
        { title: "Type", cell: (row) => row.name },
        {
          title: "Running",
          cell: (row) => meter(row.running, row.max_workers, `${row.running} of ${row.max_workers}`),
        },
        { title: "Starting", cell: (row) => number(row.starting), numeric: true },
        { title: "At least", cell: (row) => number(row.min_workers), numeric: true },
        { title: "Launches", cell: (row) => launches(row, now) },
      ], { empty: "No type can have workers" })),
      card("Decisions", table([...report.decisions].reverse(), [
        { title: "When", cell: (row) => ago(row.time) },
        { title: "What", cell: (row) => row.action },
        { title: "Why", cell: (row) => text(row.reason) },
      ], { empty: "None yet" })),
      card("Machines", table(report.machines, [
        { title: "Machine", cell: (row) => row.name || row.id },
        { title: "Type", cell: (row) => row.node_type, sort: (row) => row.node_type },
        { title: "State", cell: (row) => badge(row.state, TONES[row.state]), sort: (row) => row.state },
        { title: "Node", cell: (row) => row.node_id && link(shortId(row.node_id), "nodes", row.node_id) },
        { title: "Note", cell: (row) => text(row.note) },
      ], { empty: "No machines" })),
    ];
  },
};
