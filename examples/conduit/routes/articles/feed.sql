-- GET /api/articles/feed
-- The articles of those whom the caller follows, newest first.
-- @cache on
-- @one
-- @param limit = 20
-- @param offset = 0
with found as (
  select id from articles join follows on followed_id = author_id where follower_id = :auth.sub
)
select
  array(select show_summary(id, :auth.sub) from (select id from found order by id desc limit least(:limit, 100) offset :offset) as page) as articles,
  (select count(*) from found) as "articlesCount";
