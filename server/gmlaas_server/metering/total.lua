-- The rate over all keys together. Accepted queries are owed, and no more than the burst may be owed in all.
-- The rate pays them off, in equal shares for the keys that owe any, so what one key leaves goes to the others.
-- `paid` is what a key that always owed would have had by now, and a key's score is the `paid` that clears it.
local TOTAL, OWING = 'gmlaas:total', 'gmlaas:total:owing'

-- Returns `paid`, what all keys owe, and how many keys do.
local function pay_off(rate)
  local state = redis.call('HMGET', TOTAL, 'paid', 'owed', 'stamp')
  local paid, owed = tonumber(state[1] or 0), tonumber(state[2] or 0)
  local earned, keys = math.max(0, now - (state[3] or now)) * rate, redis.call('ZCARD', OWING)
  owed = math.max(0, owed - earned)
  while keys > 0 do
    local first = redis.call('ZRANGE', OWING, 0, 0, 'WITHSCORES')
    local needed = (first[2] - paid) * keys
    if needed > earned then return paid + earned / keys, owed, keys end
    redis.call('ZREM', OWING, first[1])
    paid, earned, keys = tonumber(first[2]), earned - needed, keys - 1
  end
  return 0, 0, 0
end

local function save_total(paid, owed)
  local exact = '%.17g'
  redis.call('HSET', TOTAL, 'paid', exact:format(paid), 'owed', exact:format(owed), 'stamp', exact:format(now))
end

-- A key that owes nothing is served if there is room. One that does may owe its share of the room that is left,
-- so busy keys leave about half of the burst to the others.
-- Returns the seconds to wait, or else nothing and a function that takes the rows.
local function ask_total(key, rows, rate, burst)
  local paid, owed, keys = pay_off(rate)
  save_total(paid, owed)
  local own, free = math.max(0, (redis.call('ZSCORE', OWING, key) or paid) - paid), burst - owed
  local wait = (rows - free) / rate
  if own > 0 then wait = math.max(wait, math.min(own, own + rows - free / keys) * keys / rate) end
  if wait > 0 then return wait end
  return nil, function()
    redis.call('ZADD', OWING, string.format('%.17g', paid + own + rows), key)
    save_total(paid, owed + rows)
  end
end

