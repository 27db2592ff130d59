import type { IncomingMessage, ServerResponse } from "node:http";

export interface Options {
  /** The secret that Larder sends. The default is `LARDER_UPSTREAM_KEY`. */
  key?: string;
}

export type Middleware = (request: IncomingMessage, response: ServerResponse, next: () => void) => void;

/** Middleware for Express or plain `http`. It must come before any that runs SQL. */
export function larder(options?: Options): Middleware;
