-- A token bucket for Redis, kept as the time at which it will be full again.
-- KEYS: the bucket. ARGV: microseconds a token, burst, cost. Replies as Allot's CHECK does.
local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]
local per_token = tonumber(ARGV[1])
local full_at = math.max(tonumber(redis.call('GET', KEYS[1])) or 0, now) + ARGV[3] * per_token
local capacity_us = ARGV[2] * per_token - (full_at - now)
if capacity_us < 0 then return {0, 0, math.ceil(-capacity_us / 1000)} end
redis.call('SET', KEYS[1], string.format('%d', full_at),
           'PX', string.format('%d', math.ceil((full_at - now) / 1000)))
return {1, math.floor(capacity_us / per_token), 0}
