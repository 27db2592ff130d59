-- DELETE /api/profiles/{username}/follow
-- Stops following a user.
-- @one
select set_following(:auth.sub, user_id(:username), false) as profile;
