-- POST /api/articles
-- Publishes an article.
-- @one
-- @status 201
-- @param body.article.tagList = {}
select publish(
  :auth.sub, :body.article.title, :body.article.description, :body.article.body, :body.article.tagList
) as article;
