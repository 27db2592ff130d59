-- PUT /api/articles/{slug}
-- Changes the fields of the caller's article that `article` has.
-- @one
select revise(:auth.sub, own_article_id(:slug, :auth.sub), :body.article) as article;
