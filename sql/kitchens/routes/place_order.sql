-- POST /v1/orders
-- Places an order at today's prices. `items` is a list of {"item_id", "quantity"}.
-- Repeating a `request_id` returns the first order, so a retry is safe.
-- @one
-- @status 201
select id, kitchen_id, request_id, placed_at, total_cents, items
from place_order(:auth.sub, :request_id, :kitchen_id, :items);
