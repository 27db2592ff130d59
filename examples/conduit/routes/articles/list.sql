-- GET /api/articles
-- Articles, newest first.
-- @optional-token
-- @cache on
-- @one
-- @param tag = null
-- @param author = null
-- @param favorited = null
-- @param limit = 20
-- @param offset = 0
with found as (
  select id from articles
  where (:tag::text is null or id in (select article_id from article_tags where tag = :tag))
    and (:author::text is null or author_id = (select id from users where username = :author))
    and (:favorited::text is null or id in (
      select article_id from favorites join users on users.id = user_id where username = :favorited))
)
select
  array(select show_summary(id, :auth.sub) from (select id from found order by id desc limit least(:limit, 100) offset :offset) as page) as articles,
  (select count(*) from found) as "articlesCount";
