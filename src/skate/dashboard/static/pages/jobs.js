import { get, link, select } from "../lib/api.js";
import * as cluster from "../lib/cluster.js";
import { h } from "../lib/dom.js";
import { clock, duration } from "../lib/format.js";
import { liveLog } from "../lib/log.js";
import { badge, card, facts, pre, progress, table } from "../lib/parts.js";
import { actorTable } from "../lib/rows.js";

const STATES = ["RUNNING", "PENDING", "SUCCEEDED", "FAILED", "STOPPED"];

const idOf = (job) => job.submission_id ?? job.job_id;
const runTime = (job) => cluster.elapsed(job.start_time, job.end_time);

function firstAndLast(text) {
  return [...new Set([text.split("\n")[0], cluster.lastLine(text)])].join("\n");
}

async function list(query) {
  const [jobs, counts] = await Promise.all([get("api/jobs/"), get("api/view/task-counts")]);
  const countsOfJob = Map.groupBy(counts, (count) => count.job_id);
  const tasks = ({ job_id }) =>
    countsOfJob.has(job_id) && progress(cluster.tally(countsOfJob.get(job_id)));
  const rows = jobs
    .filter((job) => !query.state || job.status === query.state)
    .sort((a, b) => b.start_time - a.start_time);
  const columns = [
    { title: "Job", cell: (job) => cluster.idLink("jobs", idOf(job)), sort: idOf },
    cluster.stateColumn("status"),
    {
      title: "Command",
      cell: (job) => h("code", { title: job.entrypoint }, job.entrypoint),
      wide: true,
    },
    { title: "Tasks", cell: tasks },
    cluster.valueColumn("Started", (job) => cluster.seconds(job.start_time), clock),
    cluster.valueColumn("Duration", runTime, duration),
  ];
  const options = {
    search: (job) => `${job.submission_id} ${job.job_id} ${job.entrypoint}`,
    empty: jobs.length
      ? "No such jobs"
      : "No jobs yet. To start one: skate job submit -- python program.py",
  };
  return card(["Jobs", cluster.stateChoices("jobs", query, STATES)], table(rows, columns, options));
}

async function detail(id) {
  const path = `api/jobs/${encodeURIComponent(id)}`;
  const job = await get(path);
  const [counts, actors] = job.job_id
    ? await Promise.all([
        get("api/view/task-counts", { job: job.job_id }),
        select("actors", { job_id: job.job_id }),
      ])
    : [[], { total: 0 }];
  const output = job.submission_id
    ? liveLog(`api/jobs/${encodeURIComponent(job.submission_id)}/logs/tail`)
    : h(
        "p",
        { class: "empty" },
        "This driver was not submitted, so its output is where it was started.",
      );
  const timeline = link("Timeline", "timeline", null, { job: job.job_id });
  return [
    card(
      ["Job", badge(job.status)],
      job.entrypoint && pre(job.entrypoint),
      facts({
        Submission: job.submission_id,
        Driver: job.job_id,
        Node: cluster.idLink("nodes", job.driver_node_id),
        Started: clock(cluster.seconds(job.start_time)),
        Duration: duration(runTime(job)),
        "Exit code": job.driver_exit_code,
        Metadata: cluster.tags(job.metadata),
      }),
    ),
    job.status === "PENDING" &&
      cluster.findings("Why it waits", await get("api/view/explanation", { id })),
    job.status === "FAILED" &&
      cluster.findings("Why it failed", [firstAndLast(job.message)], "bad"),
    counts.length > 0 &&
      card(["Tasks", timeline], cluster.functionTable(counts, { job: job.job_id })),
    card("Output", output),
    actors.total > 0 && card("Actors", actorTable(actors, 10)),
  ];
}

export default { title: "Jobs", render: ({ id, query }) => (id ? detail(id) : list(query)) };
