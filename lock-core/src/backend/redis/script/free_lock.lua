-- Acquires the locks that have no record, with the remaining groups of sole_holder.lua. Here the text
-- is the new record with placeholders for the fencing block and the time, or "" for other operations.

if ARGV[next_argument] then
  now, now_micros = read_clock()
  fencing_block, allocation_failure = allocate_fencing_tokens(now, now_micros)
end
while ARGV[next_argument] do
  local template, lease_ms, count = ARGV[next_argument], ARGV[next_argument + 1], ARGV[next_argument + 2] or 1
  local new_record = template ~= '' and not allocation_failure
    and format(template, fencing_block, (now - now % 1e9) / 1e9, now % 1e9)
  for index = last_index + 1, last_index + count do
    if not (new_record and call('SET', KEYS[index], new_record, 'NX', 'PX', lease_ms)) then
      remaining_operations = remaining_operations or {}
      remaining_operations[index] = true
    end
    last_index = index
  end
  next_argument = next_argument + 3
end
if not remaining_operations then
  return fencing_block
end
