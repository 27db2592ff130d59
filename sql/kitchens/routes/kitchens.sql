-- GET /v1/kitchens
-- Kitchens by id, at most 100 at a time. For the next page, pass the last id as `after`.
-- @public
-- @param after = 0
-- @param limit = 20
select id, name, cuisine, district
from kitchens
where id > :after
order by id
limit least(:limit::page_size, 100);
