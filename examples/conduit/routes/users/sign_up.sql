-- POST /api/users
-- Makes an account, and a token for it.
-- @public
-- @one
-- @status 201
-- @token user.token
select sign_up(:body.user.username, :body.user.email, :body.user.password) as user;
