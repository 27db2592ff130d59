// The usual recipe: Express, with Redis in front of Postgres and a timeout on Redis.
// Arguments: the port, and the menu's SQL.
const express = require("express");
const Redis = require("ioredis");
const { Pool } = require("pg");

const [port, sql] = process.argv.slice(2);
const menu = { name: "menu", text: `with r as (${sql}) select (select row_to_json(r.*)::text from r) as json` };
const postgres = new Pool({ connectionString: process.env.DATABASE_URL, max: 16 });
const redis = new Redis(process.env.REDIS_URL, { commandTimeout: 500, enableOfflineQueue: false });
redis.on("error", () => {});

const app = express().disable("etag").disable("x-powered-by");
app.get("/v1/kitchens/:id/menu", async (request, response) => {
  const key = `express:${request.params.id}`;
  let json = await redis.get(key).catch(() => null);
  if (json === null) {
    json = (await postgres.query({ ...menu, values: [request.params.id] })).rows[0].json;
    redis.set(key, json, "EX", 300).catch(() => {});
  }
  response.type("json").send(json);
});
app.listen(port, "127.0.0.1");
