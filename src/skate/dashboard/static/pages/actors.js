import { get, select } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { clock, duration } from "../lib/format.js";
import { card, facts, pre } from "../lib/parts.js";
import { actorBadge, actorTable, taskTable } from "../lib/rows.js";

const STATES = ["ALIVE", "PENDING_CREATION", "RESTARTING", "DEAD"];

async function list(query) {
  const actors = await select("actors", { state: query.state }, 5000);
  return card(["Actors", cluster.stateChoices("actors", query, STATES)], actorTable(actors));
}

async function detail(id) {
  const actor = await cluster.one("actors", "actor_id", id);
  if (!actor) return cluster.unknown("actor");
  const isWaiting = !["ALIVE", "DEAD"].includes(actor.state);
  const [findings, calls, output] = await Promise.all([
    isWaiting ? get("api/view/explanation", { id }) : [],
    select("tasks", { actor_id: id }, 200),
    actor.pid ? cluster.logCard("Output", { actor_id: id }) : null,
  ]);
  return [
    card(
      [actor.class_name, actorBadge(actor)],
      facts({
        Name: actor.name,
        Namespace: actor.name && actor.ray_namespace,
        Lifetime: actor.is_detached && "detached",
        Job: cluster.idLink("jobs", actor.job_id),
        Node: cluster.idLink("nodes", actor.node_id),
        Process: actor.pid || null,
        Needs: cluster.resources(actor.required_resources),
        "Placement group": cluster.idLink("groups", actor.placement_group_id),
        Restarts: actor.num_restarts,
        Started: actor.start_time_ms ? clock(actor.start_time_ms / 1000) : null,
        Lived: actor.start_time_ms
          ? duration(cluster.elapsed(actor.start_time_ms, actor.end_time_ms))
          : null,
      }),
    ),
    cluster.findings("Why it is not running", findings),
    actor.death_cause && card("Why it ended", pre(actor.death_cause)),
    card("Calls", taskTable(calls, 10)),
    output,
  ];
}

export default { title: "Actors", render: ({ id, query }) => (id ? detail(id) : list(query)) };
