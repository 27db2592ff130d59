-- GET /v1/kitchens/{id}/menu
-- A kitchen's menu.
-- @public
-- @one
-- @max-age 30
select k.id, k.name, k.cuisine,
       (select coalesce(json_agg(i order by i.id), '[]')
        from (select id, name, description, price_cents, available
              from menu_items where kitchen_id = k.id) i) as items
from kitchens k
where k.id = :id;
