-- Give back the budget of a request that was charged but could not be answered. Its rate stays spent, as its
-- pass was run. KEYS[1]: its account. ARGV: its rows, and its receipt's name or ''.
local key = KEYS[1]
local account = redis.call('HMGET', key, 'queries', 'requests')
if not account[1] then return end
-- The operator may have reset the counts in between.
local queries, requests = math.max(0, account[1] - ARGV[1]), math.max(0, account[2] - 1)
redis.call('HDEL', key .. ':receipts', ARGV[2])
redis.call('HDEL', key .. ':receipts:older', ARGV[2])
redis.call('HSET', key, 'queries', string.format('%d', queries), 'requests', string.format('%d', requests))
