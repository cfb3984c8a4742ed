-- Executes one lock operation together with its effect on the job's run record. `RunRecord` in
-- backend/run_record.rs is the reference for the semantics, and docs/stored-format.md has the format.
--
-- KEYS     the lock, the run record, and for a claim the fencing counter
-- ARGV[2]  claim, finish, fetch or reset
-- ARGV[3]  for claim, "P<period in ms>" or "T<tick as 20 digits>"; for finish, the outcome, or "-" if
--          the body never started
-- ARGV[4]  for claim, 1 to retry a failed run; for finish, the exit code or "-"

local RUN_TAG = 'redis-lock-run/1\n'
local DAY_MS = 86400000
local MAX_BOUNDARY_WAIT_MS = 30000

local operation = parse_operations()[1]
local run_key, action, own_id = KEYS[2], ARGV[2], operation.id
-- An operation may read the clock again, and a claim must be decided and recorded in one period.
local now = now

-- Runs the caller's lock operation or, given an opcode, another one on the same entry.
local function execute(opcode)
  if opcode then
    return execute_operation(KEYS[1], { opcode = opcode, id = own_id, duration_ms = '0', sequence_number = '0' })
  elseif action == 'claim' then
    fencing_block, allocation_failure = allocate_fencing_tokens(now, now_micros)
  end
  return execute_operation(KEYS[1], operation)
end

local function build_reply(result)
  return { fencing_block, result and '1 ' .. result or nil }
end

local function parse_run(line)
  local id, outcome, schedule, started, ended, exit_code, last_success, process =
    match(line, '^(%S+) (%u) (%u%d+) (%d+) (%S+) (%S+) (%S+) (.*)$')
  return id and {
    id = id, outcome = outcome, schedule = schedule, started = started, ended = ended,
    exit_code = exit_code, last_success = last_success, process = process,
  }
end

local function format_run(run)
  return table.concat({
    run.id, run.outcome, run.schedule, run.started, run.ended, run.exit_code, run.last_success, run.process,
  }, ' ')
end

local function get_period_ms(schedule)
  return tonumber(match(schedule, '^P(%d+)') or '')
end

-- `previous_run` is restored if the body of `run` never starts.
local function save_run(run, previous_run)
  local period_ms = run and get_period_ms(run.schedule)
  local ttl_ms = run and run.started + (period_ms and math.max(10 * period_ms, 7 * DAY_MS) or 400 * DAY_MS) - now
  if not run or ttl_ms <= 0 then
    return call('DEL', run_key)
  end
  local text = RUN_TAG .. format_run(run) .. '\n' .. (previous_run and format_run(previous_run) .. '\n' or '')
  call('SET', run_key, text, 'PX', format_time(ttl_ms))
end

if action == 'reset' then
  return build_reply(call('DEL', run_key) == 0 and 'not_found')
end

local last_run, previous_run
local stored = call('GET', run_key)
if stored then
  local last_line, previous_line = match(sub(stored, #RUN_TAG + 1), '^([^\n]*)\n([^\n]*)')
  last_run = sub(stored, 1, #RUN_TAG) == RUN_TAG and last_line and parse_run(last_line)
  previous_run = last_run and parse_run(previous_line)
end
local is_own = last_run and last_run.id == own_id
local is_own_and_running = is_own and last_run.outcome == 'R'

if action == 'finish' then
  -- The release comes first: after it, a server that is out of memory accepts the write.
  local result = execute()
  if is_own_and_running and ARGV[3] == '-' then
    save_run(previous_run)
  elseif is_own_and_running then
    last_run.outcome, last_run.ended, last_run.exit_code = ARGV[3], format_time(now), ARGV[4]
    last_run.last_success = ARGV[3] == 'S' and last_run.ended or last_run.last_success
    save_run(last_run)
  end
  return build_reply(result)
elseif stored and not last_run then
  return build_reply('bad_run_record')
end

local function get_last_outcome()
  if last_run.outcome == 'R' and not find(execute('I'), '\n' .. last_run.id .. ' ', 1, true) then
    return 'A'
  end
  return last_run.outcome
end

if action == 'fetch' then
  if not last_run then
    return build_reply('not_found')
  end
  last_run.outcome = get_last_outcome()
  return build_reply(format('run %.0f ', now) .. format_run(last_run))
elseif is_own_and_running then
  -- A repeated claim.
  return build_reply(execute())
end

local schedule = ARGV[3]
local period_ms = get_period_ms(schedule)

local function is_consumed()
  if period_ms then
    local age_ms = last_run.started - (now - now % period_ms)
    if age_ms < 0 or age_ms >= 2 * period_ms then
      return false
    end
  elseif schedule ~= last_run.schedule then
    -- Ticks have equal lengths, so they compare as text, beyond the precision of a Lua number.
    return not get_period_ms(last_run.schedule) and schedule < last_run.schedule
  end
  return not (ARGV[4] == '1' and match(get_last_outcome(), '[FA]'))
end

if last_run and (is_own or is_consumed()) then
  execute('R')
  local remaining_ms = period_ms and period_ms - now % period_ms
  local is_imminent = period_ms and 10 * remaining_ms <= period_ms and remaining_ms <= MAX_BOUNDARY_WAIT_MS
  return build_reply(is_imminent and format('already_run %.0f', remaining_ms) or 'already_run')
end

local result = execute()
if match(result, '^granted') then
  save_run({
    id = own_id, outcome = 'R', schedule = schedule, started = format_time(now), ended = '-',
    exit_code = '-', last_success = last_run and last_run.last_success or '-', process = match(own_process, '[^\t]*'),
  }, last_run)
end
return build_reply(result)
