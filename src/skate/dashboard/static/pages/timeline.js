import { get, href, link } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { lanes } from "../lib/lanes.js";
import { card, choices, empty } from "../lib/parts.js";

const LIMITS = [1000, 10000, 100000];

export default {
  title: "Timeline",
  refreshMs: 5000,
  async render({ query }) {
    const { job } = query;
    const limit = Number(query.limit ?? LIMITS[1]);
    const timeline = await get("api/view/timeline", { job, limit });
    if (!timeline.lanes.length)
      return empty("No task has run yet", "Each worker gets a lane here.");
    const choice = (count) => ({
      text: number(count),
      href: href("timeline", null, { job, limit: count }),
      chosen: count === limit,
    });
    const trace = `api/v0/tasks/timeline?${new URLSearchParams(job && { job_id: job })}`;
    return card(
      [
        job ? `Latest tasks of job ${job}` : "Latest tasks",
        job && link("All jobs", "timeline"),
        h("a", { href: trace, download: "timeline.json" }, "Download for Perfetto"),
        choices(LIMITS.map(choice)),
      ],
      lanes(timeline),
    );
  },
};
