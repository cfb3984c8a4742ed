-- Executes one operation on a parsed record.
--
-- The description in ARGV[1] has four lines:
--   for acquires, the client's process: "<pid> <host>", and a tab and the identity if the operation has one
--   the hash tag of the keys' slot, or nothing
--   a description of each group of equal operations, followed by ";"
--   the prefix of the clients' channels
--
-- A description is
--   <opcode> <count> <id> <fencing_token> <duration_ms> <mode> <permit_count>
--     <queueing> <rejection_count> <min_hold_ms> <source_id> <sequence_number>
--
--   opcode           A acquire, N renew, R release, Z resize, F advance the fencing counter,
--                    E force a release, I inspect
--   duration_ms      the lease; for a release, the retention
--   queueing         0 do not queue, 1 queue, 2 queue and accept a direct handoff
--   rejection_count  how many consecutive times the client has found the queue full
--   source_id        the entry that a renewal merges
--   Unused fields are 0. A fencing_token of 0 matches any entry.

local MAX_PARSED_HOLDER_COUNT = 8
local MAX_RECORD_BYTES = 256 * 1024

-- Returns each group's fields.
local function parse_operations()
  local operations = {}
  for opcode, count, id, fencing_token, duration_ms, mode, permit_count, queueing, rejection_count, min_hold_ms,
    source_id, sequence_number in string.gmatch(operation_groups, '(.) (%d+) (%S+) (%d+) (%d+) (%w+) (%d+) (%d) (%d+) (%d+) (%d+) (%d+);')
  do
    operations[#operations + 1] = {
      opcode = opcode, count = count, id = id, fencing_token = fencing_token, duration_ms = duration_ms, mode = mode,
      permit_count = permit_count, queueing = queueing, rejection_count = rejection_count, min_hold_ms = min_hold_ms,
      source_id = source_id, sequence_number = sequence_number,
    }
  end
  return operations
end

-- Every waiter rewrites the record twice a second, so the queue is bounded. The bound rises with each
-- rejection, or the clients that release and queue again in one call would starve all others.
local function is_queue_full(record, rejection_count)
  return #record.text - record.queue_offset >= 1024 * (16 + math.min(rejection_count + 0, 16))
end

local function acquire(record, operation)
  local id, mode, first_holder = operation.id, operation.mode, record.holders[1]
  if first_holder and first_holder.mode ~= mode and tonumber(first_holder.mode) and tonumber(mode) then
    return 'permits ' .. first_holder.mode
  end
  local should_queue = operation.queueing ~= '0'
  local since = operation.queueing == '2' and operation.duration_ms or '0'
  local waiter, before, after = find_waiter(record, id)
  if waiter and waiter.deadline > now then
    waiter.permit_count, waiter.since = operation.permit_count, since
    -- Expired waiters are otherwise removed only when they reach the head.
    after = before == '' and remove_expired_waiters(after) or after
    replace_queue(record, before .. format_entry(waiter, now + WAITER_TTL_MS) .. after)
  elseif waiter then
    waiter = nil
    replace_queue(record, before .. after)
  end
  promote_waiters(record, id)

  local own_entry, refusal = find_holder(record, id), nil
  if not own_entry and not waiter then
    waiter = {
      id = id, state = 'W', fencing_block = fencing_block, mode = mode, permit_count = operation.permit_count,
      sequence_number = '0', since = since, process = own_process,
    }
    local available_count = record.queue_offset > #record.text and count_available_permits(record, mode) or 0
    if #record.value >= MAX_RECORD_BYTES and available_count > 0 then
      refusal = 'too_large'
    elseif available_count > 0 then
      own_entry = waiter
      add_holder(record, waiter, available_count)
    elseif should_queue and is_queue_full(record, operation.rejection_count) then
      refusal = 'queue_full ' .. record.holders[1].process
    elseif should_queue then
      record.appended_waiter, record.is_changed = format_entry(waiter, now + WAITER_TTL_MS), true
    end
  elseif not own_entry and not should_queue then
    remove_waiter(record, id)
    promote_waiters(record)
  end

  -- In any other state this is a delayed duplicate, which must not change what min_hold has set.
  local is_granted = own_entry and own_entry.state == 'H'
  if is_granted then
    -- Always a write, or a WAIT after a repeated acquire would wait for nothing.
    own_entry.deadline, record.is_changed = now + operation.duration_ms, true
  end
  if record.is_changed then
    save_record(record, true)
  end
  if refusal then
    return refusal
  elseif is_granted then
    return 'granted ' .. format_grant(own_entry)
  elseif own_entry or not should_queue then
    return 'busy ' .. (own_entry or record.holders[1]).process
  end
  local earliest_deadline = math.huge
  for _, holder in ipairs(record.holders) do
    earliest_deadline = math.min(earliest_deadline, holder.deadline)
  end
  return format('queued %s %s ', get_fencing_token(waiter), format_time(math.max(earliest_deadline - now, 0)))
    .. record.holders[1].process
end

local function inspect(record, operation)
  promote_waiters(record)
  if not record.holders[1] then
    return 'not_found'
  end
  local own_client_id, waiter_count, lines = match(operation.id, '%x+'), 0, {}
  local queue = remove_expired_waiters(sub(record.text, record.queue_offset))
  for client_id, call_count in string.gmatch(queue, '(%x+):%d+ W %d+ %d+ %d+ %w+ (%d+) [^\n]*\n') do
    waiter_count = waiter_count + (client_id == own_client_id and 0 or call_count)
  end
  for index, holder in ipairs(record.holders) do
    lines[index] = format('%s %s %s %s %s %.0f %.0f ', holder.id, holder.state, holder.mode, get_fencing_token(holder),
      holder.permit_count, math.max(now - holder.since, 0), holder.deadline - now) .. holder.process
  end
  return format('found %.0f\n', waiter_count) .. table.concat(lines, '\n')
end

-- Of the readers that only `min_hold` retains, the last to expire excludes every writer that they do.
local function remove_redundant_readers(record)
  local holders, latest = {}, nil
  for _, holder in ipairs(record.holders) do
    if holder.state == 'K' and holder.mode == 'S' and not (latest and holder.deadline < latest.deadline) then
      latest = holder
    end
  end
  for _, holder in ipairs(record.holders) do
    if not latest or holder == latest or holder.state ~= 'K' then
      table.insert(holders, holder)
    end
  end
  record.holders = holders
end

-- Executes a release, renewal, resize or counter update. Returns whether the entry is a holder.
local function update_holder(record, operation, holder, index)
  local opcode, duration_ms = operation.opcode, operation.duration_ms + 0
  local is_latest = operation.sequence_number + 0 > holder.sequence_number + 0
  if opcode == 'E' then
    table.remove(record.holders, index)
    record.messages[holder.id] = 'E 0 0 0'
  elseif holder.state == 'K' then
    return opcode == 'R'
  elseif opcode == 'R' and duration_ms == 0 then
    table.remove(record.holders, index)
  elseif opcode == 'R' then
    holder.state, holder.deadline = 'K', now + 1 + duration_ms
    holder.permit_count = format('%d', math.min(holder.permit_count + 0, operation.permit_count + 0))
    remove_redundant_readers(record)
  elseif opcode == 'F' then
    local counter, failure = read_counter()
    if failure and failure ~= 'bad_counter' then
      error(match(failure, ' (.*)'), 0)
    end
    counter = math.max(counter or 0, operation.fencing_token + 0)
    call('SET', KEYS[#KEYS], COUNTER_TAG .. format('%.0f', counter))
  elseif operation.fencing_token ~= '0' and operation.fencing_token ~= get_fencing_token(holder) then
    return false
  elseif opcode == 'Z' and is_latest then
    holder.permit_count, holder.sequence_number = operation.permit_count, operation.sequence_number
  elseif opcode == 'N' then
    if operation.source_id ~= '0' and is_latest then
      local _, source_index = find_holder(record, match(holder.id, '%x+:') .. operation.source_id)
      if source_index then
        table.remove(record.holders, source_index)
      elseif operation.permit_count + 0 > holder.permit_count + 0 then
        -- The permits of the source are lost, and may belong to another client by now.
        return false
      end
      holder.permit_count, holder.sequence_number = operation.permit_count, operation.sequence_number
    end
    local min_hold_ms = operation.min_hold_ms + 0
    holder.state = min_hold_ms > duration_ms and 'P' or holder.state
    holder.deadline = math.max(now + duration_ms, now + min_hold_ms, holder.state == 'P' and holder.deadline or 0)
  end
  record.is_changed = true
  return true
end

local function execute_on_record(key, operation, value)
  local opcode = operation.opcode
  if opcode == 'A' and allocation_failure then
    return allocation_failure
  end
  local record = load_record(key, value, opcode ~= 'I' and MAX_PARSED_HOLDER_COUNT)
  if opcode == 'I' then
    local is_valid, result = pcall(inspect, record, operation)
    return is_valid and result or format('foreign %.0f', call('PTTL', key))
  elseif not record then
    return opcode == 'A' and 'busy' or 'not_found'
  elseif opcode == 'A' then
    return acquire(record, operation)
  end
  local holder, index = find_holder(record, operation.id)
  if not holder and (opcode == 'R' or opcode == 'E') then
    remove_waiter(record, operation.id)
  end
  local is_holder = holder and update_holder(record, operation, holder, index)
  promote_waiters(record)
  if record.is_changed then
    save_record(record)
  end
  return not is_holder and 'not_found'
end

-- Returns the result, or false for a plain success. `value` is that of the key, if it is known.
local function execute_operation(key, operation, value)
  local succeeded, result = pcall(execute_on_record, key, operation, value)
  if succeeded then
    return result
  end
  return 'failed ' .. (type(result) == 'table' and result.err or tostring(result))
end
