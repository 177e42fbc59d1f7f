import { get, href, link, select } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { h } from "../lib/dom.js";
import { bytes, number, percent } from "../lib/format.js";
import { badge, card, facts, meter, pre, table } from "../lib/parts.js";

const stateOf = (node) => (node.alive ? "ALIVE" : "DEAD");

function reserved({ resources }, name) {
  const { used, total } = resources[name] ?? {};
  return total && meter(used, total, `${number(used)} of ${number(total)}`);
}

async function list(route) {
  const [{ nodes, resources }, machines, samples] = await Promise.all([
    get("api/view/status"),
    get("api/view/machines"),
    cluster.getHistory(route),
  ]);
  const gauge = (title, used, total, text) => ({
    title,
    sort: ({ id }) => machines[id] && used(machines[id]) / total(machines[id]),
    cell: ({ id }) =>
      machines[id] && meter(used(machines[id]), total(machines[id]), text(machines[id])),
  });
  const inBytes = (title, kind) => {
    const [used, total] = [(m) => m[`${kind}_used`], (m) => m[`${kind}_total`]];
    return gauge(title, used, total, (m) => `${bytes(used(m))} of ${bytes(total(m))}`);
  };
  const name = (node) => [link(node.name, "nodes", node.id), node.head && [" ", badge("HEAD")]];
  const columns = [
    { title: "Node", cell: (node) => cluster.idLink("nodes", node.id) },
    { title: "Name", cell: name, sort: (node) => node.name },
    { title: "Address", cell: (node) => node.ip, sort: (node) => node.ip },
    {
      title: "State",
      cell: (node) => h("span", { title: node.death }, badge(stateOf(node))),
      sort: stateOf,
    },
    gauge(
      "CPU",
      (m) => m.cpu,
      () => 1,
      (m) => percent(m.cpu),
    ),
    inBytes("Memory", "memory"),
    inBytes("Object store", "store"),
    { title: "CPUs reserved", cell: (node) => reserved(node, "CPU") },
    resources.GPU && { title: "GPUs reserved", cell: (node) => reserved(node, "GPU") },
    cluster.valueColumn("Workers", ({ id }) => machines[id]?.workers),
  ];
  const search = (node) => [node.id, node.name, node.ip, ...Object.values(node.labels)].join(" ");
  return [
    card(["Load of the cluster", cluster.rangeChoices("nodes", route)], cluster.loadChart(samples)),
    card(
      "Nodes",
      table(
        nodes.toSorted((a, b) => b.alive - a.alive),
        columns,
        { search },
      ),
    ),
  ];
}

function workerTable({ rows, total }) {
  const doing = (row) =>
    cluster.idLink("actors", row.actor_id) ?? cluster.idLink("tasks", row.task_id);
  const columns = [
    { title: "Process", cell: (row) => row.pid, sort: (row) => row.pid },
    { title: "Kind", cell: (row) => (row.actor_id ? "actor" : row.worker_type.toLowerCase()) },
    { title: "Job", cell: (row) => cluster.idLink("jobs", row.job_id) },
    { title: "Runs", cell: doing },
    cluster.valueColumn("Memory", (row) => row.memory_bytes, bytes),
  ];
  return table(rows, columns, { total, pageSize: 10, empty: "No workers" });
}

async function stacks(id) {
  const stack = ({ title, text }) => card(title, text && pre(text));
  const all = await get("api/view/stacks", { node: id });
  return all.length ? all.map(stack) : card("Stacks", h("p", { class: "empty" }, "No workers"));
}

async function insides(id) {
  const [workers, logs] = await Promise.all([
    select("workers", { node_id: id }),
    get("api/v0/logs", { node_id: id }),
  ]);
  const file = (name) => link(name, "nodes", id, { log: name });
  const names = Object.values(logs.data.result).flat();
  return h(
    "div",
    { class: "columns", "data-key": "insides" },
    card(["Processes", link("Stacks", "nodes", id, { stacks: 1 })], workerTable(workers)),
    card(
      "Logs",
      table(names, [{ title: "File", cell: file }], {
        pageSize: 10,
        search: String,
        empty: "No logs",
      }),
    ),
  );
}

async function detail(route) {
  const { id, query } = route;
  const back = h("a", { href: href("nodes", id) }, "Back to the node");
  if (query.log) return cluster.logCard([query.log, back], { node_id: id, filename: query.log });
  if (query.stacks) return [back, await stacks(id)];
  const [{ nodes }, samples] = await Promise.all([
    get("api/view/status"),
    cluster.getHistory(route, id),
  ]);
  const node = nodes.find((each) => each.id === id);
  if (!node) return cluster.unknown("node");
  const use = (name, { used, total }) =>
    `${cluster.amount(name, used)} of ${cluster.amount(name, total)}`;
  const { "ray.io/node-id": _, ...labels } = node.labels;
  return [
    card(
      [node.name, node.head && badge("HEAD"), badge(stateOf(node))],
      facts({
        Address: node.ip,
        Reserved: cluster.tags(node.resources, use),
        Labels: cluster.tags(labels),
      }),
    ),
    cluster.findings("Why it is dead", node.alive ? [] : [`It ${node.death}.`], "bad"),
    card(["Load", cluster.rangeChoices("nodes", route)], cluster.loadChart(samples)),
    node.alive && (await insides(id)),
  ];
}

export default { title: "Nodes", render: (route) => (route.id ? detail(route) : list(route)) };
