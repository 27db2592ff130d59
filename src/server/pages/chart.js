// Requests a second by outcome, on a time axis. A stretch with no figures is drawn as a gap.

import { clock, element, find, update } from "./dom.js";

/** In the order of the server's history. */
const OUTCOMES = { hit: "HIT", miss: "MISS", bypass: "BYPASS", stale: "STALE", none: "uncached", error: "5xx" };
const [SHORTEST, LONGEST] = [60, 900];

/** @typedef {{ from: number, to: number, rates: number[] }} Bar */

/** @type {Bar[]} Those of an earlier process stay, so that a restart shows. */
let bars = [];

/**
 * @param {number} now
 * @param {[number, number[]][]} history Milliseconds before `now`, and the totals then.
 */
export function takeHistory(now, history) {
  const fresh = history.slice(1).map(([age, totals], index) => {
    const [earlierAge, earlier] = history[index];
    const [from, to] = [now - earlierAge / 1000, now - age / 1000];
    return { from, to, rates: totals.map((total, kind) => (total - earlier[kind]) / (to - from)) };
  });
  bars = [...bars.filter((bar) => bar.to < (fresh[0]?.from ?? now) + 0.5 && bar.to > now - LONGEST), ...fresh];
}

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/**
 * @param {number} now
 * @param {boolean} isCurrent
 */
export function drawChart(now, isCurrent) {
  const span = Math.min(LONGEST, Math.max(SHORTEST, now - (bars[0]?.from ?? now)));
  const shown = bars.filter((bar) => bar.to > now - span);
  const top = Math.max(1, ...shown.map((bar) => sum(bar.rates)));
  const x = (/** @type {number} */ time) => Math.max(0, 100 * (1 - (now - time) / span));
  const y = (/** @type {number[]} */ rates) => 100 - (100 * sum(rates)) / top;

  const areas = Object.keys(OUTCOMES).map((name, kind) => {
    const box = (/** @type {Bar} */ { from, to, rates }) =>
      `M${x(from)} ${y(rates.slice(0, kind))}H${x(to)}V${y(rates.slice(0, kind + 1))}H${x(from)}Z`;
    return element("path", { class: name, d: shown.filter((bar) => bar.rates[kind] > 0).map(box).join("") });
  });
  const gaps = [now - span, ...shown.map((bar) => bar.to)]
    .map((from, index) => [from, shown[index]?.from ?? now])
    .filter(([from, to]) => to - from > 2)
    .map(([from, to]) => element("rect", { class: "gap", x: x(from), width: x(to) - x(from), height: 100 }));
  update(find("#chart"), [...areas, ...gaps]);
  update(find("#top"), [`up to ${Math.round(top).toLocaleString()}`]);
  update(find("#axis"), [1, 0.5, 0].map((share) => element("span", {}, clock(now - span * share))));

  const latest = isCurrent ? shown.at(-1)?.rates : undefined;
  const keys = Object.entries(OUTCOMES).map(([name, label], kind) =>
    element("span", { class: name }, `${label} ${latest ? Math.round(latest[kind]).toLocaleString() : "–"}`));
  update(find("#legend"), [...keys, element("span", { class: "gap" }, "no figures")]);
}
