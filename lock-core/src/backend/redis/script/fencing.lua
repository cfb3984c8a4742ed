-- The server's clock, and the fencing counter. All acquires of a call share one block of tokens.

local COUNTER_TAG = 'redis-lock-fence/1 '

-- The time in ms and in microseconds, and the result of every acquire if there are no tokens.
local now, now_micros, allocation_failure

local function read_clock()
  local time = call('TIME')
  local micros = time[1] * 1000000 + time[2]
  return (micros - micros % 1000) / 1000, micros
end

-- Returns the counter's value or false, and the result of the operation if the counter is unusable.
local function read_counter()
  local value = redis.pcall('GET', KEYS[#KEYS])
  if not value then
    return false
  elseif value.err then
    return false, string.find(value.err, 'WRONGTYPE', 1, true) and 'bad_counter' or 'failed ' .. value.err
  end
  local counter = sub(value, 1, #COUNTER_TAG) == COUNTER_TAG and tonumber(sub(value, #COUNTER_TAG + 1))
  return counter, not counter and 'bad_counter'
end

-- Returns the values of `fencing_block` and `allocation_failure`.
local function allocate_fencing_tokens(now, micros)
  local FENCING_BLOCK_SIZE = 1024
  if now > string.match(ARGV[1], '%S+') + 0 then
    return '0 0', 'late'
  end
  local previous, failure = read_counter()
  if failure then
    return '0 0', failure
  end
  previous = previous or micros - 1
  local last = previous < micros and micros or previous + 1
  local count = last - previous < FENCING_BLOCK_SIZE and last - previous or FENCING_BLOCK_SIZE
  failure = redis.pcall('SET', KEYS[#KEYS], format(COUNTER_TAG .. '%d%09d', (last - last % 1e9) / 1e9, last % 1e9)).err
  if failure then
    return '0 0', 'failed ' .. failure
  end
  local first = last + 1 - count
  return format('%d%09d %d', (first - first % 1e9) / 1e9, first % 1e9, count - 1)
end
