// An app whose one page runs twenty different statements.
const { larder } = require("larder-middleware");
const express = require("express");
const { Pool } = require("pg");

const pool = new Pool({ connectionString: process.env.DATABASE_URL });
const app = express().use(larder());
app.get("/twenty/:id", async (request, response) => {
  const rows = [];
  for (let item = 0; item < 20; item++) {
    const sql = `select name as name_${item} from menu_items where id = $1`;
    rows.push(...(await pool.query(sql, [request.params.id * 100 + item])).rows);
  }
  response.json(rows);
});
app.listen(process.env.PORT, "127.0.0.1");
