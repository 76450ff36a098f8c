-- What defenses keep per key. The constants of evidence.py precede this in one script, and meter.lua follows.
-- A key's standing is: when it was flagged (or 0), until when a throttled key has used up its rate, how many items
-- have counted, a letter for each of the latest, the ordinary bet's wealth and the mean length of its runs, and the
-- strict bet's wealth. After a bar may follow how many unpaid nodes have counted, and the wealth of their bet.
local HISTORY = 256
local ITEM, PRINT, FEATURE = 7 + 6 * PRINTS, 6, 3 -- sizes in bytes

local function two_bytes(items, at)
  local low, high = string.byte(items, at, at + 1)
  return low + 256 * high
end

local function e_value(items, at) return math.exp(two_bytes(items, at) / STEPS + LOWEST) end

-- Where each item starts, the items' fingerprints, and which of those the key has sent before.
local function read_items(seen_key, items)
  local starts, prints, seen, at = {}, {}, {}, 0
  while at < #items do
    starts[#starts + 1] = at
    for from = at + 8, at + ITEM, PRINT do prints[#prints + 1] = string.sub(items, from, from + PRINT - 1) end
    at = at + ITEM + FEATURE * two_bytes(items, at + 2)
  end
  for i, found in ipairs(redis.call('SMISMEMBER', seen_key, unpack(prints))) do seen[prints[i]] = found == 1 end
  return starts, prints, seen
end

-- Remember an item's features. Returns whether it clearly has one that the key has never sent.
local function adds_feature(seen_key, items, at)
  local clear, faint = {}, {}
  for from = at + ITEM + 1, at + ITEM + FEATURE * two_bytes(items, at + 2), FEATURE do
    local list = string.byte(items, from + 2) == 1 and clear or faint
    list[#list + 1] = string.sub(items, from, from + 1)
  end
  local added = #clear > 0 and redis.call('SADD', seen_key, unpack(clear)) > 0
  if #faint > 0 then redis.call('SADD', seen_key, unpack(faint)) end
  return added
end

local function stake(n) return PATIENCE / ((n + PATIENCE - 1) * (n + PATIENCE)) end

-- Bet on each item that is no near copy of an earlier one, and on the edits of a key that has sent little that
-- looks real. By Ville's inequality, a wealth ever reaches w with probability at most 1 / w.
-- In the ordinary bet the n-th item also starts a new run, with a stake of its own. The stakes add up to 1, and no
-- past can push the wealth below the new one. The strict bet has one run, over the key's first items.
-- Unpaid nodes have an ordinary bet of their own, so that they are no cover for the targets.
-- Returns nothing if no item counts; else the standing from its third part on, and whether `is_enough` held.
local function bet(past, seen_key, items, is_enough)
  local n, history, wealth, run, strict = string.match(past, '(%d+) (%S*) ?(%S*) ?(%S*) ?(%S*)')
  wealth, run, strict = tonumber(wealth) or 0, tonumber(run) or 0, tonumber(strict) or (n == '0' and 1 or 0)
  local unpaid, unpaid_wealth = string.match(past, ' | (%d+) (%S+)')
  unpaid, unpaid_wealth = tonumber(unpaid) or 0, tonumber(unpaid_wealth) or 0
  local starts, prints, seen = read_items(seen_key, items)
  local _, real = string.gsub(history, '%-', '')
  local letters, fresh, flagged, counted = {}, {}, false, false
  for i, at in ipairs(starts) do
    local new, first = true, PRINTS * (i - 1) + 1
    for j = first, first + PRINTS - 1 do new = new and not seen[prints[j]] end
    for j = first, first + PRINTS - 1 do
      if not seen[prints[j]] then seen[prints[j]], fresh[#fresh + 1] = true, prints[j] end
    end
    local edit = real < ENOUGH_REAL and adds_feature(seen_key, items, at)
    counted = counted or new or edit
    if (new or edit) and string.byte(items, at + 1) >= UNPAID then
      unpaid = unpaid + 1
      unpaid_wealth = (unpaid_wealth + stake(unpaid)) * (new and e_value(items, at + 4) or EDIT_E)
      flagged = is_enough(unpaid_wealth, 0)
    elseif new or edit then
      local letter, e, strict_e = '+', EDIT_E, EDIT_E
      if new then letter, e, strict_e = string.sub(items, at + 1, at + 1), e_value(items, at + 4), e_value(items, at + 6) end
      n, letters[#letters + 1], real = n + 1, letter, real + (letter == '-' and 1 or 0)
      local staked = wealth + stake(n)
      wealth, run, strict = staked * e, run * wealth / staked + 1, n <= STRICT_ITEMS and strict * strict_e or 0
      flagged = is_enough(wealth, strict)
    end
    if flagged then break end
  end
  if flagged or (#fresh > 0 and redis.call('SCARD', seen_key) >= MEMORY) then redis.call('UNLINK', seen_key) end
  if not flagged and #fresh > 0 then redis.call('SADD', seen_key, unpack(fresh)) end
  if not counted then return end
  history = string.sub(history .. table.concat(letters), -HISTORY)
  local unpaid_bet = unpaid > 0 and string.format(' | %d %.17g', unpaid, unpaid_wealth) or ''
  return string.format('%d %s %.17g %.17g %.17g', n, history, wealth, run, strict) .. unpaid_bet, flagged
end

-- Note that a key is suspect, and return whether enough others are for the model to be under attack.
-- That is all that keys share. Their items are never compared, so none can frame another or learn what it asked.
local function under_attack(key, model, now)
  local suspects = 'gmlaas:model:' .. model .. ':suspects'
  redis.call('ZADD', suspects, string.format('%.6f', now), key)
  redis.call('ZREMRANGEBYRANK', suspects, 0, -SUSPECTS - 2)
  redis.call('EXPIRE', suspects, SUSPECT_SECONDS)
  return redis.call('ZCOUNT', suspects, string.format('%.6f', now - SUSPECT_SECONDS), '+inf') > SUSPECTS
end

-- Add a request's evidence. Returns whether the key is flagged (1 or 0) and, if the action refuses the request,
-- the verdict, with the tokens and the rate of a throttled key.
local function judge(key, evidence, rows, now, trial)
  local model, threshold, strict_threshold, action, rate, at = string.match(evidence, '^(%S+) (%S+) (%S+) (%S+) (%S+)\n()')
  local standing = redis.call('HGET', key .. ':standing', model) or '0 0 0 '
  local flagged_at, used_until, from = string.match(standing, '^(%S+) (%S+) ()')
  local past, flagged, changed, refusal, tokens = string.sub(standing, from), tonumber(flagged_at) > 0, false, nil, nil
  if not flagged and at <= #evidence then
    threshold, strict_threshold = tonumber(threshold), tonumber(strict_threshold)
    local function is_enough(wealth, strict)
      local caught = wealth >= threshold
      local suspect = strict_threshold > 0 and (caught or strict * strict >= strict_threshold)
      return (suspect and under_attack(key, model, now) and strict >= strict_threshold) or caught
    end
    changed, flagged = bet(past, key .. ':seen:' .. model, string.sub(evidence, at), is_enough)
    past = changed or past
    if flagged then flagged_at, used_until = now, now end
  end
  if flagged and action == 'block' then refusal = 'blocked' end
  if flagged and action == 'throttle' then
    tokens = math.max(0, now - used_until) * rate
    if rows > tokens then
      refusal = 'throttled'
    else
      used_until, changed = used_until + rows / rate, true
    end
  end
  if changed and not trial then
    redis.call('HSET', key .. ':standing', model, string.format('%.6f %.6f %s', flagged_at, used_until, past))
  end
  return flagged and 1 or 0, refusal, tokens, rate
end

-- Keep each new record that fits. Its score is the bytes used so far, so the scores returned, one per shelf,
-- name for good the records as this request left them.
local function shelve(key, shelving)
  local marks = {}
  for name, limit, records in string.gmatch(shelving, '(%S+) (%d+)([^\n]*)') do
    local shelf = key .. ':records:' .. name
    local used = tonumber(redis.call('ZREVRANGE', shelf, 0, 0, 'WITHSCORES')[2] or 0)
    for record in string.gmatch(records, '%S+') do
      if used + #record <= tonumber(limit) then
        used = used + #record * redis.call('ZADD', shelf, 'NX', string.format('%d', used + #record), record)
      end
    end
    marks[#marks + 1] = string.format('%d', used)
  end
  return table.concat(marks, ',')
end

