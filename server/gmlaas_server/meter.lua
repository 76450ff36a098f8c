-- Charge requests, or refuse them at no cost. Key, rate, budget and receipt are settled in one atomic step.
-- ARGV: the default rate, burst and budget (-1 is off) and a receipt's lifetime; then for each request its
-- rows and, if it has an idempotency key, its query's digest (else an empty string).
-- KEYS: for each request its account, then its receipt if it has a digest.
-- Returns for each: verdict, queries before it, queries now, budget, tokens left, rate, burst.
local time = redis.call('TIME') -- Redis's clock is the one that all replicas share
local now = time[1] + time[2] / 1e6

local function charge(key, rows, receipt_key, digest)
  local account = redis.call('HMGET', key, 'revoked', 'queries', 'tokens', 'stamp', 'rate', 'burst', 'budget', 'requests')
  if account[1] ~= '0' then return {'unauthorized'} end
  local queries, requests = tonumber(account[2]), tonumber(account[8])
  local rate, burst = tonumber(account[5] or ARGV[1]), tonumber(account[6] or ARGV[2])
  local budget = tonumber(account[7] or ARGV[3])

  local tokens = burst
  if rate > 0 and account[3] then
    tokens = math.min(burst, account[3] + math.max(0, now - account[4]) * rate)
  end

  local start = queries
  local function reply(verdict)
    return {verdict, start, queries, budget, math.floor(tokens), tostring(rate), burst}
  end

  local receipt = receipt_key and redis.call('GET', receipt_key)
  if receipt then
    local first_digest, before = string.match(receipt, '(%S+) (%d+)')
    if first_digest ~= digest then return reply('conflict') end
    start = tonumber(before)
  end
  if rate > 0 and rows > burst then return reply('too-large') end
  if not receipt and budget >= 0 and queries + rows > budget then return reply('budget') end
  if rate > 0 then
    -- Retries draw on the rate too: they cost no budget, but they do cost a forward pass.
    if rows > tokens then
      redis.call('HINCRBY', key, 'throttled', 1)
      return reply('throttled')
    end
    tokens = tokens - rows
    redis.call('HSET', key, 'tokens', string.format('%.6f', tokens), 'stamp', string.format('%.6f', now))
  end
  if not receipt then
    queries = queries + rows
    redis.call('HSET', key, 'queries', string.format('%d', queries), 'requests', string.format('%d', requests + 1))
    if receipt_key then redis.call('SET', receipt_key, string.format('%s %d', digest, start), 'EX', ARGV[4]) end
  end
  return reply('ok')
end

local replies, k = {}, 1
for i = 5, #ARGV, 2 do
  local receipt_key = ARGV[i + 1] ~= '' and KEYS[k + 1]
  replies[#replies + 1] = charge(KEYS[k], tonumber(ARGV[i]), receipt_key, ARGV[i + 1])
  k = k + (receipt_key and 2 or 1)
end
return replies
