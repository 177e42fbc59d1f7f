// What pages are made of. A tone is one of good, busy, wait, warn, bad and idle.

import { h } from "./dom.js";
import { number } from "./format.js";

export { table } from "./table.js";

const TONES = {
  bad: /FAIL|ERROR|DEAD|UNHEALTHY|INFEASIBLE/,
  good: /FINISHED|SUCCE|ALIVE|HEALTHY|CREATED|TERMINATED|DONE/,
  warn: /LOST|RESTART|RESCHEDUL|RESUMABLE|PAUSED|DRAIN|STOPPING|DELETING|RETRY/,
  busy: /RUNNING|DEPLOYING|UPDATING|SCALING|STARTING|LAUNCHING/,
  wait: /PENDING|WAIT|SUBMITTED|UNREADY|PREPARED|QUEUED/,
};

export function toneOf(state) {
  const word = String(state).toUpperCase();
  return Object.keys(TONES).find((tone) => TONES[tone].test(word)) ?? "idle";
}

export function badge(text, tone = toneOf(text)) {
  return h("span", { class: `badge ${tone}` }, text);
}

/** The title may be a list: the text, and then what goes at the right. */
export function card(title, ...content) {
  const [text, ...aside] = [title].flat();
  const top = h("header", {}, h("h2", {}, text), h("div", {}, aside));
  return h(
    "section",
    { class: "card", "data-key": typeof text === "string" && text },
    top,
    content,
  );
}

export function empty(title, hint) {
  return h("div", { class: "empty" }, h("strong", {}, title), hint && h("p", {}, hint));
}

export function stats(items) {
  const tile = ({ label, value, hint, tone, href }) =>
    h(
      href ? "a" : "div",
      { class: `stat ${tone ?? ""}`, href },
      h("span", {}, label),
      h("strong", {}, value),
      h("small", {}, hint),
    );
  return h("div", { class: "stats" }, items.filter(Boolean).map(tile));
}

export function facts(values) {
  const rows = Object.entries(values).filter(([, v]) => v != null && v !== "" && v !== false);
  const row = ([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: "facts" }, rows.map(row));
}

/** Terminals' colour codes are left out. */
export function plain(text) {
  return text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
}

export function pre(text) {
  return h("pre", { tabindex: 0 }, plain(String(text ?? "")));
}

export function meter(used, total, label) {
  const fraction = total > 0 ? Math.min(used / total, 1) : 0;
  const fill = h("i", { class: "busy", style: { width: `${100 * fraction}%` } });
  return h("div", { class: "meter" }, h("span", {}, label), h("div", { class: "bar" }, fill));
}

/** One bar for counts by state. */
export function progress(counts) {
  const order = ["good", "bad", "warn", "busy", "wait", "idle"];
  const parts = Object.entries(counts)
    .filter(([, count]) => count > 0)
    .sort(([a], [b]) => order.indexOf(toneOf(a)) - order.indexOf(toneOf(b)));
  const total = parts.reduce((sum, [, count]) => sum + count, 0);
  const words = ([state, count]) => `${number(count)} ${state}`;
  const segment = (part) =>
    h("i", {
      class: toneOf(part[0]),
      title: words(part),
      style: { flexGrow: (100 * part[1]) / total },
    });
  const label = parts.map(words).join(", ");
  return h("div", { class: "bar progress", role: "img", "aria-label": label }, parts.map(segment));
}

/** Links of which one is chosen, each `{text, href, chosen}`. */
export function choices(items) {
  const item = ({ text, href, chosen }) => h("a", { href, "aria-current": chosen }, text);
  return h("div", { class: "choices" }, items.map(item));
}
