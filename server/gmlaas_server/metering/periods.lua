-- The clock, and the fields in which an account counts by month and by hour. accounts.py reads them.
local HOURS = 24
local time = redis.call('TIME') -- Redis's clock is the one that all replicas share
local now, second = time[1] + time[2] / 1e6, time[1]
local this_hour = math.floor(now / 3600)

local function whole(number) return string.format('%d', number) end

local function hour_field(hour) return 'hour:' .. whole(hour) end

-- Years are counted from March of the year 0 here, which puts each leap day at the end of one.
local function month_field(hour)
  local day = math.floor(hour / 24) + 719468
  local century = math.floor((4 * day + 3) / 146097)
  day = day - math.floor(146097 * century / 4)
  local year = math.floor((4 * day + 3) / 1461)
  day = day - math.floor(1461 * year / 4)
  local month = 12 * (100 * century + year) + 2 + math.floor((5 * day + 2) / 153)
  return string.format('month:%d-%02d', math.floor(month / 12), month % 12 + 1)
end

local function drop_old_hours(key)
  for _, field in ipairs(redis.call('HKEYS', key)) do
    local hour = string.match(field, '^hour:(%d+)')
    if hour and tonumber(hour) <= this_hour - HOURS then redis.call('HDEL', key, field) end
  end
end

local function account_name(key) return string.sub(key, #'gmlaas:key:' + 1) end

-- These two tell directory.py which accounts to read again.
local function note_use(key) redis.call('ZADD', 'gmlaas:used', second, account_name(key)) end

local function note_change(key) redis.call('ZADD', 'gmlaas:changed', second, account_name(key)) end

