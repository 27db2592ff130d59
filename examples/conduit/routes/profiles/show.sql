-- GET /api/profiles/{username}
-- A profile.
-- @optional-token
-- @cache on
-- @one
select show_profile(user_id(:username), :auth.sub) as profile;
