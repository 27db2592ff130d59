-- DELETE /api/articles/{slug}/favorite
-- Takes that mark away.
-- @one
select set_favorite(:auth.sub, article_id(:slug), false) as article;
