-- POST /api/articles/{slug}/favorite
-- Marks an article as a favorite.
-- @one
select set_favorite(:auth.sub, article_id(:slug), true) as article;
