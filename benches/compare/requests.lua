-- For wrk: sends the requests of a file in turn, and prints the outcome as JSON.
-- Arguments: the file, a pause in milliseconds, and the first number for `{n}`.
local requests, index, unique = {}, 0, nil

function init(args)
  for text in io.open(args[1]):read("*a"):gmatch("[^|]+") do
    requests[#requests + 1] = text
  end
  unique = requests[1]:find("{n}", 1, true) and tonumber(args[3])
  local pause = tonumber(args[2])
  if pause > 0 then
    delay = function() return math.random(0, 2 * pause) end
  end
end

function request()
  index = index % #requests + 1
  if not unique then
    return requests[index]
  end
  unique = unique + 1
  return (requests[index]:gsub("{n}", string.format("%.0f", unique)))
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "refused": %d, "broken": %d, "seconds": %f, "p99_ms": %f}',
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration / 1e6, latency:percentile(99) / 1e3))
end
