-- GET /api/articles/{slug}
-- An article.
-- @optional-token
-- @cache on
-- @one
select show_article(article_id(:slug), :auth.sub) as article;
