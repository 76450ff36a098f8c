-- Charge one request, or refuse it at no cost. Key, rate, budget and receipt are settled in one atomic step.
-- KEYS: the account; the receipt, if the request has an idempotency key.
-- ARGV: rows; the default rate, burst and budget (-1 is off); the query's digest; a receipt's lifetime.
-- Returns: verdict, queries before this request, queries now, budget, tokens left, rate, burst.
local account = redis.call('HMGET', KEYS[1], 'revoked', 'queries', 'tokens', 'stamp', 'rate', 'burst', 'budget', 'requests')
if account[1] ~= '0' then return {'unauthorized'} end

local rows, queries = tonumber(ARGV[1]), tonumber(account[2])
local rate, burst = tonumber(account[5] or ARGV[2]), tonumber(account[6] or ARGV[3])
local budget = tonumber(account[7] or ARGV[4])

-- A token bucket on Redis's clock, which all replicas share.
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local tokens = burst
if rate > 0 and account[3] then
  tokens = math.min(burst, account[3] + math.max(0, now - account[4]) * rate)
end

local start = queries
local function reply(verdict)
  return {verdict, start, queries, budget, math.floor(tokens), tostring(rate), burst}
end

local receipt = KEYS[2] and redis.call('GET', KEYS[2])
if receipt then
  local digest, before = string.match(receipt, '(%S+) (%d+)')
  if digest ~= ARGV[5] then return reply('conflict') end
  start = tonumber(before)
end
if rate > 0 and rows > burst then return reply('too-large') end
if not receipt and budget >= 0 and queries + rows > budget then return reply('budget') end
if rate > 0 then
  -- Retries draw on the rate too: they cost no budget, but they do cost a forward pass.
  if rows > tokens then
    redis.call('HINCRBY', KEYS[1], 'throttled', 1)
    return reply('throttled')
  end
  tokens = tokens - rows
  redis.call('HSET', KEYS[1], 'tokens', string.format('%.6f', tokens), 'stamp', string.format('%.6f', now))
end
if not receipt then
  queries = queries + rows
  redis.call('HSET', KEYS[1], 'queries', string.format('%d', queries), 'requests', string.format('%d', account[8] + 1))
  if KEYS[2] then redis.call('SET', KEYS[2], string.format('%s %d', ARGV[5], start), 'EX', ARGV[6]) end
end
return reply('ok')
