-- GET /api/tags
-- The hundred commonest tags.
-- @public
-- @one
select array(select tag from article_tags group by tag order by count(*) desc, tag limit 100) as tags;
