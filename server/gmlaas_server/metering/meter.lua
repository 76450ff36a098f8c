-- Charge requests, or refuse them at no cost. Key, limits, evidence and receipt are one atomic step.
-- KEYS: each request's account, whose fields accounts.py describes.
-- ARGV: the server's terms, in which -1 is off. Then for each request: a line that describes it; its receipt's name
-- and its query's digest; its evidence; its records. The last three may be empty.
-- Returns for each the fields of receipt.py's Receipt.
-- Redis runs this for every request, so it keeps to local variables: tables and patterns would double its cost.
local CLEAR, TRUSTED = 0, 2 -- a key's standing; between them is 1, flagged
local OTHERS_SECONDS = 10 -- a key is in use for so long after a request

local default_rate, default_burst, set_burst, default_budget, default_monthly, total_rate, total_burst, work_rate,
  work_burst, receipt_seconds, max_receipts = string.match(ARGV[1], string.rep('([^ ]+) ', 11))
local stamp = second .. '.' .. string.sub('00000' .. time[2], -6)
local month, hour = month_field(this_hour), hour_field(this_hour)

local function keep_receipt(key, name, receipt)
  local receipts = key .. ':receipts'
  redis.call('HSET', receipts, name, receipt)
  redis.call('EXPIRE', receipts, receipt_seconds)
  if redis.call('HLEN', receipts) >= tonumber(max_receipts) then
    redis.call('UNLINK', receipts .. ':older') -- unlike RENAME, it frees them in the background
    redis.call('RENAME', receipts, receipts .. ':older')
  end
end

local function refilled(left, since, rate, burst)
  return left and math.min(burst, left + math.max(0, now - since) * rate) or burst
end

-- The limit on work keeps the server for the others, so it refuses nothing while no other key is in use.
-- Returns the seconds to wait, or else nothing and what would be left of the limit.
local function ask_work(key, work)
  local state = redis.call('HMGET', key, 'work', 'work_stamp')
  local left = refilled(state[1], state[2], work_rate, tonumber(work_burst)) - work
  if left >= 0 then return nil, left end
  local since = second - OTHERS_SECONDS
  local itself = tonumber(redis.call('ZSCORE', 'gmlaas:used', account_name(key)) or 0) >= since and 1 or 0
  if redis.call('ZCOUNT', 'gmlaas:used', whole(since), '+inf') > itself then return -left / work_rate end
  return nil, 0
end

local function charge(key, line, retry, evidence, shelving)
  local rows_text, work, trial, judged, model, given_secret = string.match(line, '(%d+) (%d+) (.) (.) ([^ ]*) (.*)')
  local revoked, queries, requests, tokens, since, used, wanted, in_month, in_hour, rate_text, burst, own_burst,
    budget, monthly, secret, expires, models, trusted = unpack(redis.call(
      'HMGET', key, 'revoked', 'queries', 'requests', 'tokens', 'stamp', 'used', 'wanted', month, hour, 'rate', 'burst',
      'own_burst', 'budget', 'monthly', 'secret', 'expires', 'models', 'trusted'
    ))
  if revoked ~= '0' or (secret or '') ~= given_secret then return {'unauthorized', '-1'} end
  if expires and tonumber(expires) <= now then return {'expired', '-1'} end
  if models and not string.find(',' .. models .. ',', ',' .. model .. ',', 1, true) then return {'model', '-1'} end

  rate_text, queries, trial = rate_text or default_rate, tonumber(queries), trial == '1'
  local rows, rate = tonumber(rows_text), tonumber(rate_text)
  burst = rate > 0 and tonumber(own_burst or (set_burst ~= '-1' and set_burst) or burst or default_burst) or -1
  tokens = rate > 0 and refilled(tokens, since, rate, burst) or burst
  if not budget then budget, monthly = default_budget, default_monthly end
  budget, monthly, in_month = tonumber(budget), monthly == '1' and 1 or 0, tonumber(in_month or 0)
  local spent = monthly == 1 and math.min(queries, in_month) or queries -- `queries` is less after a reset

  local start, standing, marks, retried = queries, trusted and TRUSTED or CLEAR, '', 0
  local function reply(verdict, wait)
    if wait then redis.call('HINCRBY', key, 'throttled', 1) end
    return {
      verdict, rate_text, start, spent, budget, math.floor(tokens), burst, standing, marks, retried, monthly,
      this_hour, wait and math.ceil(1000 * wait),
    }
  end

  local name, digest = string.match(retry, '(%S+) (%S+)')
  local receipt, receipts
  if name then receipt, receipts = find_receipt(key, name) end
  if receipt then
    local first_digest, before, stood, reached = string.match(receipt, '(%S+) (%d+) (%d) (%S*)')
    if first_digest ~= digest then return reply('conflict') end
    start, standing, marks, retried = tonumber(before), tonumber(stood), reached, 1
  end
  if standing ~= TRUSTED and judged == '0' then return reply('unjudged') end
  if rate > 0 and rows > burst then return reply('too-large') end
  if not receipt and budget >= 0 and spent + rows > budget then
    if wanted ~= rows_text then
      redis.call('HSET', key, 'wanted', rows_text)
      note_change(key)
    end
    return reply('budget')
  end

  -- Retries draw on the rates too: they cost no budget, but they do cost a forward pass.
  if rate > 0 and rows > tokens then return reply('throttled', (rows - tokens) / rate) end
  local wait, work_left, take_total
  if work ~= '0' and work_rate ~= '-1' then
    wait, work_left = ask_work(key, tonumber(work))
    if wait then return reply('work', wait) end
  end
  if total_rate ~= '-1' then
    wait, take_total = ask_total(key, rows, tonumber(total_rate), tonumber(total_burst))
    if wait then return reply('total', wait) end
  end
  local is_judged = not receipt and standing ~= TRUSTED
  if is_judged and evidence ~= '' then
    local refusal, slow_tokens, slow_rate
    standing, refusal, slow_tokens, slow_rate = judge(key, evidence, rows, now, trial)
    if standing ~= CLEAR then note_change(key) end
    if refusal == 'throttled' then
      tokens, rate_text, burst = slow_tokens, slow_rate, rows
      return reply(refusal, (rows - tokens) / slow_rate)
    end
    if refusal then return reply(refusal) end
  end
  if trial then return reply('ok') end

  if rate > 0 then tokens = tokens - rows end
  -- With no rate, a stamp of 0 gives the key a full burst if it gets one.
  local tokens_text, tokens_stamp = rate > 0 and string.format('%.6f', tokens) or '0', rate > 0 and stamp or '0'
  if receipt then
    redis.call('HSET', key, 'tokens', tokens_text, 'stamp', tokens_stamp)
    add_attempts(receipts, name, receipt, 1)
  else
    spent = spent + rows
    redis.call(
      'HSET', key, 'tokens', tokens_text, 'stamp', tokens_stamp, 'queries', whole(queries + rows),
      'requests', whole(requests + 1), month, whole(in_month + rows), hour, whole((in_hour or 0) + rows)
    )
    if not in_hour then drop_old_hours(key) end
    if wanted then redis.call('HDEL', key, 'wanted') end
    if wanted or spent == budget then note_change(key) end
    if is_judged and shelving ~= '' then marks = shelve(key, shelving) end
    if name then
      keep_receipt(key, name, string.format('%s %d %d %s %d 1', digest, start, standing, marks, this_hour))
    end
  end
  if work_left then redis.call('HSET', key, 'work', string.format('%.6f', work_left), 'work_stamp', stamp) end
  if take_total then take_total() end
  if used ~= second then
    redis.call('HSET', key, 'used', second)
    note_use(key)
  end
  return reply('ok')
end

local replies = {}
for i, key in ipairs(KEYS) do replies[i] = charge(key, unpack(ARGV, 4 * i - 2, 4 * i + 1)) end
return replies
