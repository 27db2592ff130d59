"use strict";

// Puts the report into the response at the last moment before its head is sent.

const { context } = require("./request.js");

/**
 * @param {import("./request.js").Request} request
 * @param {import("node:http").ServerResponse} response
 */
function reportAtTheEnd(request, response) {
  const patched = /** @type {any} */ (response);
  const { writeHead } = patched;
  let isSending = false;

  // It only stores the head, and statements can still run between it and `end`.
  patched.writeHead = function (/** @type {number} */ status, /** @type {any[]} */ ...rest) {
    if (isSending) return writeHead.call(this, status, ...rest);
    response.statusCode = status;
    if (typeof rest[0] === "string") response.statusMessage = rest[0];
    const headers = rest.find((argument) => typeof argument === "object") ?? {};
    if (Array.isArray(headers)) {
      const flat = Array.isArray(headers[0]) ? headers.flat() : headers;
      for (let at = 0; at < flat.length; at += 2) response.removeHeader(flat[at]);
      for (let at = 0; at < flat.length; at += 2) response.appendHeader(flat[at], flat[at + 1]);
    } else {
      for (const [name, value] of Object.entries(headers)) response.setHeader(name, value);
    }
    return this;
  };

  for (const method of ["write", "flushHeaders", "end"]) {
    const original = patched[method];
    patched[method] = function (/** @type {unknown[]} */ ...given) {
      if (!isSending && !response.headersSent) {
        isSending = true;
        if (method !== "end") request.lose("its body is streamed");
        // A callback that another request has called runs in that one's context.
        request.inherit(context.getStore());
        response.setHeader(...request.report());
      }
      return original.apply(this, given);
    };
  }
}

module.exports = { reportAtTheEnd };
