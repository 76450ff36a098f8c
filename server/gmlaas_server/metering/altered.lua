-- Add altered answers to keys' counts. A request with a receipt counts once, however often it is retried.
-- KEYS: each request's account. ARGV: for each request, its altered rows and its receipt's name, or ''.
-- Returns for each the rows that were added.
local COUNTED = ' counted'

local function is_first(key, name)
  for _, receipts in ipairs({key .. ':receipts', key .. ':receipts:older'}) do
    local receipt = redis.call('HGET', receipts, name)
    if receipt then
      if string.sub(receipt, -#COUNTED) == COUNTED then return false end
      redis.call('HSET', receipts, name, receipt .. COUNTED)
      break
    end
  end
  return true
end

local added = {}
for i, key in ipairs(KEYS) do
  local rows, name = ARGV[2 * i - 1], ARGV[2 * i]
  added[i] = 0
  -- A store that has come back empty no longer knows the key.
  if redis.call('HGET', key, 'revoked') and (name == '' or is_first(key, name)) then
    redis.call('HINCRBY', key, 'altered', rows)
    added[i] = tonumber(rows)
  end
end
return added
