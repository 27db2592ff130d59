-- GET /api/user
-- The caller's account.
-- @cache on
-- @one
-- @token user.token
select show_account(id) as user from users where id = :auth.sub;
