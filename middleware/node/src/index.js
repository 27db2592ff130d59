"use strict";

const { AsyncResource } = require("node:async_hooks");
const { createHash, timingSafeEqual } = require("node:crypto");
const { subscribe } = require("node:diagnostics_channel");
const { watchDriver } = require("./driver.js");
const { followPromises } = require("./promises.js");
const { Request, context, now } = require("./request.js");
const { reportAtTheEnd } = require("./response.js");

/**
 * When each request really arrived, in case other middleware has run SQL for it before this one.
 * @type {WeakMap<object, number>}
 */
const arrivals = new WeakMap();
subscribe("http.server.request.start", (message) => {
  const { request } = /** @type {{ request: import("node:http").IncomingMessage }} */ (message);
  if (request.headers["larder-report"]) arrivals.set(request, now());
});

// As soon as this is loaded, so that no connection is made unseen.
watchDriver();

/** Until Larder has sent its first request, no request is followed at all. */
let isBehindLarder = false;

/** @param {string} text */
const digest = (text) => createHash("sha256").update(text).digest();

/** @type {typeof import("./index.js").larder} */
function larder({ key = process.env.LARDER_UPSTREAM_KEY } = {}) {
  const expected = key?.trim() ? digest(key.trim()) : undefined;
  return (incoming, response, next) => {
    // Mounted twice.
    if (context.getStore()?.response === response) return next();
    const given = incoming.headers["larder-report"];
    const isReported = typeof given === "string" && expected !== undefined && timingSafeEqual(digest(given), expected);
    if (given !== undefined) delete incoming.headers["larder-report"];
    if (isReported && !isBehindLarder) {
      isBehindLarder = true;
      followPromises();
    }
    if (!isBehindLarder) return next();

    const request = new Request(isReported, arrivals.get(incoming) ?? now(), response);
    response.once("close", () => request.end());
    if (isReported) reportAtTheEnd(request, response);
    context.run(request, () => {
      // Otherwise a listener for the request's body would run in the context of its socket.
      incoming.emit = AsyncResource.bind(incoming.emit, "larder", incoming);
      next();
    });
  };
}

module.exports = { larder };
