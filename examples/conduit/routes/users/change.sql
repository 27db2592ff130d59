-- PUT /api/user
-- Changes the fields of the caller's account that `user` has.
-- @one
-- @token user.token
select change_account(:auth.sub, :body.user) as user;
