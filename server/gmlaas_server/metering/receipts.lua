-- A receipt lets a request with an idempotency key be sent again for free. It holds the query's digest, the key's
-- count, standing and marks when it was charged, the hour of that charge, and how many attempts have not failed.
-- Receipts are kept in two generations, so that a key's latest are always there and the rest are bounded.

-- Returns the receipt and the hash that holds it.
local function find_receipt(key, name)
  local receipts = key .. ':receipts'
  local receipt = redis.call('HGET', receipts, name)
  if receipt then return receipt, receipts end
  receipts = receipts .. ':older'
  return redis.call('HGET', receipts, name), receipts
end

-- Returns the attempts and the hour, or nothing for a receipt of an older release, which holds neither.
local function add_attempts(receipts, name, receipt, change)
  local answer, hour, attempts = string.match(receipt, '^(%S+ %d+ %d %S*) (%d+) (%d+)$')
  if not answer then return nil end
  attempts = tonumber(attempts) + change
  redis.call('HSET', receipts, name, string.format('%s %s %d', answer, hour, attempts))
  return attempts, tonumber(hour)
end

