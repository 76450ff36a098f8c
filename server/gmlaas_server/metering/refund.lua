-- Give back the budget of a request that was charged but could not be answered. Its rates stay spent and its
-- evidence stays, as its pass was run.
-- KEYS[1]: its account. ARGV: its rows, its receipt's name or '', and the hour of its charge.
local key, rows, hour = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[3])
local counted = {queries = rows, requests = 1, [month_field(hour)] = rows, [hour_field(hour)] = rows}
if not redis.call('HGET', key, 'revoked') then return end
for field, count in pairs(counted) do
  -- The operator may have reset the counts in between.
  redis.call('HSET', key, field, whole(math.max(0, (redis.call('HGET', key, field) or 0) - count)))
end
redis.call('HDEL', key .. ':receipts', ARGV[2])
redis.call('HDEL', key .. ':receipts:older', ARGV[2])
note_change(key)
