-- What defenses keep per key. The constants of evidence.py precede this in one script, and meter.lua follows.
-- A key's standing is: when it was flagged (or 0), until when a throttled key has used up its rate, how many items
-- it has sent, a letter for each of the latest, and for each bet its wealth and the mean length of its runs.
local HISTORY = 256

-- Bet on each item that the key has not sent before. The n-th item also starts a new run, with a stake of
-- PATIENCE / ((n + PATIENCE - 1) (n + PATIENCE)). The stakes add up to 1, so by Ville's inequality the mean wealth
-- ever reaches `threshold` with probability at most 1 / threshold; and no past can push it below the new stake.
-- Returns nothing if no item is new; else the standing from its third part on, and whether it is flagged.
local function bet(past, seen_key, items, bets, threshold)
  local size, prints, new = 8 + 2 * bets, {}, {}
  for i = 1, #items / size do prints[i] = string.sub(items, size * (i - 1) + 3, size * (i - 1) + 8) end
  for i, seen in ipairs(redis.call('SMISMEMBER', seen_key, unpack(prints))) do
    if seen == 0 then new[#new + 1] = i end
  end
  if #new == 0 then return end

  local n, history, rest = string.match(past, '(%d+) (%S*)(.*)')
  local next_number, numbers, letters, counted, flagged = string.gmatch(rest, '%S+'), {}, {history}, {}, false
  for j = 1, 2 * bets do numbers[j] = tonumber(next_number() or 0) end
  for _, i in ipairs(new) do
    local at, total = size * (i - 1), 0
    n, letters[#letters + 1], counted[#counted + 1] = n + 1, string.sub(items, at + 1, at + 1), prints[i]
    local stake = PATIENCE / ((n + PATIENCE - 1) * (n + PATIENCE))
    for j = 1, 2 * bets, 2 do
      local low, high = string.byte(items, at + 8 + j, at + 9 + j)
      local wealth = numbers[j] + stake
      numbers[j + 1] = numbers[j + 1] * numbers[j] / wealth + 1
      numbers[j] = wealth * math.exp((low + 256 * high) / STEPS + LOWEST)
      total = total + numbers[j]
    end
    flagged = total >= threshold * bets
    if flagged then break end
  end
  if flagged or n % MEMORY < #counted then redis.call('UNLINK', seen_key) end
  if not flagged then redis.call('SADD', seen_key, unpack(counted)) end
  history = string.sub(table.concat(letters), -HISTORY)
  return string.format('%d %s' .. string.rep(' %.17g', #numbers), n, history, unpack(numbers)), flagged
end

-- Add a request's evidence. Returns whether the key is flagged (1 or 0) and, if the action refuses the request,
-- the verdict, with the tokens and the rate of a throttled key.
local function judge(key, evidence, rows, now, trial)
  local model, threshold, action, rate, bets, at = string.match(evidence, '^(%S+) (%S+) (%S+) (%S+) (%d+)\n()')
  local standing = redis.call('HGET', key .. ':standing', model) or '0 0 0 '
  local flagged_at, used_until, from = string.match(standing, '^(%S+) (%S+) ()')
  local past, flagged, changed, refusal, tokens = string.sub(standing, from), tonumber(flagged_at) > 0, false, nil, nil
  if not flagged and at <= #evidence then
    changed, flagged = bet(past, key .. ':seen:' .. model, string.sub(evidence, at), tonumber(bets), tonumber(threshold))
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

