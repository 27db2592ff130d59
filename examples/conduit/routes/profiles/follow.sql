-- POST /api/profiles/{username}/follow
-- Follows a user.
-- @one
select set_following(:auth.sub, user_id(:username), true) as profile;
