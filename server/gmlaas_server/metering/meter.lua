-- Charge requests, or refuse them at no cost. Key, rate, budget, evidence and receipt are one atomic step.
-- KEYS: each request's account.
-- ARGV: the default rate, burst and budget (-1 is off); for how long and how many receipts are kept; and the burst
-- that the server was given, which also holds for a key with its own rate (-1 for none). Then for each request: its
-- rows, negative for a trial that charges nothing; its receipt's name and its query's digest; its evidence; its
-- records. The last three may be empty.
-- Returns for each: verdict, rate, queries before it, queries now, budget, tokens left, burst, whether
-- the key was flagged, how far its records reached, and whether it is a retry.
local time = redis.call('TIME') -- Redis's clock is the one that all replicas share
local now = time[1] + time[2] / 1e6
local stamp = string.format('%s.%06d', time[1], tonumber(time[2]))

-- Receipts are kept in two generations, so that a key's latest are always there and the rest are bounded.
local function find_receipt(key, name)
  return redis.call('HGET', key .. ':receipts', name) or redis.call('HGET', key .. ':receipts:older', name)
end

local function keep_receipt(key, name, receipt)
  local receipts = key .. ':receipts'
  redis.call('HSET', receipts, name, receipt)
  redis.call('EXPIRE', receipts, ARGV[4])
  if redis.call('HLEN', receipts) >= tonumber(ARGV[5]) then
    redis.call('UNLINK', receipts .. ':older') -- unlike RENAME, it frees them in the background
    redis.call('RENAME', receipts, receipts .. ':older')
  end
end

local function charge(key, rows, trial, retry, evidence, shelving)
  local account = redis.call('HMGET', key, 'revoked', 'queries', 'tokens', 'stamp', 'rate', 'burst', 'budget', 'requests')
  if account[1] ~= '0' then return {'unauthorized', '-1'} end
  local queries, requests = tonumber(account[2]), tonumber(account[8])
  local rate_text = account[5] or ARGV[1]
  local rate, burst, budget = tonumber(rate_text), tonumber(account[6] or ARGV[2]), tonumber(account[7] or ARGV[3])
  if rate > 0 and tonumber(ARGV[6]) > 0 then burst = tonumber(ARGV[6]) end

  local tokens = burst
  if rate > 0 and account[3] then
    tokens = math.min(burst, account[3] + math.max(0, now - account[4]) * rate)
  end

  local start, flagged, marks, retried = queries, 0, '', 0
  local function reply(verdict)
    return {verdict, rate_text, start, queries, budget, math.floor(tokens), burst, flagged, marks, retried}
  end

  local name, digest = string.match(retry, '(%S+) (%S+)')
  local receipt = name and find_receipt(key, name)
  if receipt then
    local first_digest, before, was_flagged, reached = string.match(receipt, '(%S+) (%d+) (%d) (%S*)')
    if first_digest ~= digest then return reply('conflict') end
    start, flagged, marks, retried = tonumber(before), tonumber(was_flagged), reached, 1
  end
  if rate > 0 and rows > burst then return reply('too-large') end
  if not receipt and budget >= 0 and queries + rows > budget then return reply('budget') end
  -- Retries draw on the rate too: they cost no budget, but they do cost a forward pass.
  local refusal = rate > 0 and rows > tokens and 'throttled'
  if not refusal and not receipt and evidence ~= '' then
    local slow_tokens, slow_rate
    flagged, refusal, slow_tokens, slow_rate = judge(key, evidence, rows, now, trial)
    if refusal == 'throttled' then tokens, rate_text, burst = slow_tokens, slow_rate, rows end
  end
  if refusal == 'throttled' then redis.call('HINCRBY', key, 'throttled', 1) end
  if refusal or trial then return reply(refusal or 'ok') end

  if not receipt then queries, requests = queries + rows, requests + 1 end
  local changes = {'queries', string.format('%d', queries), 'requests', string.format('%d', requests)}
  if rate > 0 then
    tokens = tokens - rows
    changes[5], changes[6], changes[7], changes[8] = 'tokens', string.format('%.6f', tokens), 'stamp', stamp
  end
  redis.call('HSET', key, unpack(changes))
  if not receipt then
    if shelving ~= '' then marks = shelve(key, shelving) end
    if name then keep_receipt(key, name, string.format('%s %d %d %s', digest, start, flagged, marks)) end
  end
  return reply('ok')
end

local replies = {}
for i, key in ipairs(KEYS) do
  local at = 3 + 4 * i
  local rows = tonumber(ARGV[at])
  replies[i] = charge(key, math.abs(rows), rows < 0, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3])
end
return replies
