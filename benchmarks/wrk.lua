-- Sends the raw HTTP requests in the files that follow `--`, in turn, and ends with one line of JSON.
local requests, key_starts, sent = {}, {}, 0

function init(paths)
  for i, path in ipairs(paths) do
    local file = assert(io.open(path, 'rb'))
    requests[i] = file:read('*a')
    file:close()
    key_starts[i] = select(2, requests[i]:find('\r\nidempotency-key: ', 1, true))
  end
end

function request()
  sent = sent + 1
  local i = sent % #requests + 1
  local at = key_starts[i] -- an Idempotency-Key is numbered, so that no request is a retry
  return at and requests[i]:sub(1, at) .. sent .. '-' .. requests[i]:sub(at + 1) or requests[i]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"requests": %d, "seconds": %f, "p50_ms": %f, "p99_ms": %f, "failed": %d}\n',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
