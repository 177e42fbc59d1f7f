// Chooses the page that the URL names, and renders it again and again while it is in view.

import { get, href } from "./lib/api.js";
import { h, patch } from "./lib/dom.js";
import { empty } from "./lib/parts.js";

// Any other file in pages/ is a library's.
const CLUSTER_PAGES = "overview jobs tasks timeline actors groups memory nodes".split(" ");
const REFRESH_MS = 2000;
const LONGEST_PAUSE_MS = 30000;
// A page that is slow to answer is asked less often, which bounds what it costs the cluster.
const REST_PER_WORK = 20;

const $ = (selector) => document.querySelector(selector);
const pages = new Map();
let timer;
let turn = 0;
let shownPlace;
let paused = false;

function currentRoute() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, ...rest] = path.split("/");
  const id = rest.length ? decodeURIComponent(rest.join("/")) : undefined;
  return { name: name || "overview", id, query: Object.fromEntries(new URLSearchParams(search)) };
}

async function refresh() {
  clearTimeout(timer);
  const [ownTurn, began] = [++turn, performance.now()];
  let page, content, trouble;
  try {
    const route = currentRoute();
    page = pages.get(route.name);
    showPlace(route, page);
    content = page ? await page.render(route) : empty("There is no such page");
  } catch (error) {
    trouble = error;
  }
  if (ownTurn !== turn) return;
  $("#trouble").hidden = !trouble;
  $("#trouble").textContent = trouble?.message ?? "";
  $("main").classList.toggle("stale", Boolean(trouble));
  $("main").ariaBusy = "false";
  if (!trouble) patch($("main"), content);
  const rest = trouble
    ? 0
    : Math.min(REST_PER_WORK * (performance.now() - began), LONGEST_PAUSE_MS);
  timer = setTimeout(refreshIfWatched, Math.max(page?.refreshMs ?? REFRESH_MS, rest));
}

function refreshIfWatched() {
  if (!paused && !document.hidden) refresh();
}

function showPlace({ name, id }, page) {
  if (shownPlace === `${name}/${id}`) return;
  shownPlace = `${name}/${id}`;
  const title = page?.title ?? "Not found";
  document.title = `${title} · skate`;
  const trail = [h("a", { href: href(name) }, title), h("span", { class: "crumb" }, id)];
  patch($("h1"), id === undefined ? title : trail);
  for (const item of document.querySelectorAll("nav a")) {
    item.ariaCurrent = item.dataset.page === name ? "page" : null;
  }
  $("main").replaceChildren();
  $("main").ariaBusy = "true";
  scrollTo(0, 0);
}

async function loadPage(name) {
  try {
    return (await import(`./pages/${name}.js`)).default;
  } catch (error) {
    return { title: name, render: () => Promise.reject(error) };
  }
}

function showMenu(libraries) {
  const item = (name) => h("a", { href: href(name), "data-page": name }, pages.get(name).title);
  patch($("nav"), [
    CLUSTER_PAGES.map(item),
    libraries.length > 0 && h("h2", {}, "Libraries"),
    libraries.map(item),
  ]);
}

function setTheme(theme) {
  document.documentElement.style.colorScheme = localStorage.theme = theme;
}

$("#theme").onclick = () => {
  const isDark = localStorage.theme
    ? localStorage.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  setTheme(isDark ? "light" : "dark");
  refresh();
};

$("#live").onclick = ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Paused" : "Live";
  target.classList.toggle("paused", paused);
  refreshIfWatched();
};

if (localStorage.theme) setTheme(localStorage.theme);
const names = await get("api/pages");
await Promise.all(names.map(async (name) => pages.set(name, await loadPage(name))));
showMenu(names.filter((name) => !CLUSTER_PAGES.includes(name)));
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refreshIfWatched);
refresh();
