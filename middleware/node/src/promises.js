"use strict";

// Batching and shared promises give one request the results of a statement that ran in another's context.
// So a request inherits the statements of whoever settles a promise that it made or awaits.

const { promiseHooks } = require("node:v8");
const { context } = require("./request.js");

/** @typedef {import("./request.js").Request} Request */

const OWNER = Symbol("larder.owner");
const OTHERS = Symbol("larder.others");
const SETTLER = Symbol("larder.settler");
/** @typedef {Promise<unknown> & { [OWNER]?: Request, [OTHERS]?: Set<Request>, [SETTLER]?: Request | null }} Followed */

/** Whether the promise that settles next is being given a connection, which holds no result. */
let isHandingOver = false;

function noteHandOver() {
  isHandingOver = true;
}

function followPromises() {
  promiseHooks.createHook({
    /** @param {Followed} promise @param {Followed | undefined} parent */
    init(promise, parent) {
      isHandingOver = false;
      const request = context.getStore();
      if (!request) return;
      promise[OWNER] = request;
      if (!parent || parent[OWNER] === request) return;
      if (parent[SETTLER] !== undefined) request.inherit(parent[SETTLER] ?? undefined);
      else (parent[OTHERS] ??= new Set()).add(request);
    },
    /** @param {Followed} promise */
    settled(promise) {
      const settler = isHandingOver ? undefined : context.getStore();
      isHandingOver = false;
      promise[SETTLER] = settler ?? null;
      promise[OWNER]?.inherit(settler);
      promise[OTHERS]?.forEach((request) => request.inherit(settler));
      promise[OTHERS]?.clear();
    },
  });
}

module.exports = { followPromises, noteHandOver };
