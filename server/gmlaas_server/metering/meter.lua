-- Charge requests, or refuse them at no cost. Key, limits, evidence and receipt are one atomic step.
-- KEYS: each request's account, whose fields accounts.py describes.
-- ARGV: the server's terms, in which -1 is off. Then for each request: the line that `read_request` reads; its
-- receipt's name and its query's digest; its evidence; its records. The last three may be empty.
-- Returns for each the fields of receipt.py's Receipt.
local CLEAR, TRUSTED = 0, 2 -- a key's standing; between them is 1, flagged
local OTHERS_SECONDS = 10 -- a key is in use for so long after a request

local terms = {}
for name, value in string.gmatch(ARGV[1], '(%S+)=(%S+)') do terms[name] = tonumber(value) end
local stamp = string.format('%s.%06d', time[1], tonumber(time[2]))
local month, hour = month_field(this_hour), hour_field(this_hour)
local FIELDS = {
  'revoked', 'queries', 'requests', 'tokens', 'stamp', 'used', 'wanted', month, hour,
  'rate', 'burst', 'own_burst', 'budget', 'monthly', 'secret', 'expires', 'models', 'trusted',
}

local function read_account(key)
  local values, account = redis.call('HMGET', key, unpack(FIELDS)), {}
  for i, field in ipairs(FIELDS) do account[field] = values[i] end
  return account
end

local function read_request(at)
  local rows, work, trial, judged, model, secret = string.match(ARGV[at], '(%d+) (%d+) (%d) (%d) (%S*) (%S*)')
  local name, digest = string.match(ARGV[at + 1], '(%S+) (%S+)')
  return {
    rows = tonumber(rows), work = tonumber(work), trial = trial == '1', judged = judged == '1', model = model,
    secret = secret, name = name, digest = digest, evidence = ARGV[at + 2], shelving = ARGV[at + 3],
  }
end

-- Receipts are kept in two generations, so that a key's latest are always there and the rest are bounded.
local function find_receipt(key, name)
  return redis.call('HGET', key .. ':receipts', name) or redis.call('HGET', key .. ':receipts:older', name)
end

local function keep_receipt(key, name, receipt)
  local receipts = key .. ':receipts'
  redis.call('HSET', receipts, name, receipt)
  redis.call('EXPIRE', receipts, whole(terms.receipt_seconds))
  if redis.call('HLEN', receipts) >= terms.max_receipts then
    redis.call('UNLINK', receipts .. ':older') -- unlike RENAME, it frees them in the background
    redis.call('RENAME', receipts, receipts .. ':older')
  end
end

local function refilled(left, since, rate, burst)
  return left and math.min(burst, left + math.max(0, now - since) * rate) or burst
end

-- Why the key may not use the model at all, if so.
local function denial(account, request)
  if account.revoked ~= '0' or (account.secret or '') ~= request.secret then return 'unauthorized' end
  if account.expires and tonumber(account.expires) <= now then return 'expired' end
  local models = account.models and ',' .. account.models .. ','
  if models and not string.find(models, ',' .. request.model .. ',', 1, true) then return 'model' end
end

-- The limit on work keeps the server for the others, so it refuses nothing while no other key is in use.
-- Returns the seconds to wait, or else nothing and what would be left of the limit.
local function ask_work(key, work)
  local state = redis.call('HMGET', key, 'work', 'work_stamp')
  local left = refilled(state[1], state[2], terms.work_rate, terms.work_burst) - work
  if left >= 0 then return nil, left end
  local since = second - OTHERS_SECONDS
  local itself = tonumber(redis.call('ZSCORE', 'gmlaas:used', account_name(key)) or 0) >= since and 1 or 0
  if redis.call('ZCOUNT', 'gmlaas:used', whole(since), '+inf') > itself then return -left / terms.work_rate end
  return nil, 0
end

local function charge(key, request)
  local account, rows = read_account(key), request.rows
  local denied = denial(account, request)
  if denied then return {denied, '-1'} end

  local rate_text = account.rate or string.format('%.17g', terms.rate)
  local rate, burst = tonumber(rate_text), -1
  if rate > 0 then
    burst = tonumber(account.own_burst or (terms.set_burst > 0 and terms.set_burst) or account.burst or terms.burst)
  end
  local tokens = rate > 0 and refilled(account.tokens, account.stamp, rate, burst) or burst
  local budget, monthly = terms.budget, terms.monthly
  if account.budget then budget, monthly = tonumber(account.budget), tonumber(account.monthly or 0) end
  local queries, in_month = tonumber(account.queries), tonumber(account[month] or 0)
  local spent = monthly == 1 and math.min(queries, in_month) or queries -- `queries` is less after a reset

  local start, standing, marks, retried = queries, account.trusted and TRUSTED or CLEAR, '', 0
  local function reply(verdict, wait)
    return {
      verdict, rate_text, start, spent, budget, math.floor(tokens), burst, standing, marks, retried, monthly,
      this_hour, math.ceil(1000 * (wait or 0)),
    }
  end
  local function throttled(verdict, wait)
    redis.call('HINCRBY', key, 'throttled', 1)
    return reply(verdict, wait)
  end

  local receipt = request.name and find_receipt(key, request.name)
  if receipt then
    local first_digest, before, stood, reached = string.match(receipt, '(%S+) (%d+) (%d) (%S*)')
    if first_digest ~= request.digest then return reply('conflict') end
    start, standing, marks, retried = tonumber(before), tonumber(stood), reached, 1
  end
  if standing ~= TRUSTED and not request.judged then return reply('unjudged') end
  if rate > 0 and rows > burst then return reply('too-large') end
  if not receipt and budget >= 0 and spent + rows > budget then
    redis.call('HSET', key, 'wanted', whole(rows))
    note_change(key)
    return reply('budget')
  end

  -- Retries draw on the rates too: they cost no budget, but they do cost a forward pass.
  if rate > 0 and rows > tokens then return throttled('throttled', (rows - tokens) / rate) end
  local wait, work_left, take_total
  if request.work > 0 and terms.work_rate > 0 then
    wait, work_left = ask_work(key, request.work)
    if wait then return throttled('work', wait) end
  end
  if terms.total_rate > 0 then
    wait, take_total = ask_total(key, rows, terms.total_rate, terms.total_burst)
    if wait then return throttled('total', wait) end
  end
  local is_judged = not receipt and standing ~= TRUSTED
  if is_judged and request.evidence ~= '' then
    local refusal, slow_tokens, slow_rate
    standing, refusal, slow_tokens, slow_rate = judge(key, request.evidence, rows, now, request.trial)
    if standing ~= CLEAR then note_change(key) end
    if refusal == 'throttled' then
      tokens, rate_text, burst = slow_tokens, slow_rate, rows
      return throttled(refusal, (rows - tokens) / slow_rate)
    end
    if refusal then return reply(refusal) end
  end
  if request.trial then return reply('ok') end

  local changes = {'used', second}
  local function change(field, value) changes[#changes + 1], changes[#changes + 2] = field, value end
  if not receipt then
    spent = spent + rows
    change('queries', whole(queries + rows))
    change('requests', whole(account.requests + 1))
    change(month, whole(in_month + rows))
    change(hour, whole((account[hour] or 0) + rows))
    if not account[hour] then drop_old_hours(key) end
    if account.wanted then redis.call('HDEL', key, 'wanted') end
    if account.wanted or spent == budget then note_change(key) end
    if is_judged and request.shelving ~= '' then marks = shelve(key, request.shelving) end
    if request.name then
      keep_receipt(key, request.name, string.format('%s %d %d %s', request.digest, start, standing, marks))
    end
  end
  if rate > 0 then
    tokens = tokens - rows
    change('tokens', string.format('%.6f', tokens))
    change('stamp', stamp)
  end
  if work_left then
    change('work', string.format('%.6f', work_left))
    change('work_stamp', stamp)
  end
  if take_total then take_total() end
  if account.used ~= second then note_use(key) end
  redis.call('HSET', key, unpack(changes))
  return reply('ok')
end

local replies = {}
for i, key in ipairs(KEYS) do replies[i] = charge(key, read_request(4 * i - 2)) end
return replies
