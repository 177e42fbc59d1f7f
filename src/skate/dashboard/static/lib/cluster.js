// Parts that several of the cluster's own pages show.

import { get, href, link, select } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { bytes, number, percent, shortId } from "./format.js";
import { log } from "./log.js";
import { badge, card, choices, empty, plain, progress, table } from "./parts.js";

const PAGE_OF_ID_LENGTH = { 48: "tasks", 32: "actors", 36: "groups", 56: "nodes" };
const STATE_WORDS = {
  undefined: "All",
  PENDING_ARGS_AVAIL: "Waiting for arguments",
  PENDING_NODE_ASSIGNMENT: "Waiting for room",
  PENDING_CREATION: "Pending",
};
const RANGES = { "10 min": 600, "1 h": 3600, "6 h": 21600 };

export const seconds = (milliseconds) => (milliseconds ? milliseconds / 1000 : null);
export const sum = (items, value = (item) => item) =>
  items.reduce((total, i) => total + value(i), 0);

/** How long something took, or has taken so far. */
export function elapsed(startMs, endMs) {
  return startMs ? ((endMs || Date.now()) - startMs) / 1000 : null;
}

export function idLink(page, id) {
  return id ? h("a", { href: href(page, id), title: id }, h("code", {}, abridged(page, id))) : null;
}

// The ids of a cluster's tasks, actors and objects differ only in their first 16 digits.
function abridged(page, id) {
  if (page === "jobs") return id;
  return page === "nodes" ? id.slice(0, 8) : shortId(id);
}

export function amount(name, value) {
  return /^(object_store_)?memory$/.test(name) ? bytes(value) : number(value);
}

export function tags(values, format = (_, value) => value) {
  const tag = ([name, value]) => h("span", {}, `${name}: ${format(name, value)}`);
  const all = Object.entries(values ?? {}).map(tag);
  return all.length ? h("div", { class: "tags" }, all) : null;
}

export const resources = (amounts) => tags(amounts, amount);

export async function one(resource, key, id) {
  return (await select(resource, { [key]: id }, 1)).rows[0];
}

export function unknown(what) {
  return empty(
    `There is no such ${what}`,
    "The head keeps only the latest of those that have ended.",
  );
}

/** Text whose ids are links. */
export function withLinks(text) {
  return text.split(/\b([0-9a-f]{32,56})\b/).map((part, index, parts) => {
    const page = index % 2 === 1 && PAGE_OF_ID_LENGTH[part.length];
    // An object's id is as long as a node's.
    const isObject = page === "nodes" && !parts[index - 1].endsWith("node ");
    return page ? idLink(isObject ? "memory" : page, part) : part;
  });
}

export function findings(title, paragraphs, tone = "wait") {
  const lines = paragraphs.map((text) => h("p", {}, withLinks(plain(text))));
  return lines.length > 0 && card(title, h("div", { class: `findings ${tone}` }, lines));
}

/** A card with a log, or with the reason why it cannot be read: its node may be gone. */
export async function logCard(title, query) {
  const why = (error) => h("p", { class: "empty" }, error.message);
  return card(title, await get("api/v0/logs/file", query).then(log, why));
}

export function stateChoices(page, query, states) {
  const item = (state) => ({
    text: STATE_WORDS[state] ?? state[0] + state.slice(1).toLowerCase(),
    href: href(page, null, { ...query, state }),
    chosen: query.state === state,
  });
  return choices([undefined, ...states].map(item));
}

export function rangeChoices(page, { id, query }) {
  const item = ([text, range]) => ({
    text,
    href: href(page, id, { ...query, range }),
    chosen: Number(query.range ?? 600) === range,
  });
  return choices(Object.entries(RANGES).map(item));
}

export function getHistory({ query }, node) {
  return get("api/view/history", { node, seconds: query.range });
}

export function historyChart(samples, lines, options) {
  const series = lines.map(([name, key, tone]) => ({
    name,
    tone,
    points: samples.map((sample) => [sample.time, sample[key]]),
  }));
  return chart(series, { time: true, ...options });
}

export function loadChart(samples) {
  const lines = [
    ["CPU", "cpu"],
    ["Memory", "memory"],
    ["Object store", "store"],
    ["CPUs reserved", "reserved"],
  ];
  return historyChart(samples, lines, { format: percent, max: 1 });
}

/** Adds up counts by state, as the pages group them. */
export function tally(counts) {
  const of = (...states) =>
    sum(counts, (count) => sum(states, (state) => count.states[state] ?? 0));
  return {
    FINISHED: of("FINISHED"),
    FAILED: of("FAILED"),
    RUNNING: of("RUNNING"),
    WAITING: of("PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "SUBMITTED_TO_WORKER"),
    LOST: of("LOST"),
  };
}

export function functionTable(counts, { job, pageSize = 8 } = {}) {
  // Those of busy jobs go first. To go by each function's own tasks would make the rows jump.
  const busyJobs = new Set(
    counts.filter((count) => isBusy(tally([count]))).map((count) => count.job_id),
  );
  const rows = [...Map.groupBy(counts, (count) => count.name)]
    .map(([name, group]) => ({
      name,
      states: tally(group),
      busy: group.some((c) => busyJobs.has(c.job_id)),
    }))
    .sort((a, b) => b.busy - a.busy || a.name.localeCompare(b.name));
  const count = (title, state) => ({
    title,
    numeric: true,
    sort: (row) => row.states[state],
    cell({ name, states }) {
      if (!states[state]) return h("span", { class: "muted" }, "0");
      const target = href("tasks", null, { name, job, state: state === "WAITING" ? null : state });
      const tone = state === "FAILED" ? "bad" : "";
      return h(
        "span",
        { class: tone && `toned ${tone}` },
        h("a", { href: target }, number(states[state])),
      );
    },
  });
  const columns = [
    {
      title: "Function",
      cell: ({ name }) => link(name, "tasks", null, { name, job }),
      sort: (row) => row.name,
    },
    { title: "Progress", cell: (row) => progress(row.states), wide: true },
    count("Finished", "FINISHED"),
    count("Failed", "FAILED"),
    count("Running", "RUNNING"),
    count("Waiting", "WAITING"),
  ];
  return table(rows, columns, {
    pageSize,
    search: (row) => row.name,
    empty: "No task has run yet",
  });
}

const isBusy = (states) => states.RUNNING + states.WAITING > 0;

export function stateColumn(key = "state") {
  return { title: "State", cell: (row) => badge(row[key]), sort: (row) => row[key] };
}

export function valueColumn(title, value, format = number) {
  return { title, cell: (row) => format(value(row)), sort: value, numeric: true };
}

export function lastLine(text) {
  return plain(text ?? "").trimEnd().split("\n").at(-1);
}
