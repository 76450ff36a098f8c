-- Try each command in ARGV on the scratch key KEYS[1]. Returns the first that a script may not run, if any.
-- Redis checks the number of arguments before the permission, so arguments are added until there are enough.
local REFUSALS = {'ACL', 'NOPERM', 'The user executing the script', 'Unknown'}

local function failure(command)
  local arguments = {}
  for _ = 1, 8 do
    local reply = redis.pcall(command, unpack(arguments))
    local message = type(reply) == 'table' and reply.err or ''
    if not string.find(message, 'Wrong number of args') then return message end
    arguments[#arguments + 1] = KEYS[1]
  end
  return ''
end

for _, command in ipairs(ARGV) do
  local message = failure(command)
  redis.pcall('UNLINK', KEYS[1])
  for _, refusal in ipairs(REFUSALS) do
    if string.find(message, refusal) then return command end
  end
end
