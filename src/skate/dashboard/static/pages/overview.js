import { get, href, link } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { badge, card, meter, plain, stats, table, toneOf } from "../lib/parts.js";

function headline(status, counts, samples) {
  const dead = status.nodes.filter((node) => !node.alive).length;
  const tasks = cluster.tally(counts);
  const use = (name) => {
    const { used = 0, total = 0 } = status.resources[name] ?? {};
    return {
      label: `${name}s in use`,
      value: number(used),
      hint: `of ${number(total)}`,
      href: href("nodes"),
    };
  };
  const ofState = (state) => href("tasks", null, { state });
  const stuck = cluster.sum(status.infeasible, (demand) => demand.count);
  return stats([
    {
      label: "Nodes",
      value: status.nodes.length - dead,
      hint: dead ? `${dead} dead` : "all alive",
      href: href("nodes"),
    },
    use("CPU"),
    status.resources.GPU && use("GPU"),
    { label: "Running", value: number(tasks.RUNNING), hint: "tasks", href: ofState("RUNNING") },
    {
      label: "Waiting",
      value: number(tasks.WAITING),
      hint: stuck ? `${number(stuck)} fit on no node` : "tasks",
      href: href("tasks"),
    },
    {
      label: "Finished",
      value: number(tasks.FINISHED),
      hint: `${number(Math.round(samples.at(-1)?.finished ?? 0))} a second`,
      href: ofState("FINISHED"),
    },
    {
      label: "Failed",
      value: number(tasks.FAILED),
      hint: "tasks",
      tone: tasks.FAILED ? "bad" : "",
      href: ofState("FAILED"),
    },
  ]);
}

/** A line for each, which opens to the explanation of one of those alike. Failures go first. */
function troubles(all) {
  if (!all.length) return h("p", { class: "muted" }, "Nothing is waiting, and nothing has failed.");
  const entry = ({ kind, name, state, count, id, text }) => {
    const what = kind === "task" ? name : `${kind.replace("_", " ")} ${name}`;
    // The line is short, so it begins after the id.
    const gist = text.includes("Traceback") ? cluster.lastLine(text) : text.split(`${id}) `).at(-1);
    const toJob = kind === "job" && ["\n", link("Open the job", "jobs", id)];
    return h(
      "details",
      { "data-key": `${what} ${state}` },
      h(
        "summary",
        {},
        h("b", {}, count > 1 && `${number(count)} × `, what),
        badge(state),
        gist.replace(/\b([0-9a-f]{16})[0-9a-f]{16,}/g, "$1"),
      ),
      h("pre", {}, cluster.withLinks(plain(text)), toJob),
    );
  };
  const rank = ({ name, state }) => `${toneOf(state) === "bad" ? 0 : 1} ${name} ${state}`;
  const sorted = all.toSorted((a, b) => rank(a).localeCompare(rank(b)));
  return h("div", { class: "troubles" }, sorted.map(entry));
}

function resourceTable({ resources }) {
  const use = ([name, { used, total }]) =>
    meter(used, total, `${cluster.amount(name, used)} of ${cluster.amount(name, total)}`);
  return table(
    Object.entries(resources),
    [
      { title: "Resource", cell: ([name]) => name },
      { title: "Reserved", cell: use },
    ],
    { pageSize: 8 },
  );
}

function demandTable({ waiting, infeasible }) {
  const rows = [...infeasible.map((demand) => ({ ...demand, stuck: true })), ...waiting];
  const reason = (row) =>
    row.stuck ? h("span", { class: "toned bad" }, "fits on no node") : "waits for room";
  const needs = (row) => [
    cluster.resources(row.resources),
    row.label_selectors.map((each) => cluster.tags(each)),
  ];
  return table(
    rows,
    [
      { title: "Needs", cell: needs },
      { title: "Why", cell: reason },
      cluster.valueColumn("Tasks and actors", (row) => row.count),
    ],
    { pageSize: 8, empty: "Nothing waits for resources" },
  );
}

export default {
  title: "Overview",
  async render(route) {
    const [status, counts, samples, findings] = await Promise.all([
      get("api/view/status"),
      get("api/view/task-counts"),
      cluster.getHistory(route),
      get("api/view/troubles"),
    ]);
    const rates = [
      ["Finished", "finished", "good"],
      ["Failed", "failed", "bad"],
    ];
    const range = () => cluster.rangeChoices("overview", route);
    return [
      headline(status, counts, samples),
      h(
        "div",
        { class: "columns", "data-key": "charts" },
        card(["Tasks a second", range()], cluster.historyChart(samples, rates)),
        card(["Load", range()], cluster.loadChart(samples)),
      ),
      card("What waits or has failed", troubles(findings)),
      card(["Functions", link("All tasks", "tasks")], cluster.functionTable(counts)),
      h(
        "div",
        { class: "columns" },
        card("Resources", resourceTable(status)),
        card("Demand", demandTable(status)),
      ),
    ];
  },
};
