import { link, published } from "../lib/api.js";
import { chart } from "../lib/chart.js";
import { h } from "../lib/dom.js";
import { ago, duration, number } from "../lib/format.js";
import { badge, card, empty, facts, pre, stats, table } from "../lib/parts.js";

const SILENCE = 40;

/** A driver that was killed cannot say so. */
const isLost = (run) => !run.ended && Date.now() / 1000 - run.heard > SILENCE;
const state = (run) => badge(isLost(run) ? "LOST" : run.state);

function took(run) {
  const end = run.ended ?? (isLost(run) ? run.heard : Date.now() / 1000);
  return duration(Math.max(end - run.started, 0));
}

function overview(runs) {
  const rows = Object.entries(runs).map(([id, run]) => ({ id, ...run }));
  rows.sort((a, b) => b.started - a.started);
  return card(
    "Runs",
    table(rows, [
      { title: "Name", cell: (run) => link(run.name, "train", run.id) },
      { title: "State", cell: state },
      { title: "Workers", cell: (run) => number(run.workers), numeric: true },
      { title: "Reports", cell: (run) => number(run.reports), numeric: true },
      { title: "Restarts", cell: (run) => number(run.restarts), numeric: true },
      { title: "Started", cell: (run) => ago(run.started) },
      { title: "Took", cell: took, numeric: true },
    ]),
  );
}

function details(run) {
  const curves = Object.entries(run.curves).map(([name, points]) =>
    card(name, chart([{ name, points }], { time: false, format: number, zero: false })),
  );
  const resources = Object.entries(run.resources).map(([name, amount]) => `${amount} ${name}`);
  return [
    stats([
      { label: "Workers", value: number(run.workers), hint: `${resources.join(", ")} each` },
      { label: "Reports", value: number(run.reports) },
      { label: "Restarts", value: number(run.restarts), tone: run.restarts ? "warn" : undefined },
      { label: "Took", value: took(run) },
    ]),
    card(run.name, facts({ State: state(run), Folder: run.path, Checkpoint: run.checkpoint })),
    ...(run.error ? [card("Last error", pre(run.error))] : []),
    h("div", { class: "columns" }, ...curves),
  ];
}

export default {
  title: "Train",
  async render({ id }) {
    const runs = await published("train");
    if (id) return runs[id] ? details(runs[id]) : empty("No such run", "The last 50 are kept.");
    if (!Object.keys(runs).length) return empty("No runs yet", "They appear when a trainer fits.");
    return overview(runs);
  },
};
