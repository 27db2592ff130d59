-- GET /v1/me/orders/{id}
-- One of the caller's orders.
-- @one
select id, kitchen_id, request_id, placed_at, total_cents, items
from receipts
where id = :id and customer_id = :auth.sub;
