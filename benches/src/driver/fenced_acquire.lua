-- The fewest commands that grant a free key with a fencing token.
-- KEYS: the lock, the fencing counter. ARGV: the owner, the lease in milliseconds.
-- Returns the token, or nil if the lock is held.
if not redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then
  return false
end
-- The clock keeps tokens increasing after the server loses the counter.
local time = redis.call('TIME')
local token = math.max(time[1] * 1000000 + time[2], (redis.call('GET', KEYS[2]) or 0) + 1)
redis.call('SET', KEYS[2], string.format('%d', token))
return token
