-- PATCH /v1/kitchens/{id}/menu/{item_id}
-- The kitchen's owner changes an item's price or availability.
-- @one
-- @param price_cents = null
-- @param available = null
select id, name, description, price_cents, available
from change_menu_item(:auth.sub, :id, :item_id, :price_cents, :available);
