-- Arguments: how many requests to pipeline, and a body, which may be empty.
function init(args)
  local single_request = args[2] == "" and wrk.format() or wrk.format("POST", nil, nil, args[2])
  local batch = string.rep(single_request, tonumber(args[1]))
  request = function() return batch end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format("answered %d denied %d failed %d duration %d p50 %d p99 %d p999 %d max %d",
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration, latency:percentile(50), latency:percentile(99), latency:percentile(99.9),
    latency.max))
end
