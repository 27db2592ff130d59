// Asks for status.json every second, and shows it.

import { drawChart, takeHistory } from "./chart.js";
import { clock, element, find, update } from "./dom.js";

/**
 * As `Report` in status/mod.rs gives them.
 * @typedef {Record<string, number>} Counts
 * @typedef {{ is_failure: boolean, what: string, cause: string, affected: string, action: string, since: number }} Trouble
 * @typedef {{ what: string, cause: string, since: number, until: number }} Past
 * @typedef {{ address: string, role: string, state: string, since: number, last_error: string | null, last_error_at: number }} Shard
 * @typedef {{ method: string, path: string, caching: string, dependencies: string[], requests: Counts, misses: Counts }} Route
 * @typedef {{ version: string, now: number, started: number, troubles: Trouble[], past_troubles: Past[], feed_lag_seconds: number,
 *   redis_loss_load_ratio: number, shards: Shard[], routes: Route[], history: [number, number[]][] }} Report
 */

/** @type {Record<string, string>} */
const STATES = { closed: "in use (closed)", open: "skipped (open)", half_open: "being tried (half-open)" };

/** The server's time at its last answer, and this computer's. */
let last = { server: Date.now() / 1000, local: Date.now(), hasFigures: false };

/** @param {number} seconds */
function length(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** @param {string} text */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : part));

/** @param {string[]} texts */
const lines = (texts) => texts.map((text) => element("div", {}, ...withCode(text)));

/**
 * @param {string} selector
 * @param {(Node | string)[][][]} rows
 */
function fill(selector, rows) {
  const labels = [...find(selector).querySelectorAll("th")].map((heading) => heading.textContent?.trim() ?? "");
  const cell = (/** @type {(Node | string)[]} */ children, /** @type {number} */ at) => element("td", { "data-label": labels[at] }, ...children);
  const line = (/** @type {Element[]} */ cells) => element("tr", { "data-key": cells[0].textContent ?? "" }, ...cells);
  update(find(`${selector} tbody`), rows.map((row) => line(row.map(cell))));
}

/**
 * It is the live region, so it holds no figure and no time.
 * @param {string} tone
 * @param {string} text
 */
function summarise(tone, text) {
  const summary = find("#summary");
  if (summary.className !== tone) summary.className = tone;
  if (summary.textContent !== text) summary.textContent = text;
}

/** @param {Report} report */
function showTroubles({ troubles, past_troubles, now }) {
  if (troubles.length === 0) summarise("hit", "Serving normally.");
  else summarise(troubles[0].is_failure ? "error" : "bypass", troubles.map(({ what }) => `${what}.`).join(" "));
  const card = (/** @type {Trouble} */ { is_failure, what, cause, affected, action, since }) => {
    const facts = { Since: `${clock(since)}, for ${length(now - since)}`, Cause: cause, "Who is affected": affected, "What to do": action };
    const pairs = Object.entries(facts).flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, ...withCode(text))]);
    return element("section", { class: is_failure ? "error" : "bypass", "data-key": what }, element("h2", {}, what), element("dl", {}, ...pairs));
  };
  update(find("#troubles"), troubles.map(card));
  find("#earlier").hidden = past_troubles.length === 0;
  fill("#past", past_troubles.map(({ what, cause, since, until }) => [[`${clock(since)} to ${clock(until)}`], [what], [cause]]));
}

/** @param {Shard} shard */
function shardRow({ address, role, state, since, last_error, last_error_at }) {
  const error = state === "closed" ? `none; the last was at ${clock(last_error_at)}` : last_error;
  return [lines([address, role]), [STATES[state]], [clock(since)], [last_error && error ? error : "none"]];
}

/** @param {Route} route */
function routeRow({ method, path, caching, dependencies, requests, misses }) {
  const { hit = 0, miss = 0, bypass = 0, stale = 0, none = 0, error = 0 } = requests;
  const cached = hit + miss + bypass + stale;
  const byTable = Object.entries(misses).sort((a, b) => b[1] - a[1]).map(([table, count]) => `${table} ${count.toLocaleString()}`);
  return [
    [`${method} ${path}`],
    [(cached + none + error).toLocaleString()],
    [error.toLocaleString()],
    [cached ? `${((100 * hit) / cached).toFixed(1)}%` : "–"],
    [...lines([caching]), element("div", { class: "dim" }, ...lines(dependencies))],
    lines(byTable.length ? byTable : ["–"]),
  ];
}

/** @param {Report} report */
function show(report) {
  last = { server: report.now, local: Date.now(), hasFigures: true };
  update(find("#version"), [`${report.version}, started ${clock(report.started)}`]);
  update(find("#lag"), [`${Math.round(report.feed_lag_seconds * 1000).toLocaleString()} ms`]);
  update(find("#loss"), [`${Math.round(report.redis_loss_load_ratio * 100)}%`]);
  showTroubles(report);
  takeHistory(report.now, report.history);
  fill("#shards", report.shards.length ? report.shards.map(shardRow) : [[["none is configured; only memory is used"]]]);
  fill("#routes", report.routes.map(routeRow));
}

async function refresh() {
  const report = await fetch("status.json", { signal: AbortSignal.timeout(3000) }).then((response) => response.json()).catch(() => null);
  if (report) show(report);
  else summarise("error", "This instance does not answer.");
  const age = (Date.now() - last.local) / 1000;
  find("#old").hidden = report || !last.hasFigures;
  update(find("#old"), [`All that follows is old. It is from ${clock(last.server)}, ${length(age)} ago.`]);
  find("main").classList.toggle("old", !report);
  drawChart(last.server + age, Boolean(report));
  setTimeout(refresh, 1000);
}

refresh();
