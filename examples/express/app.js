// The kitchens menu as a plain Express app. It has no cache code: Larder stands in front of it.

const express = require("express");
const jwt = require("jsonwebtoken");
const { larder } = require("larder-middleware");
const pg = require("pg");

pg.types.setTypeParser(pg.types.builtins.INT8, Number);
const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
pool.on("error", (error) => console.error(error.message));

const app = express();
app.use(larder());

const ITEM = "id, name, description, price_cents, available";

app.get("/v1/kitchens/:id/menu", async (request, response) => {
  const { id } = request.params;
  const [kitchen] = (await pool.query("select id, name, cuisine from kitchens where id = $1", [id])).rows;
  if (!kitchen) return response.status(404).json({ error: "There is no such kitchen." });
  const { rows: items } = await pool.query(`select ${ITEM} from menu_items where kitchen_id = $1 order by id`, [id]);
  response.json({ ...kitchen, items });
});

app.patch("/v1/kitchens/:id/menu/:item", express.json({ type: () => true }), async (request, response) => {
  const token = request.get("Authorization")?.replace(/^Bearer /, "");
  const { sub } = jwt.verify(token, process.env.LARDER_JWT_SECRET, { algorithms: ["HS256"] });
  const { price_cents, available } = request.body ?? {};
  const values = [sub, request.params.id, request.params.item, price_cents, available];
  response.json((await pool.query(`select ${ITEM} from change_menu_item($1, $2, $3, $4, $5)`, values)).rows[0]);
});

// The schema's functions raise PT403 and the like, and Postgres gives class 22 or 23 for a bad value.
app.use((error, _request, response, next) => {
  const raised = /^PT(\d{3})$/.exec(error.code)?.[1];
  if (error instanceof jwt.JsonWebTokenError) response.status(401).json({ error: error.message });
  else if (raised) response.status(Number(raised)).json({ error: error.message });
  else if (/^2[23]/.test(error.code)) response.status(400).json({ error: "A value is not valid." });
  else next(error);
});

app.listen(process.env.PORT ?? 3000, "127.0.0.1");
