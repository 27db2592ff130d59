-- GET /api/articles/{slug}/comments
-- An article's comments, oldest first.
-- @optional-token
-- @cache on
-- @one
select array(select show_comment(id, :auth.sub) from comments where article_id = found order by id) as comments
from article_id(:slug) as found;
