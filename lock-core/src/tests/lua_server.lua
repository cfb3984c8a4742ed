-- The Redis commands that the scripts use. The caller sets the globals `now_micros` and `is_subscribed`.

local values, expiries = {}, {}
published = {}

local function get_time_ms()
  return math.floor(now_micros / 1000)
end

-- Redis keeps a key during the millisecond of its expiry. This does not, to match an entry's deadline.
local function get_value(key)
  if expiries[key] and expiries[key] <= get_time_ms() then
    values[key], expiries[key] = nil, nil
  end
  return values[key] or false
end

local commands = { GET = get_value }

function commands.TIME()
  return { string.format('%.0f', math.floor(now_micros / 1000000)), string.format('%.0f', now_micros % 1000000) }
end

function commands.MGET(...)
  local found = {}
  for index, key in ipairs({ ... }) do
    found[index] = get_value(key)
  end
  return found
end

function commands.SET(key, value, option, ...)
  local arguments = { ... }
  if option == 'NX' and get_value(key) then
    return false
  end
  values[key] = value
  expiries[key] = option == 'NX' and get_time_ms() + arguments[2]
    or option == 'PX' and get_time_ms() + arguments[1]
    or option == 'PXAT' and arguments[1] + 0
    or nil
  return { ok = 'OK' }
end

function commands.DEL(...)
  local deleted_count = 0
  for _, key in ipairs({ ... }) do
    deleted_count = deleted_count + (get_value(key) and 1 or 0)
    values[key], expiries[key] = nil, nil
  end
  return deleted_count
end

function commands.PTTL(key)
  return get_value(key) and expiries[key] - get_time_ms() or -2
end

function commands.PEXPIRE(key, ttl_ms)
  expiries[key] = get_value(key) and get_time_ms() + ttl_ms or nil
end

function commands.PUBLISH(channel, message)
  table.insert(published, { channel, message })
  return is_subscribed and 1 or 0
end

local function call(name, ...)
  return commands[name](...)
end

redis = { call = call, pcall = call }

-- The entry count of the largest record. The fencing counter has no lines.
function get_max_entry_count()
  local max_count = 0
  for key in pairs(values) do
    max_count = math.max(max_count, select(2, string.gsub(get_value(key) or '', '\n', '')) - 1)
  end
  return max_count
end
