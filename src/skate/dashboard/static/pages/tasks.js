import { get, link, select } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { h } from "../lib/dom.js";
import { clock, duration } from "../lib/format.js";
import { badge, card, facts, pre } from "../lib/parts.js";
import { runTime, taskTable } from "../lib/rows.js";

const STATES = ["RUNNING", "PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "FAILED", "FINISHED"];

async function list(query) {
  const { state, name, job } = query;
  const [counts, tasks] = await Promise.all([
    get("api/view/task-counts", { job }),
    select("tasks", { state, name, job_id: job }, 250),
  ]);
  const narrowed = [name, job && `job ${job}`].filter(Boolean).join(" in ");
  const widen = narrowed && link("Show all", "tasks", null, { state });
  const shown = name ? counts.filter((count) => count.name === name) : counts;
  return [
    card(
      [narrowed ? `Progress of ${narrowed}` : "Progress", widen],
      cluster.functionTable(shown, { job, pageSize: 6 }),
    ),
    card(["Tasks", cluster.stateChoices("tasks", query, STATES)], taskTable(tasks)),
  ];
}

async function detail(id) {
  const task = await cluster.one("tasks", "task_id", id);
  if (!task) return cluster.unknown("task");
  const isOver = ["FINISHED", "FAILED"].includes(task.state);
  const [findings, output] = await Promise.all([
    isOver ? [] : get("api/view/explanation", { id }),
    task.worker_pid && cluster.logCard("Output", { task_id: id }),
  ]);
  const retries = (task.retry_reasons ?? []).map((why, index) => `Attempt ${index + 1}: ${why}`);
  return [
    card(
      [task.name, badge(task.state)],
      facts({
        Function: link(task.func_or_class_name, "tasks", null, { name: task.name }),
        Job: cluster.idLink("jobs", task.job_id),
        Actor: cluster.idLink("actors", task.actor_id),
        Parent: cluster.idLink("tasks", task.parent_task_id),
        Node: cluster.idLink("nodes", task.node_id),
        Process: task.worker_pid,
        Needs: cluster.resources(task.required_resources),
        Attempt: task.attempt_number + 1,
        Submitted: task.creation_time_ms && clock(task.creation_time_ms / 1000),
        Started: task.start_time_ms && clock(task.start_time_ms / 1000),
        Duration: runTime(task) !== null && duration(runTime(task)),
      }),
    ),
    cluster.findings("What it is doing", findings),
    task.error_message &&
      card(["Error", h("span", { class: "toned bad" }, task.error_type)], pre(task.error_message)),
    cluster.findings("Why it was tried again", retries, "warn"),
    output || null,
  ];
}

export default { title: "Tasks", render: ({ id, query }) => (id ? detail(id) : list(query)) };
