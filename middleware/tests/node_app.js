// An app that reads `items.v` in every way that can lose a statement. `/WAY/ID` answers with that row's value.

const { larder } = require("../node");
const http = require("node:http");
const { setTimeout: pause } = require("node:timers/promises");
const { PrismaPg } = require("@prisma/adapter-pg");
const DataLoader = require("dataloader");
const { eq } = require("drizzle-orm");
const { drizzle } = require("drizzle-orm/node-postgres");
const { integer, pgTable } = require("drizzle-orm/pg-core");
const express = require("express");
const pg = require("pg");
const Cursor = require("pg-cursor");
const { DataTypes, Sequelize } = require("sequelize");
const { PrismaClient } = require("./generated");

const url = process.env.DATABASE_URL;
const ONE = "select v from items where id = $1";
const pool = new pg.Pool({ connectionString: url, max: 3 });
const knex = require("knex")({ client: "pg", connection: url, pool: { min: 0, max: 3 } });
const sequelize = new Sequelize(url, { logging: false, pool: { max: 3 } });
const Item = sequelize.define("items", { v: DataTypes.INTEGER }, { timestamps: false });
const items = pgTable("items", { id: integer(), v: integer() });
const prisma = new PrismaClient({ adapter: new PrismaPg({ connectionString: url, max: 3 }) });
const [second, replica] = [process.env.SECOND_URL, process.env.REPLICA_URL].map((connectionString) => new pg.Pool({ connectionString }));
// As when a dependency has a version of its own.
Object.keys(require.cache).filter((file) => file.includes("/node_modules/pg/")).forEach((file) => delete require.cache[file]);
const ofAnotherCopy = new (require("pg").Pool)({ connectionString: url, max: 3 });

const first = ({ rows }) => rows[0].v;
const batches = new DataLoader(
  async (ids) => {
    const { rows } = await pool.query("select id, v from items where id = any($1)", [ids]);
    return ids.map((id) => rows.find((row) => row.id === id).v);
  },
  { cache: false, batchScheduleFn: (run) => setTimeout(run, 5) },
);

// Each reads all rows for whoever asks while it is under way.
const readAll = async () => (await pause(5), (await pool.query("select id, v from items")).rows);
const pick = (rows, id) => rows.find((row) => row.id === id).v;
let sharedPromise;
const waiters = [];

// Its timer belongs to no request.
const jobs = [];
setInterval(() => jobs.splice(0).forEach((job) => job()), 2);
let transaction;

const ways = {
  pool: (id) => pool.query(ONE, [id]).then(first),
  copy: async (id) => (await pool.query("select 1"), first(await ofAnotherCopy.query(ONE, [id]))),
  callback: (id) => new Promise((resolve) => pool.query(ONE, [id], (_, result) => resolve(first(result)))),
  client: async (id) => {
    const client = await pool.connect();
    await client.query("begin");
    const result = await client.query({ name: "one", text: ONE, values: [id] });
    await client.query("commit");
    client.release();
    return first(result);
  },
  knex: async (id) => (await knex("items").whereIn("id", [id, 0]).first()).v,
  sequelize: async (id) => (await Item.findByPk(id)).v,
  drizzle: async (id) => (await drizzle(pool).select().from(items).where(eq(items.id, id)))[0].v,
  prisma: async (id) => (await prisma.items.findUnique({ where: { id } })).v,
  batch: (id) => batches.load(id),
  shared: async (id) => pick(await (sharedPromise ??= readAll().finally(() => (sharedPromise = undefined))), id),
  waiters: (id) =>
    new Promise((resolve) => {
      if (waiters.push((rows) => resolve(pick(rows, id))) > 1) return;
      readAll().then((rows) => waiters.splice(0).forEach((waiter) => waiter(rows)));
    }),
  queue: (id) => new Promise((resolve) => jobs.push(() => resolve(ways.pool(id)))),
  transaction: async (id) => {
    transaction ??= await pool.connect().then(async (client) => (await client.query("begin"), client));
    return first(await transaction.query(ONE, [id]));
  },
  cursor: async (id) => {
    const client = await pool.connect();
    const rows = await client.query(new Cursor(ONE, [id])).read(2);
    client.release();
    return rows[0].v;
  },
  second: async (id) => (await second.query("select 1"), ways.pool(id)),
  replica: (id) => replica.query(ONE, [id]).then(first),
  counted: async (id) => (await pool.query("update items set grp = grp where id = $1", [id]), ways.pool(id)),
};

const app = express();
app.get("/early/:id", async (_request, _response, next) => (await pool.query("select 1"), next()));
app.use(larder());
app.get(["/early/:id", "/cookie/:id"], async (request, response) => {
  if (request.path.startsWith("/cookie")) response.cookie("csrf", "x");
  response.json(await ways.pool(request.params.id));
});
app.get("/stream/:id", async (request, response) => {
  response.write(" ");
  response.end(String(await ways.pool(request.params.id)));
});
app.get("/:way/:id", async (request, response) => response.json(await ways[request.params.way](Number(request.params.id))));

const report = larder();
const plain = async (request, response) => {
  response.writeHead(200, { "Content-Type": "application/json" });
  response.end(String(await ways.pool(request.url.split("/")[2])));
};
http
  .createServer((request, response) => (request.url.startsWith("/plain/") ? report(request, response, () => plain(request, response)) : app(request, response)))
  .listen(process.env.PORT, "127.0.0.1");
