-- Add items to samples, each of one key. A sample holds the items with the lowest ids that fit its limit.
-- Ids are secret hashes, so what stays depends neither on the answers nor on when an item was sent.
-- KEYS: for each sample, the set of its key's samples, then the sample, then the key's other sample.
-- ARGV: for each sample its limit in bytes, its items' lifetime in ms, a ceiling and a count; then each id and record.
-- Returns each sample's ceiling: no id from there up is ever taken again.
--
-- SAMPLE is a hash of `bytes` and `ceiling`, SAMPLE:ID is a record, and SAMPLE:live has "ID SIZE" by time of expiry.
-- SAMPLE:ids outlasts the records. An item is taken only once, into either sample, before the key has seen its answer.
local ID_BYTES, RECORD_BYTES = 100, 200 -- what Redis needs for an id, and for a record beside its content
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function free_expired(sample)
  local freed = 0
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', sample .. ':live', 0, string.format('%d', now))) do
    redis.call('ZREM', sample .. ':live', entry)
    freed = freed + RECORD_BYTES + string.match(entry, ' (%d+)')
  end
  return freed
end

local function add(sample, other, id, record, lifetime)
  if redis.call('ZSCORE', other .. ':ids', id) then return 0 end
  if redis.call('ZADD', sample .. ':ids', 'NX', id, id) == 0 then return 0 end
  redis.call('SET', sample .. ':' .. id, record, 'PX', lifetime)
  redis.call('ZADD', sample .. ':live', string.format('%d', now + lifetime), id .. ' ' .. #record)
  return ID_BYTES + RECORD_BYTES + #record
end

local function remove(sample, id)
  local size = redis.call('STRLEN', sample .. ':' .. id)
  redis.call('UNLINK', sample .. ':' .. id)
  redis.call('ZREM', sample .. ':ids', id)
  return ID_BYTES + (RECORD_BYTES + size) * redis.call('ZREM', sample .. ':live', string.format('%s %d', id, size))
end

local ceilings, at = {}, 1
for i = 2, #KEYS, 3 do
  local sample, limit, lifetime, count = KEYS[i], tonumber(ARGV[at]), ARGV[at + 1], tonumber(ARGV[at + 3])
  local stored = redis.call('HMGET', sample, 'bytes', 'ceiling')
  if not stored[1] then redis.call('SADD', KEYS[i - 1], sample) end
  local ceiling = math.min(tonumber(ARGV[at + 2]), tonumber(stored[2] or ARGV[at + 2]))
  local bytes = tonumber(stored[1] or 0) - free_expired(sample)
  for j = at + 4, at + 3 + 2 * count, 2 do
    if tonumber(ARGV[j]) < ceiling then bytes = bytes + add(sample, KEYS[i + 1], ARGV[j], ARGV[j + 1], lifetime) end
  end
  while bytes > limit do
    local highest = redis.call('ZREVRANGE', sample .. ':ids', 0, 0)[1]
    if not highest then break end
    bytes, ceiling = bytes - remove(sample, highest), math.min(ceiling, tonumber(highest))
  end
  ceilings[#ceilings + 1], at = string.format('%d', ceiling), at + 4 + 2 * count
  redis.call('HSET', sample, 'bytes', string.format('%d', bytes), 'ceiling', ceilings[#ceilings])
end
return ceilings
