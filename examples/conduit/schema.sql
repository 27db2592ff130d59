-- Conduit, the blogging API of the RealWorld project.

create extension pgcrypto;

create table users (
  id bigint generated always as identity primary key,
  username text not null unique,
  email text not null,
  password_hash text not null,
  bio text,
  image text
);
create unique index users_email_key on users (lower(email));

create table follows (
  follower_id bigint references users on delete cascade,
  followed_id bigint references users on delete cascade,
  primary key (follower_id, followed_id)
);

create table articles (
  id bigint generated always as identity primary key,
  slug text not null unique,
  author_id bigint not null references users on delete cascade,
  title text not null,
  description text not null,
  body text not null,
  created_at timestamptz not null default now(),
  updated_at timestamptz not null default now()
);
create index on articles (author_id);

create table article_tags (
  article_id bigint references articles on delete cascade,
  tag text,
  primary key (article_id, tag)
);
create index on article_tags (tag);

create table favorites (
  article_id bigint references articles on delete cascade,
  user_id bigint references users on delete cascade,
  primary key (article_id, user_id)
);
create index on favorites (user_id);

create table comments (
  id bigint generated always as identity primary key,
  article_id bigint not null references articles on delete cascade,
  author_id bigint not null references users on delete cascade,
  body text not null,
  created_at timestamptz not null default now()
);
create index on comments (article_id);

-- Errors

-- It never returns. It is STABLE and has a result, so that a cached read can use it in COALESCE.
create function refuse(status int, field text, complaint text) returns bigint language plpgsql stable as $$
begin
  raise '% %.', field, complaint
    using errcode = 'PT' || status, detail = json_build_object('errors', json_build_object(field, array[complaint]));
end $$;

create function filled(field text, value text) returns text language plpgsql stable as $$
begin
  if coalesce(btrim(value), '') = '' then
    perform refuse(422, field, 'can''t be blank');
  end if;
  return value;
end $$;

-- The field of `changes`, or `old` if it is left out. A JSON null clears it.
create function changed(changes jsonb, field text, old text) returns text language sql immutable
return case when changes ? field then changes ->> field else old end;

create function user_id(name text) returns bigint language sql stable
return coalesce((select id from users where username = name), refuse(404, 'profile', 'not found'));

create function article_id(wanted text) returns bigint language sql stable
return coalesce((select id from articles where slug = wanted), refuse(404, 'article', 'not found'));

create function own_article_id(wanted text, caller bigint) returns bigint language sql stable
return coalesce(
  (select id from articles where slug = wanted and author_id = caller),
  case when article_id(wanted) is not null then refuse(403, 'article', 'forbidden') end);

-- What clients see. `viewer` is null for a caller with no token.

create type account as (email text, username text, bio text, image text, token json);
create type profile as (username text, bio text, image text, following boolean);
create type summary as (
  slug text, title text, description text, "tagList" text[], "createdAt" timestamptz, "updatedAt" timestamptz,
  favorited boolean, "favoritesCount" bigint, author profile);
create type article as (
  slug text, title text, description text, "tagList" text[], "createdAt" timestamptz, "updatedAt" timestamptz,
  favorited boolean, "favoritesCount" bigint, author profile, body text);
create type comment as (id bigint, "createdAt" timestamptz, "updatedAt" timestamptz, body text, author profile);

-- `@token` in the route puts a token where the claims stand, or the caller's own where there are none.
create function show_account(wanted bigint, claims json default null) returns account language sql stable as $$
  select email, username, bio, image, claims from users where id = wanted
$$;

create function show_profile(wanted bigint, viewer bigint) returns profile language sql stable as $$
  select username, bio, image, exists (select from follows where follower_id = viewer and followed_id = wanted)
  from users where id = wanted
$$;

create function show_summary(wanted bigint, viewer bigint) returns summary language sql stable as $$
  select slug, title, description, array(select tag from article_tags where article_id = wanted order by tag),
    created_at, updated_at, exists (select from favorites where article_id = wanted and user_id = viewer),
    (select count(*) from favorites where article_id = wanted), show_profile(author_id, viewer)
  from articles where id = wanted
$$;

create function show_article(wanted bigint, viewer bigint) returns article language sql stable as $$
  select summary.*, body from articles, show_summary(wanted, viewer) as summary where id = wanted
$$;

create function show_comment(wanted bigint, viewer bigint) returns comment language sql stable as $$
  select id, created_at, created_at, body, show_profile(author_id, viewer) from comments where id = wanted
$$;

-- Writes. One statement cannot read what it has changed, so those that answer with the result are functions.

create function refuse_taken(index_name text) returns bigint language sql stable
return refuse(409, case index_name when 'users_email_key' then 'email' else 'username' end, 'has already been taken');

-- bcrypt reads only 72 bytes, so it is given a digest.
create function hashed(password text, salt text) returns text language sql stable
return crypt(encode(sha256(convert_to(filled('password', password), 'UTF8')), 'base64'), salt);

create function sign_up(name text, address text, password text) returns account language plpgsql as $$
declare
  made bigint;
  taken text;
begin
  insert into users (username, email, password_hash)
  values (filled('username', name), filled('email', address), hashed(password, gen_salt('bf', 10)))
  returning id into made;
  return show_account(made, json_build_object('sub', made::text));
exception when unique_violation then
  get stacked diagnostics taken = constraint_name;
  perform refuse_taken(taken);
end $$;

create function log_in(address text, password text) returns account language plpgsql as $$
declare
  known users;
begin
  perform filled('email', address);
  select * into known from users where lower(email) = lower(address);
  -- An unknown address takes as long as a wrong password.
  if hashed(password, coalesce(known.password_hash, gen_salt('bf', 10))) is distinct from known.password_hash then
    perform refuse(401, 'credentials', 'invalid');
  end if;
  return show_account(known.id, json_build_object('sub', known.id::text));
end $$;

create function change_account(caller bigint, changes jsonb) returns account language plpgsql as $$
declare
  taken text;
begin
  update users set
    username = filled('username', changed(changes, 'username', username)),
    email = filled('email', changed(changes, 'email', email)),
    bio = nullif(changed(changes, 'bio', bio), ''),
    image = nullif(changed(changes, 'image', image), ''),
    password_hash = case when changes ? 'password' then hashed(changes ->> 'password', gen_salt('bf', 10)) else password_hash end
  where id = caller;
  if not found then
    perform refuse(404, 'user', 'not found');
  end if;
  return show_account(caller);
exception when unique_violation then
  get stacked diagnostics taken = constraint_name;
  perform refuse_taken(taken);
end $$;

create function set_following(caller bigint, followed bigint, follows_now boolean) returns profile language sql as $$
  insert into follows select caller, followed where follows_now on conflict do nothing;
  delete from follows where follower_id = caller and followed_id = followed and not follows_now;
  select show_profile(followed, caller);
$$;

create function set_favorite(caller bigint, wanted bigint, is_favorite boolean) returns article language sql as $$
  insert into favorites select wanted, caller where is_favorite on conflict do nothing;
  delete from favorites where article_id = wanted and user_id = caller and not is_favorite;
  select show_article(wanted, caller);
$$;

create function set_tags(wanted bigint, tags text[]) returns void language sql as $$
  delete from article_tags where article_id = wanted;
  insert into article_tags select distinct wanted, filled('tagList', tag) from unnest(tags) as tag;
$$;

create function publish(caller bigint, title text, description text, body text, tags text[]) returns article
language plpgsql as $$
declare
  made bigint;
  words text := btrim(left(regexp_replace(lower(filled('title', title)), '\W+', '-', 'g'), 60), '-');
begin
  insert into articles (slug, author_id, title, description, body)
  values (
    concat_ws('-', nullif(words, ''), encode(gen_random_bytes(4), 'hex')), caller, title,
    filled('description', description), filled('body', body))
  returning id into made;
  perform set_tags(made, tags);
  return show_article(made, caller);
end $$;

create function revise(caller bigint, wanted bigint, changes jsonb) returns article language plpgsql as $$
begin
  update articles set
    title = filled('title', changed(changes, 'title', title)),
    description = filled('description', changed(changes, 'description', description)),
    body = filled('body', changed(changes, 'body', body)),
    updated_at = now()
  where id = wanted;
  if jsonb_typeof(changes -> 'tagList') = 'array' then
    perform set_tags(wanted, array(select jsonb_array_elements_text(changes -> 'tagList')));
  elsif changes ? 'tagList' then
    perform refuse(422, 'tagList', 'must be an array');
  end if;
  return show_article(wanted, caller);
end $$;

create function delete_comment(caller bigint, article bigint, wanted bigint) returns void language plpgsql as $$
declare
  author bigint;
begin
  delete from comments where id = wanted and article_id = article returning author_id into author;
  if not found then
    perform refuse(404, 'comment', 'not found');
  elsif author <> caller then
    perform refuse(403, 'comment', 'forbidden');
  end if;
end $$;
