-- POST /api/users/login
-- Gives a token for an email address and its password.
-- @public
-- @one
-- @token user.token
select log_in(:body.user.email, :body.user.password) as user;
