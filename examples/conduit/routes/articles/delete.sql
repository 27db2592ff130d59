-- DELETE /api/articles/{slug}
-- Deletes the caller's article.
-- @status 204
with own as materialized (select own_article_id(:slug, :auth.sub) as id),
  gone as (delete from articles where id = (table own))
table own;
