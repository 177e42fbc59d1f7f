// Tune's experiments: learning curves, each parameter against the score, and the trials.

import { href, link, published } from "../lib/api.js";
import { chart, multiples, roundStep } from "../lib/chart.js";
import { h, svg } from "../lib/dom.js";
import { ago, duration, number } from "../lib/format.js";
import { badge, card, choices, empty, facts, pre, progress, stats, table } from "../lib/parts.js";

const CURVES = 8;
const CATEGORIES = 6;
const PLOT = { width: 380, height: 170, left: 58, right: 24, top: 10, bottom: 24 };
const SILENCE = 30;

const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);
const lastOf = (trial, column) => trial.rows.findLast((row) => row[column] != null)?.[column];
const scoreOf = (trial, column) => trial.rows.at(-1)?.[column] ?? null;

/** A driver that was killed cannot say so. */
function stateOf(run) {
  return run.state === "RUNNING" && Date.now() / 1000 - run.updated_at > SILENCE
    ? "LOST"
    : run.state;
}

function list(runs) {
  const rows = Object.entries(runs).map(([id, run]) => ({ id, ...run }));
  const best = (run) => run.trials.find((trial) => trial.id === run.best);
  const columns = [
    { title: "Experiment", cell: (run) => link(run.name, "tune", run.id) },
    { title: "State", cell: (run) => badge(stateOf(run)) },
    { title: "Progress", cell: (run) => progress(run.counts) },
    { title: "Trials", cell: (run) => number(sum(run.counts)), numeric: true },
    { title: "Best", cell: (run) => best(run) && `${run.metrics[0]} ${number(lastOf(best(run), 1))}` },
    { title: "Started", cell: (run) => ago(run.started_at), sort: (run) => run.started_at },
  ];
  rows.sort((a, b) => b.started_at - a.started_at);
  return card("Experiments", table(rows, columns));
}

/** Where values go, from 0 to 1, and the labelled ticks. */
function scale(values) {
  if (!values.every((value) => typeof value === "number")) {
    const names = [...new Set(values.map(String))].sort();
    const at = (value) => (names.indexOf(String(value)) + 0.5) / names.length;
    const labelled = names.length <= CATEGORIES ? names : [];
    return { at, ticks: labelled.map((name) => [at(name), name.slice(0, 10)]) };
  }
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (low > 0 && high >= 100 * low) {
    const at = (value) => Math.log(value / low) / Math.log(high / low);
    const [from, to] = [Math.log10(low), Math.log10(high)];
    const powers = multiples(Math.ceil((to - from) / 5), from, to).map((power) => 10 ** power);
    return { at, ticks: powers.map((value) => [at(value), number(value)]) };
  }
  if (high - low <= 1e-9 * Math.abs(high)) {
    [low, high] = [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
  }
  const at = (value) => (value - low) / (high - low);
  const ticks = multiples(roundStep(high - low, 5), low, high);
  return { at, ticks: ticks.map((value) => [at(value), number(value)]) };
}

function scatter(run, id, parameter, column) {
  const points = run.trials
    .map((trial) => ({ trial, x: trial.parameters[parameter], y: scoreOf(trial, column) }))
    .filter(({ x, y }) => x !== undefined && y !== null);
  if (!points.length) return empty("No results yet");
  const [across, up] = [scale(points.map(({ x }) => x)), scale(points.map(({ y }) => y))];
  const { width, height, left, right, top, bottom } = PLOT;
  const x = (part) => left + part * (width - left - right);
  const y = (part) => top + (1 - part) * (height - top - bottom);
  const label = (text, at) =>
    svg("text", { ...at, style: { fill: "var(--muted)", fontSize: "10px" } }, text);
  const dot = (point) => {
    const isBest = point.trial.id === run.best;
    const place = { cx: x(across.at(point.x)), cy: y(up.at(point.y)), r: isBest ? 5 : 3.5 };
    const style = { fill: `var(--${isBest ? "good" : "busy"})`, opacity: isBest ? 1 : 0.6 };
    const title = svg("title", {}, `${point.trial.name}: ${number(point.x)}, ${number(point.y)}`);
    const target = href("tune", id, { trial: point.trial.id });
    return svg("a", { href: target }, svg("circle", { ...place, style }, title));
  };
  return svg(
    "svg",
    {
      viewBox: `0 0 ${width} ${height}`,
      width: "100%",
      style: { maxHeight: "220px" },
      role: "img",
      "aria-label": `${run.metrics[column - 1]} against ${parameter}`,
    },
    up.ticks.map(([part, text]) => [
      svg("line", { x1: left, x2: x(1), y1: y(part), y2: y(part), style: { stroke: "var(--line)" } }),
      label(text, { x: left - 10, y: y(part) + 3, "text-anchor": "end" }),
    ]),
    across.ticks.map(([part, text]) =>
      label(text, { x: x(part), y: height - 4, "text-anchor": "middle" }),
    ),
    points.map(dot),
  );
}

function curves(trials, column) {
  const points = (trial) => trial.rows.map((row) => [row[0], row[column]]);
  const series = trials.map((trial) => ({
    name: trial.name,
    points: points(trial).sort(([a], [b]) => a - b),
  }));
  return chart(series, { zero: false });
}

function trialTable(run, id, trials, parameters) {
  const column = (title, value, format = number) => ({
    title,
    cell: (trial) => format(value(trial)),
    sort: value,
    numeric: true,
  });
  return table(trials, [
    { title: "Trial", cell: (trial) => link(trial.name, "tune", id, { trial: trial.id }) },
    { title: "State", cell: (trial) => badge(trial.status), sort: (trial) => trial.status },
    ...parameters.map((name) => column(name, (trial) => trial.parameters[name])),
    ...run.metrics.map((name, index) => column(name, (trial) => scoreOf(trial, index + 1))),
    column("Iterations", (trial) => lastOf(trial, 0)),
    column("Time", (trial) => trial.seconds, duration),
  ]);
}

function oneTrial(run, id, trial) {
  const parameters = Object.entries(trial.parameters).map(([name, v]) => [name, number(v ?? "None")]);
  return [
    card([trial.name, badge(trial.status)], facts({ Experiment: link(run.name, "tune", id) })),
    card("Parameters", facts(Object.fromEntries(parameters))),
    trial.error && card("Traceback", pre(trial.error)),
    h(
      "div",
      { class: "columns" },
      run.metrics.map((name, index) => card(name, curves([trial], index + 1))),
    ),
  ];
}

function experiment(run, id, query) {
  const column = Math.max(run.metrics.indexOf(query.metric), 0) + 1;
  const metric = run.metrics[column - 1];
  const sign = run.mode === "min" ? -1 : 1;
  const rank = (trial) => (scoreOf(trial, 1) === null ? -Number.MAX_VALUE : sign * scoreOf(trial, 1));
  const trials = run.mode ? run.trials.toSorted((a, b) => rank(b) - rank(a)) : run.trials;
  const best = trials.find((trial) => trial.id === run.best);
  const parameters = [...new Set(trials.flatMap((trial) => Object.keys(trial.parameters)))];
  const { ERROR: failed = 0, RUNNING: running = 0 } = run.counts;
  const count = sum(run.counts);
  const choice = (name) => ({
    text: name,
    href: href("tune", id, { metric: name }),
    chosen: name === metric,
  });
  const drawn = trials.filter((trial) => trial.rows.length).slice(0, CURVES);
  const selection = count > trials.length && `${trials.length}: the best, the latest and the failed`;
  return [
    stats([
      { label: "Trials", value: number(count), hint: run.total && `of ${number(run.total)}` },
      { label: "Running", value: number(running) },
      { label: "Failed", value: number(failed), tone: failed ? "bad" : undefined },
      best && { label: `Best ${run.metrics[0]}`, value: number(lastOf(best, 1)), hint: best.name },
    ]),
    card(
      [run.name, badge(stateOf(run))],
      progress(run.counts),
      facts({ Trainable: run.trainable, Storage: run.path, Started: ago(run.started_at) }),
    ),
    metric && card(["Learning curves", choices(run.metrics.map(choice))], curves(drawn, column)),
    metric &&
      h(
        "div",
        { class: "columns" },
        parameters.map((name) => card(`${metric} by ${name}`, scatter(run, id, name, column))),
      ),
    card(["Trials", selection], trialTable(run, id, trials, parameters)),
  ];
}

export default {
  title: "Tune",
  async render({ id, query }) {
    const runs = await published("tune", id);
    if (!id) {
      const hint = "They appear here when a Tuner runs.";
      return Object.keys(runs).length ? list(runs) : empty("No experiments yet", hint);
    }
    const run = runs[id];
    if (!run) return empty("No such experiment", "Only the latest twenty are kept here.");
    const trial = run.trials.find((each) => each.id === query.trial);
    return trial ? oneTrial(run, id, trial) : experiment(run, id, query);
  },
};
