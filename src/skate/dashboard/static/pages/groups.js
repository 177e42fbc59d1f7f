import { get, select } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { badge, card, facts, table } from "../lib/parts.js";
import { actorTable } from "../lib/rows.js";

const STATES = ["CREATED", "PENDING", "RESCHEDULING", "REMOVED"];

function totalNeeds({ bundles }) {
  const total = new Map();
  for (const [name, amount] of bundles.flatMap((bundle) => Object.entries(bundle.unit_resources))) {
    total.set(name, (total.get(name) ?? 0) + amount);
  }
  return cluster.resources(Object.fromEntries(total));
}

async function list(query) {
  const { rows, total } = await select("placement_groups", { state: query.state }, 5000);
  const placed = ({ bundles }) => `${bundles.filter((b) => b.node_id).length} of ${bundles.length}`;
  const columns = [
    { title: "Group", cell: (row) => cluster.idLink("groups", row.placement_group_id) },
    { title: "Name", cell: (row) => row.name, sort: (row) => row.name },
    cluster.stateColumn(),
    { title: "Strategy", cell: (row) => row.strategy, sort: (row) => row.strategy },
    { title: "Bundles placed", cell: placed },
    { title: "Needs in all", cell: totalNeeds },
    { title: "Job", cell: (row) => cluster.idLink("jobs", row.creator_job_id) },
  ];
  const search = (row) => `${row.placement_group_id} ${row.name}`;
  return card(
    ["Placement groups", cluster.stateChoices("groups", query, STATES)],
    table(rows, columns, { total, search, empty: "No such placement groups" }),
  );
}

async function detail(id) {
  const group = await cluster.one("placement_groups", "placement_group_id", id);
  if (!group) return cluster.unknown("placement group");
  const isWaiting = !["CREATED", "REMOVED"].includes(group.state);
  const [findings, actors] = await Promise.all([
    isWaiting ? get("api/view/explanation", { id }) : [],
    select("actors", { placement_group_id: id }),
  ]);
  const columns = [
    { title: "Bundle", cell: ([index]) => index },
    { title: "Needs", cell: ([, bundle]) => cluster.resources(bundle.unit_resources) },
    {
      title: "Node",
      cell: ([, bundle]) => cluster.idLink("nodes", bundle.node_id) ?? "not placed",
    },
  ];
  return [
    card(
      [group.name || "Placement group", badge(group.state)],
      facts({
        Strategy: group.strategy,
        "Needs in all": totalNeeds(group),
        Job: cluster.idLink("jobs", group.creator_job_id),
        Lifetime: group.is_detached && "detached",
      }),
    ),
    cluster.findings("Why it is not placed", findings),
    card("Bundles", table([...group.bundles.entries()], columns)),
    actors.total > 0 && card("Actors", actorTable(actors)),
  ];
}

export default {
  title: "Placement groups",
  render: ({ id, query }) => (id ? detail(id) : list(query)),
};
