-- Give back the budget of a request that was charged but could not be answered. Its rates stay spent and its
-- evidence stays, as its pass was run. Attempts that share a receipt get it back only when all have failed.
-- KEYS[1]: its account. ARGV: its rows, its receipt's name or '', its hour, and whether it was a retry.
local key, rows, name, hour = KEYS[1], tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
if not redis.call('HGET', key, 'revoked') then return end
local receipt, receipts = find_receipt(key, name)
if receipt then
  local attempts
  attempts, hour = add_attempts(receipts, name, receipt, -1)
  if attempts ~= 0 then return end
  redis.call('HDEL', receipts, name)
elseif ARGV[4] == '1' then
  return
end
local counted = {queries = rows, requests = 1, [month_field(hour)] = rows, [hour_field(hour)] = rows}
for field, count in pairs(counted) do
  -- The operator may have reset the counts in between.
  redis.call('HSET', key, field, whole(math.max(0, (redis.call('HGET', key, field) or 0) - count)))
end
note_change(key)
