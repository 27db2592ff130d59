"use strict";

// Watches node-postgres, and so whatever is built on it.

const { AsyncResource } = require("node:async_hooks");
const Module = require("node:module");
const { dirname, join } = require("node:path");
const { noteHandOver } = require("./promises.js");
const { context, unknown } = require("./request.js");

/** @typedef {import("./request.js").Request} Request */

/**
 * @typedef {object} Session
 * @property {boolean} isReplica
 * @property {boolean} hasOtherRole
 * @property {boolean} isInTransaction
 * @property {boolean} wasInTransaction Before the statement that has just ended.
 * @property {Request} [opener] The request that began its transaction.
 */

/** @type {WeakMap<object, Session>} */
const sessions = new WeakMap();
const SETS_THE_ROLE = /^\s*(set\s+(session\s+|local\s+)?(role|session\s+authorization)\b|select\s+set_config\s*\(\s*'role')/i;

/** @type {WeakSet<object>} */
const watched = new WeakSet();

/** Patches every copy of the driver, whenever it is loaded: an ORM may bring its own. */
function watchDriver() {
  const prototype = /** @type {any} */ (Module.prototype);
  const { load } = prototype;
  prototype.load = function (/** @type {unknown[]} */ ...given) {
    const result = load.apply(this, given);
    watchCopy(this);
    return result;
  };
  Object.values(require.cache).forEach((loaded) => loaded && watchCopy(loaded));
}

/** @param {{ filename: string, exports: any }} loaded Any module. The driver may be installed under another name. */
function watchCopy({ filename, exports }) {
  if (!filename?.endsWith(join("lib", "index.js")) || !exports?.Connection || !exports.Client?.prototype?.escapeIdentifier) return;
  const { Client, Pool } = exports;
  if (watched.has(Client)) return;
  watched.add(Client);
  const { prepareValue } = require(join(dirname(filename), "utils.js"));
  watchConnecting(Client.prototype);
  watchQueries(Client.prototype, (value) => {
    const sent = prepareValue(value);
    return Buffer.isBuffer(sent) ? `\\x${sent.toString("hex")}` : sent;
  });
  watchPool(Object.getPrototypeOf(Pool.prototype));
  // A promise reads this of the value that it is resolved with. That is how any pool passes on a connection.
  Object.defineProperty(Client.prototype, "then", { get: noteHandOver, configurable: true });
}

/** @param {any} prototype */
function watchConnecting(prototype) {
  const { connect } = prototype;
  prototype.connect = function (/** @type {any} */ callback) {
    /** @type {Session} */
    const session = { isReplica: false, hasOtherRole: /role/i.test(this.connectionParameters.options ?? ""), isInTransaction: false, wasInTransaction: false };
    sessions.set(this, session);
    this.connection.on("parameterStatus", (/** @type {any} */ { parameterName, parameterValue }) => {
      if (parameterName === "in_hot_standby") session.isReplica = parameterValue === "on";
    });
    this.connection.on("readyForQuery", (/** @type {any} */ { status }) => {
      session.wasInTransaction = session.isInTransaction;
      session.isInTransaction = status !== "I";
    });
    // The socket outlives the request that happens to open it.
    const bound = callback && AsyncResource.bind(callback);
    return context.run(undefined, () => connect.call(this, bound));
  };
}

/** @param {any} prototype */
function watchPool(prototype) {
  if (watched.has(prototype)) return;
  watched.add(prototype);
  const { connect } = prototype;
  // A waiting callback would run in the context of the request that gives its connection back.
  prototype.connect = function (/** @type {any} */ callback) {
    return connect.call(this, callback && context.getStore() ? AsyncResource.bind(callback) : callback);
  };
}

/**
 * @param {any} prototype
 * @param {(value: unknown) => string | null} toText
 */
function watchQueries(prototype, toText) {
  const { query } = prototype;
  prototype.query = function (/** @type {any} */ config, /** @type {any} */ values, /** @type {any} */ callback) {
    if (config === null || config === undefined) return query.call(this, config);
    if (typeof values === "function") [values, callback] = [undefined, values];
    const current = context.getStore();
    const request = current && !current.hasEnded ? current : unknown;
    const session = sessions.get(this);
    const sql = typeof config === "string" ? config : config.text;
    if (session && SETS_THE_ROLE.test(sql ?? "")) session.hasOtherRole = true;

    request.beginStatement();
    if (typeof config.submit === "function") {
      request.lose("it uses a cursor, a stream or COPY");
      request.endStatement();
      return query.call(this, config, values, callback);
    }
    if (request.isReported) record(request, this, session, sql, () => (values ?? config.values ?? []).map(toText));

    let hasEnded = false;
    /** @param {boolean} gaveRows */
    const end = (gaveRows) => {
      if (hasEnded) return;
      hasEnded = true;
      request.endStatement();
      if (!session || !gaveRows) return;
      if (!session.wasInTransaction) session.opener = request;
      else if (session.opener !== request) request.lose("it is in a transaction that another request began");
    };
    callback ??= config.callback;
    // The driver writes its callback into the object, which its owner may use again.
    const own = typeof config === "string" ? config : { ...config, text: sql, values: config.values, name: config.name };
    /** @param {(error: unknown, result: unknown) => void} done */
    const send = (done) => {
      try {
        query.call(this, own, values, (/** @type {unknown} */ error, /** @type {unknown} */ result) => {
          end(!error);
          done(error, result);
        });
      } catch (error) {
        end(false);
        throw error;
      }
    };
    if (callback) return send(current ? AsyncResource.bind(callback) : callback);
    const result = new Promise((resolve, reject) => send((error, rows) => (error ? reject(error) : resolve(rows))));
    return result.catch((error) => {
      // As the driver does, so that the stack leads to the app's code.
      Error.captureStackTrace(error);
      throw error;
    });
  };
}

/**
 * @param {Request} request
 * @param {any} client
 * @param {Session | undefined} session
 * @param {unknown} sql
 * @param {() => (string | null)[]} values
 */
function record(request, client, session, sql, values) {
  if (!session) return request.lose("its connection was made before the middleware was loaded");
  if (session.isReplica) return request.lose("it reads a replica");
  if (typeof sql !== "string") return request.lose("it runs a statement by its name alone");
  const { database, user, host, port } = client;
  const server = `${host}:${port}/${database}`;
  if ((request.server ??= server) !== server) return request.lose("it uses a second database");
  try {
    request.record({ sql, values: values(), login: { database, role: session.hasOtherRole ? "" : user } });
  } catch {
    request.lose("a value cannot be written as text");
  }
}

module.exports = { watchDriver };
