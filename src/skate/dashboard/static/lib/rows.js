// Tables of the state API's rows, which appear on their own page and on others.

import { href, link } from "./api.js";
import {
  elapsed,
  idLink,
  lastLine,
  seconds,
  stateColumn,
  valueColumn,
} from "./cluster.js";
import { h } from "./dom.js";
import { clock, duration } from "./format.js";
import { badge, table } from "./parts.js";

export function runTime(task) {
  return task.end_time_ms || task.state === "RUNNING"
    ? elapsed(task.start_time_ms, task.end_time_ms)
    : null;
}

function errorLink(text, page, id) {
  const line = lastLine(text);
  return (
    line && h("span", { class: "toned bad" }, h("a", { href: href(page, id), title: line }, line))
  );
}

/** Every actor dies in the end, so red is kept for those that were not meant to. */
export function actorBadge({ state, ended_on_purpose }) {
  return ended_on_purpose ? badge(state, "idle") : badge(state);
}

const nodeColumn = {
  title: "Node",
  cell: (row) => idLink("nodes", row.node_id),
  sort: (row) => row.node_id,
};

export function taskTable({ rows, total }, pageSize = 25) {
  const columns = [
    { title: "Task", cell: (row) => idLink("tasks", row.task_id) },
    { title: "Name", cell: (row) => row.name, sort: (row) => row.name },
    stateColumn(),
    nodeColumn,
    valueColumn("Attempt", (row) => row.attempt_number + 1),
    valueColumn("Started", (row) => seconds(row.start_time_ms), clock),
    valueColumn("Duration", runTime, duration),
    {
      title: "Error",
      cell: (row) => errorLink(row.error_message, "tasks", row.task_id),
      wide: true,
    },
  ];
  return table(rows, columns, { total, pageSize, empty: "No such tasks" });
}

export function actorTable({ rows, total }, pageSize = 25) {
  const columns = [
    { title: "Actor", cell: (row) => idLink("actors", row.actor_id) },
    {
      title: "Class",
      cell: (row) => link(row.class_name, "actors", row.actor_id),
      sort: (row) => row.class_name,
    },
    { ...stateColumn(), cell: actorBadge },
    { title: "Name", cell: (row) => row.name, sort: (row) => row.name, wide: true },
    nodeColumn,
    valueColumn("Restarts", (row) => row.num_restarts),
    { title: "Why it ended", cell: (row) => lastLine(row.death_cause), wide: true },
  ];
  const search = (row) => [row.actor_id, row.class_name, row.name].join(" ");
  return table(rows, columns, { total, pageSize, search, empty: "No such actors" });
}
