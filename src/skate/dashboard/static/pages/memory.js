import { get, href } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { h } from "../lib/dom.js";
import { bytes, number, percent, shortId } from "../lib/format.js";
import { card, stats, table } from "../lib/parts.js";

function holder({ type, pid, actor_id }) {
  if (!type) return "its node";
  const text = `${actor_id ? "actor" : type.toLowerCase()} ${pid}`;
  return actor_id ? h("a", { href: href("actors", actor_id) }, text) : text;
}

async function list(route) {
  const [machines, samples, { holders, largest, count, silent }] = await Promise.all([
    get("api/view/machines"),
    cluster.getHistory(route),
    get("api/view/objects"),
  ]);
  const total = (key) => cluster.sum(Object.values(machines), (machine) => machine[key]);
  const node = { title: "Node", cell: (row) => cluster.idLink("nodes", row.node_id) };
  const holderColumns = [
    { title: "Process", cell: holder },
    node,
    cluster.valueColumn("Objects", (row) => row.count),
    cluster.valueColumn("Size", (row) => row.size, bytes),
  ];
  const objectColumns = [
    {
      title: "Object",
      cell: (row) =>
        h("a", { href: href("memory", row.object_id) }, h("code", {}, shortId(row.object_id))),
    },
    cluster.valueColumn("Size", (row) => row.object_size, bytes),
    { title: "Held by", cell: holder },
    { title: "As", cell: (row) => row.reference_type.toLowerCase().replaceAll("_", " ") },
    node,
  ];
  const lines = [
    ["Object store", "store"],
    ["Machines' memory", "memory"],
  ];
  return [
    stats([
      {
        label: "In object stores",
        value: bytes(total("store_used")),
        hint: `of ${bytes(total("store_total"))}`,
      },
      {
        label: "Spilled to disk",
        value: bytes(total("spilled")),
        tone: total("spilled") ? "warn" : "",
      },
      { label: "Objects", value: number(count), hint: "that something refers to" },
    ]),
    cluster.findings(
      "Not counted",
      silent.map((who) => `No response came from ${who}.`),
      "warn",
    ),
    h(
      "div",
      { class: "columns" },
      card(
        ["In use", cluster.rangeChoices("memory", route)],
        cluster.historyChart(samples, lines, { format: percent, max: 1 }),
      ),
      card("Who holds objects", table(holders, holderColumns, { pageSize: 5, empty: "Nobody" })),
    ),
    card("Largest objects", table(largest, objectColumns, { pageSize: 15, empty: "No objects" })),
  ];
}

async function detail(id) {
  return cluster.findings("What keeps it alive", await get("api/view/explanation", { id }), "busy");
}

export default {
  title: "Memory",
  // Every process is asked for its references.
  refreshMs: 10000,
  render: (route) => (route.id ? detail(route.id) : list(route)),
};
