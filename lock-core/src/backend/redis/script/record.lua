-- Loads, changes and saves one record. The cost of an operation is a few copies of the record's text,
-- since it parses only the entries that it needs.

local RECORD_TAG = 'redis-lock/1\n'
local WAITER_TTL_MS = 2000
local MAX_DIRECT_HANDOFF_SILENCE_MS = 1000

local find, match = string.find, string.match
local own_process, hash_tag, operation_groups, channel_prefix = match(ARGV[1], ' ([^\n]*)\n([^\n]*)\n([^\n]*)\n(.*)')
if not now then
  now, now_micros = read_clock()
end

-- Only `deadline` is converted to a number, since most fields are just written back.
local function parse_entry(text, offset)
  local _, line_end, id, state, deadline, fencing_block, mode, permit_count, sequence_number, since, process =
    find(text, '^(%S+) (%u) (%d+) (%d+ %d+) (%w+) (%d+) (%d+) (%d+) ([^\n]*)\n', offset)
  return id and {
    id = id, state = state, deadline = deadline + 0, fencing_block = fencing_block, mode = mode,
    permit_count = permit_count, sequence_number = sequence_number, since = since, process = process,
    next_offset = line_end + 1,
  }
end

local function format_time(ms)
  return ms < 1e9 and format('%d', ms) or format('%d%09d', (ms - ms % 1e9) / 1e9, ms % 1e9)
end

local function format_entry(entry, deadline)
  return entry.id .. ' ' .. entry.state .. ' ' .. format_time(deadline) .. ' ' .. entry.fencing_block .. ' '
    .. entry.mode .. ' ' .. entry.permit_count .. ' ' .. entry.sequence_number .. ' ' .. entry.since .. ' '
    .. entry.process .. '\n'
end

local function get_fencing_token(entry)
  return match(entry.fencing_block, '%d+')
end

local function format_grant(entry)
  return entry.fencing_block .. ' ' .. entry.permit_count
end

-- A plain search for a rare letter is much faster than a pattern.
local function find_queue_offset(text, offset)
  local MAX_ID_LENGTH = 53
  repeat
    offset = find(text, 'W ', offset + 1, true)
    local id = offset and match(sub(text, math.max(offset - MAX_ID_LENGTH - 2, 1), offset), '\n(%x+:%d+) W$')
    if id then
      return offset - #id - 1
    end
  until not offset
  return #text + 1
end

local function read_expiry(key)
  local ttl_ms = call('PTTL', key)
  -- Read after the TTL, so that the sum can only err towards a longer lease.
  now = read_clock()
  return now + (ttl_ms < 0 and 86400000 or ttl_ms)
end

local function load_holder(record, entry)
  if entry.deadline == 0 then
    entry.deadline = read_expiry(record.key)
  end
  if entry.deadline > now then
    table.insert(record.holders, entry)
  else
    record.is_changed = true
  end
end

-- Returns nil for a foreign value. `holders` has at most `max_holder_count` live holders, and
-- `unparsed_ranges` locates the others in `value`. The queue is `text` from `queue_offset` on,
-- followed by `appended_waiter`.
local function load_record(key, value, max_holder_count)
  value = value or redis.pcall('GET', key)
  if type(value) == 'table' and not find(value.err, 'WRONGTYPE', 1, true) then
    error(value.err, 0)
  elseif value and (type(value) == 'table' or sub(value, 1, #RECORD_TAG) ~= RECORD_TAG) then
    return nil
  end
  local record = {
    key = key, value = value or '', holders = {}, unparsed_ranges = {}, text = value or '', queue_offset = 1,
    parsed_head = false, appended_waiter = '', messages = {}, direct_handoffs = {}, is_changed = false,
  }
  local first_offset = #RECORD_TAG + 1
  local offset = first_offset
  while value and (offset == first_offset or offset <= #value) do
    local entry = parse_entry(value, offset)
    if not entry or (entry.state == 'W' and offset == first_offset) then
      return nil
    elseif entry.state == 'W' then
      record.parsed_head = entry
      break
    elseif #record.holders == max_holder_count then
      local queue_offset = find_queue_offset(value, offset)
      record.unparsed_ranges[1], offset = { first = offset, last = queue_offset - 1 }, queue_offset
      break
    end
    offset = entry.next_offset
    load_holder(record, entry)
  end
  record.queue_offset = offset
  return record
end

local function replace_queue(record, text)
  record.text, record.queue_offset, record.parsed_head, record.is_changed = text, 1, false, true
end

local function find_holder(record, id)
  for index, holder in ipairs(record.holders) do
    if holder.id == id then
      return holder, index
    end
  end
  local ranges = record.unparsed_ranges
  local line_end = ranges[1] and find(record.value, '\n' .. id .. ' ', 1, true)
  for index, range in ipairs(ranges) do
    if line_end and range.first <= line_end + 1 and line_end < range.last then
      local entry = parse_entry(record.value, line_end + 1)
      table.insert(ranges, index + 1, { first = entry.next_offset, last = range.last })
      range.last, record.unparsed_permit_count = line_end, nil
      load_holder(record, entry)
      return find_holder(record, id)
    end
  end
end

-- Returns the waiter, and the text of the queue before and after it.
local function find_waiter(record, id)
  local offset = find(record.text, id .. ' ', record.queue_offset, true)
  if offset then
    local waiter = parse_entry(record.text, offset)
    return waiter, sub(record.text, record.queue_offset, offset - 1), sub(record.text, waiter.next_offset)
  end
end

local function remove_waiter(record, id)
  local waiter, before, after = find_waiter(record, id)
  if waiter then
    replace_queue(record, before .. after)
  end
end

local function remove_expired_waiters(queue)
  return (string.gsub(queue, '%S+ W (%d+) [^\n]*\n', function(deadline)
    return tonumber(deadline) <= now and ''
  end))
end

local function count_unparsed_permits(record)
  local count = 0
  for _, range in ipairs(record.unparsed_ranges) do
    local text = sub(record.value, range.first, range.last)
    for deadline, permit_count in string.gmatch(text, '%S+ . (%d+) %d+ %d+ %d+ (%d+) [^\n]*\n') do
      count = deadline + 0 > now and count + permit_count or count
    end
  end
  return count
end

-- All holders have one mode, so only a semaphore needs those that are not parsed.
local function count_available_permits(record, mode)
  local count = mode == 'X' and 1 or tonumber(mode) or 4294967295
  for _, holder in ipairs(record.holders) do
    count = holder.mode == mode and count - holder.permit_count or 0
  end
  if count > 0 and record.unparsed_ranges[1] and tonumber(mode) then
    record.unparsed_permit_count = record.unparsed_permit_count or count_unparsed_permits(record)
    return count - record.unparsed_permit_count
  end
  return count
end

local function add_holder(record, waiter, available_count)
  waiter.state, waiter.since = 'H', format_time(now)
  waiter.permit_count = format('%d', math.min(waiter.permit_count + 0, available_count))
  table.insert(record.holders, waiter)
end

-- A promoted waiter keeps its deadline, so a dead one blocks the others only until then.
local function promote_waiters(record, requester_id)
  while record.queue_offset <= #record.text do
    local waiter = record.parsed_head or parse_entry(record.text, record.queue_offset)
    if waiter.deadline > now then
      local available_count = count_available_permits(record, waiter.mode)
      if available_count <= 0 then
        return
      end
      local lease_ms = waiter.since + 0
      add_holder(record, waiter, available_count)
      if waiter.id ~= requester_id then
        -- Without a fencing token, so that version 0.1.0 also confirms before it starts.
        record.messages[waiter.id] = 'G 0 0 0'
        if lease_ms > 0 and WAITER_TTL_MS - (waiter.deadline - now) < MAX_DIRECT_HANDOFF_SILENCE_MS then
          record.direct_handoffs[waiter] = lease_ms
        end
      end
    end
    record.queue_offset, record.parsed_head, record.is_changed = waiter.next_offset, false, true
    if waiter.state == 'H' and waiter.mode == 'X' then
      return
    end
  end
end

-- Returns whether the client received the message. Without permission to publish, the client finds
-- out at its next request.
local function publish(is_sharded, client_id, message)
  local count = is_sharded and redis.pcall('SPUBLISH', channel_prefix .. hash_tag .. client_id, message)
    or redis.pcall('PUBLISH', channel_prefix .. client_id, message)
  return type(count) == 'number' and count > 0
end

local function write_record(record, is_acquire)
  local key, holders = record.key, record.holders
  local queue = sub(record.text, record.queue_offset)
  local has_waiters = queue ~= '' or record.appended_waiter ~= ''
  local ranges, expiry = record.unparsed_ranges, has_waiters and now + WAITER_TTL_MS or 0
  local is_sole_entry, lines = not (has_waiters or ranges[1] or holders[2]), {}
  local function copy_range(index)
    return ranges[index] and sub(record.value, ranges[index].first, ranges[index].last) or ''
  end
  for index = 3, #ranges do
    table.insert(lines, copy_range(index))
  end
  for _, holder in ipairs(holders) do
    table.insert(lines, format_entry(holder, is_sole_entry and 0 or holder.deadline))
    expiry = math.max(expiry, holder.deadline)
  end
  -- The unparsed holders go first, so that successive operations parse, and expire, each in turn.
  -- Unlike `table.concat`, one expression copies long strings only once.
  local text = RECORD_TAG .. copy_range(1) .. copy_range(2) .. table.concat(lines) .. queue .. record.appended_waiter
  if ranges[1] then
    expiry = math.max(expiry, read_expiry(key))
  end
  -- As text, because Redis is slow to format a Lua number.
  local result = redis.pcall('SET', key, text, 'PXAT', format_time(expiry))
  if result.err then
    local ttl_ms = format_time(math.max(expiry - now, 1))
    if not is_acquire then
      -- A server that is out of memory lets a script continue after a write that needs none.
      call('PEXPIRE', key, ttl_ms)
    end
    -- Redis 6.0 has no PXAT. Any other error recurs here.
    call('SET', key, text, 'PX', ttl_ms)
  end
end

local function save_record(record, is_acquire)
  local is_sharded = hash_tag ~= ''
  for holder, lease_ms in pairs(record.direct_handoffs) do
    -- An empty message tests the subscription. The real one must wait until the lease is stored.
    if publish(is_sharded, match(holder.id, '%x+'), '') then
      holder.deadline = now + lease_ms
      record.messages[holder.id] = 'L ' .. format_grant(holder)
    end
  end
  if record.holders[1] then
    write_record(record, is_acquire)
  else
    call('DEL', record.key)
  end
  for id, body in pairs(record.messages) do
    local client_id, entry_id = match(id, '(.*):(.*)')
    local message = entry_id .. ' ' .. body .. ' ' .. record.key
    if not (is_sharded and publish(true, client_id, message)) then
      publish(false, client_id, message)
    end
  end
end
