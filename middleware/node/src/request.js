"use strict";

// What one request has run, and whose statements it has had the results of.

const { AsyncLocalStorage } = require("node:async_hooks");
const { deflateSync } = require("node:zlib");

const MOST_RUNS = 5000;
/** What proxies between the app and Larder usually let through. */
const LARGEST_HEADER = 32 * 1024;

/** @type {AsyncLocalStorage<Request | undefined>} */
const context = new AsyncLocalStorage();

let ticks = 0;
/** A clock that only orders events. */
const now = () => ++ticks;

/** @typedef {{ database: string, role: string }} Login */
/** @typedef {{ sql: string, values: (string | null)[], login: Login }} Run */

class Request {
  /**
   * @param {boolean} isReported Whether it came with Larder's key. Otherwise its statements are only counted.
   * @param {number} arrived
   * @param {object} [response]
   */
  constructor(isReported, arrived, response) {
    this.isReported = isReported;
    this.arrived = arrived;
    this.response = response;
    this.hasEnded = false;
    /** When it, or one of its statements, last ended. */
    this.lastActive = 0;
    this.firstStatement = Infinity;
    this.running = 0;
    /** @type {Run[]} */
    this.runs = [];
    /** @type {string | undefined} */
    this.lost = undefined;
    /** @type {string | undefined} The host, port and database of its first statement. */
    this.server = undefined;
    /** @type {Set<Request>} */
    this.sources = new Set();
  }

  end() {
    this.hasEnded = true;
    this.lastActive = now();
    this.response = undefined;
  }

  /** @param {string} reason */
  lose(reason) {
    this.lost ??= reason;
  }

  beginStatement() {
    this.running += 1;
    this.firstStatement = Math.min(this.firstStatement, now());
  }

  endStatement() {
    this.running -= 1;
    this.lastActive = now();
  }

  /** @param {Run} run */
  record(run) {
    if (this.runs.length < MOST_RUNS) this.runs.push(run);
    else this.lose("too many statements");
  }

  /**
   * Notes that it may have the results of another request's statements. What that one had finished with
   * before this one arrived is the app's own cache.
   * @param {Request | undefined} source
   */
  inherit(source) {
    if (source && source !== this && !this.hasEnded && source.wasActiveSince(this.arrived)) this.sources.add(source);
  }

  /** @param {number} moment */
  wasActiveSince(moment) {
    return !this.hasEnded || this.running > 0 || this.lastActive > moment;
  }

  /** @returns {[string, string]} The header that reports it. */
  report() {
    const all = new Set([/** @type {Request} */ (this)]);
    for (const request of all) request.sources.forEach((source) => all.add(source));
    const runs = [...all].flatMap((request) => request.runs);
    const login = runs[0]?.login ?? { database: "", role: "" };
    let lost = unknown.wasActiveSince(this.arrived) ? "a statement ran with no known request" : undefined;
    for (const request of all) {
      lost ??= request.lost;
      if (request.firstStatement < this.arrived) lost ??= "it shares a statement that may be older than it";
      if (request.firstStatement < Infinity && !request.isReported) lost ??= "it shares a statement of a request with no key";
    }
    if (runs.some((run) => run.login.database !== login.database)) lost ??= "it uses a second database";
    if (lost) return ["Larder-Lost", lost];

    /** @type {Map<string, (string | null)[][]>} */
    const bySql = new Map();
    for (const { sql, values } of runs) (bySql.get(sql) ?? bySql.set(sql, []).get(sql))?.push(values);
    const role = runs.every((run) => run.login.role === login.role) ? login.role : "";
    const statements = [...bySql].map(([sql, values]) => ({ sql, values }));
    const text = deflateSync(JSON.stringify({ database: login.database, role, statements })).toString("base64");
    return text.length > LARGEST_HEADER ? ["Larder-Lost", "the report is too large"] : ["Larder-Reads", text];
  }
}

/** Stands for whoever ran the statements that belong to no request under way. Any request may have asked for them. */
const unknown = new Request(false, 0);
unknown.hasEnded = true;

module.exports = { Request, context, now, unknown };
