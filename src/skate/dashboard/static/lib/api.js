// Reading from the server, and links between pages. URLs are relative, so a proxy may add a prefix.

import { h } from "./dom.js";

function withQuery(path, query = {}) {
  const pairs = Array.isArray(query) ? query : Object.entries(query);
  const search = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
  return search.size ? `${path}?${search}` : path;
}

/** Resolves to the reply's JSON or text. Rejects with an error whose message is for the reader. */
export async function get(path, query) {
  const reply = await fetch(withQuery(path, query)).catch(() => {
    throw new Error("The head does not answer. Trying again.");
  });
  if (reply.status === 401) throw new Error("Signed out. For a new link, run: skate dashboard");
  if (!reply.ok) throw new Error(await reply.text());
  return reply.headers.get("content-type").includes("json") ? reply.json() : reply.text();
}

/** The state API's rows whose keys have these values, and how many there are before the limit. */
export async function select(resource, filters = {}, limit = 1000) {
  const query = [["limit", limit]];
  for (const [key, value] of Object.entries(filters)) {
    if (value)
      query.push(["filter_keys", key], ["filter_predicates", "="], ["filter_values", value]);
  }
  return get(`api/view/rows/${resource}`, query);
}

export function published(library, prefix) {
  return get(`api/published/${library}`, { prefix });
}

export function href(page, id, query) {
  return withQuery(id == null ? `#/${page}` : `#/${page}/${encodeURIComponent(id)}`, query);
}

export function link(text, page, id, query) {
  return h("a", { href: href(page, id, query) }, text);
}
