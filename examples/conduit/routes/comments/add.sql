-- POST /api/articles/{slug}/comments
-- Comments on an article.
-- @one
-- @status 201
insert into comments (article_id, author_id, body) values (article_id(:slug), :auth.sub, filled('body', :body.comment.body))
returning row(id, created_at, created_at, body, show_profile(author_id, author_id))::comment as comment;
