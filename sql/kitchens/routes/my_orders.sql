-- GET /v1/me/orders
-- The caller's orders, newest first, at most 100 at a time.
-- For the next page, pass the last id as `before`.
-- @param before = null
-- @param limit = 20
select id, kitchen_id, request_id, placed_at, total_cents, items
from receipts
where customer_id = :auth.sub and id < coalesce(:before, 9223372036854775807)
order by id desc
limit least(:limit::page_size, 100);
