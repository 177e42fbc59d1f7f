import { get, href, link } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { badge, card, meter, stats, table, toneOf } from "../lib/parts.js";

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

/** A line for each of `skate explain`'s paragraphs, which opens to the whole. Failures go first. */
function troubles(paragraphs) {
  const entry = (paragraph) => {
    const [, name, state, text] =
      paragraph.match(/^([\d,]+ x .*) (\w+)\. One of them:\n([^]*)/) ??
      paragraph.match(/^The (placement group .*) is (\w+)\. ([^]*)/) ??
      [];
    if (!name) return h("p", { class: "muted" }, cluster.withLinks(paragraph));
    const gist = text.includes("Traceback")
      ? cluster.lastLine(text)
      : text.replace(/^.*?[0-9a-f]{32}\) /, "").replace(/\b([0-9a-f]{16})[0-9a-f]{16,}/g, "$1");
    return h(
      "details",
      { "data-key": `${name.replace(/^\S+ x/, "")} ${state}`, "data-tone": toneOf(state) },
      h("summary", {}, h("b", {}, name.replace(" x ", " × ")), badge(state), gist),
      h("pre", {}, cluster.withLinks(text)),
    );
  };
  const rank = ({ dataset }) => `${dataset.tone === "bad" ? 0 : 1} ${dataset.key}`;
  const entries = paragraphs.map(entry).sort((a, b) => rank(a).localeCompare(rank(b)));
  return h("div", { class: "troubles" }, entries);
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
      get("api/view/explanation"),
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
