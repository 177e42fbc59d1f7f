import { link, published } from "../lib/api.js";
import { ago, number, shortId } from "../lib/format.js";
import { badge, card, empty, facts, pre, stats, table } from "../lib/parts.js";

const running = (deployment) => deployment.replicas.filter((r) => r.state === "RUNNING").length;
const sum = (rows, value) => rows.reduce((total, row) => total + value(row), 0);

function deploymentsOf(app, load) {
  return Object.values(app.deployments).map((deployment) => {
    const row = load.find(([a, d]) => a === app.name && d === deployment.name) ?? [];
    const [, , requests = 0, ongoing = 0, queued = 0] = row;
    return { ...deployment, app: app.name, requests, ongoing, queued };
  });
}

function deploymentTable(rows) {
  const count = (title, key) => ({ title, cell: (d) => number(d[key]), numeric: true, sort: (d) => d[key] });
  return table(rows, [
    { title: "Deployment", cell: (d) => d.name },
    { title: "Application", cell: (d) => link(d.app, "serve", d.app) },
    { title: "Status", cell: (d) => badge(d.status) },
    { title: "Replicas", cell: (d) => `${running(d)} of ${d.target_num_replicas}`, numeric: true },
    count("Requests", "requests"),
    count("Unanswered", "ongoing"),
    count("Queued", "queued"),
  ], { empty: "No deployments" });
}

function application(app, load) {
  const deployments = deploymentsOf(app, load);
  const replicas = deployments.flatMap((d) => d.replicas.map((r) => ({ ...r, deployment: d })));
  return [
    card(app.name, facts({
      Status: badge(app.status),
      Route: app.route_prefix,
      Deployed: ago(app.last_deployed_time_s),
      "Import path": app.deployed_app_config?.import_path,
    }), ...(app.message ? [pre(app.message)] : [])),
    card("Deployments", deploymentTable(deployments)),
    card("Replicas", table(replicas, [
      { title: "Replica", cell: (r) => r.replica_id },
      { title: "Deployment", cell: (r) => r.deployment.name },
      { title: "State", cell: (r) => badge(r.state) },
      { title: "Version", cell: (r) => (r.version === r.deployment.target_version ? "latest" : "former") },
      { title: "Node", cell: (r) => (r.node_id ? link(shortId(r.node_id), "nodes", r.node_id) : "") },
      { title: "PID", cell: (r) => r.pid ?? "", numeric: true },
      { title: "Started", cell: (r) => ago(r.start_time_s) },
    ], { empty: "No replicas" })),
  ];
}

export default {
  title: "Serve",
  async render({ id }) {
    const { details, load = [] } = await published("serve");
    if (!details) return empty("Serve is not running", "Applications appear here after serve.run.");
    if (id !== undefined) {
      const app = Object.values(details.applications).find((app) => app.name === id);
      return app ? application(app, load) : empty("No such application", id);
    }
    const apps = Object.values(details.applications);
    const deployments = apps.flatMap((app) => deploymentsOf(app, load));
    const { host, port } = details.http_options;
    return [
      stats([
        { label: "Applications", value: number(apps.length) },
        { label: "Replicas", value: number(sum(deployments, running)) },
        { label: "Queued requests", value: number(sum(deployments, (d) => d.queued)) },
        { label: "Proxies", value: number(Object.keys(details.proxies).length), hint: `${host}:${port}` },
      ]),
      card("Applications", table(apps, [
        { title: "Name", cell: (app) => link(app.name, "serve", app.name) },
        { title: "Route", cell: (app) => app.route_prefix ?? "" },
        { title: "Status", cell: (app) => badge(app.status) },
        { title: "Deployed", cell: (app) => ago(app.last_deployed_time_s) },
      ], { empty: "No applications" })),
      card("Deployments", deploymentTable(deployments)),
      card("Proxies", table(Object.values(details.proxies), [
        { title: "Node", cell: (proxy) => link(shortId(proxy.node_id), "nodes", proxy.node_id) },
        { title: "Status", cell: (proxy) => badge(proxy.status) },
      ], { empty: "No proxies" })),
    ];
  },
};
