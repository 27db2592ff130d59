-- DELETE /api/articles/{slug}/comments/{id}
-- Deletes the caller's comment.
-- @status 204
select delete_comment(:auth.sub, article_id(:slug), :id);
