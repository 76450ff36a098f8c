-- Count refused requests in this hour. KEYS: accounts. ARGV: for each, a reason and a number of requests.
for i, key in ipairs(KEYS) do
  if redis.call('HGET', key, 'revoked') then -- a store that has come back empty no longer knows the key
    local field, count = hour_field(this_hour) .. ':' .. ARGV[2 * i - 1], ARGV[2 * i]
    if redis.call('HINCRBY', key, field, count) == tonumber(count) then drop_old_hours(key) end
    note_use(key)
  end
end
