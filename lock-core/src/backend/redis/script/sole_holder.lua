-- Releases and renews the locks whose record has one entry, without parsing it. This part and
-- free_lock.lua come early and usually return, since Lua allocates each function that it defines.
--
-- ARGV[2…] three arguments for each group of equal operations: a text, the lease in ms or 0, and
--          their count. The last group omits a final 0 and 1, because each argument costs as much
--          as half a command. Here the text is the start of the expected record, or "" if the
--          record must be parsed. A text that ends in a newline starts the part of free_lock.lua.

local last_index, next_argument = 0, 2
-- Maps the index of each operation that batch.lua must execute to `true`, or to its key's value.
local remaining_operations

while ARGV[next_argument] and string.byte(ARGV[next_argument], -1) ~= 10 do
  local prefix, lease_ms, count = ARGV[next_argument], ARGV[next_argument + 1] or '0', ARGV[next_argument + 2] or 1
  local unpack, delete_count, matched_value = table.unpack or unpack, 0, nil
  local values = prefix ~= '' and call('MGET', unpack(KEYS, last_index + 1, last_index + count))
  for offset = 1, count + 0 do
    local value = values and values[offset]
    last_index = last_index + 1
    -- Keys that were acquired together have equal values, which Lua compares by address.
    if not value or (value ~= matched_value and sub(value, 1, #prefix) ~= prefix) then
      remaining_operations = remaining_operations or {}
      remaining_operations[last_index] = value or true
    elseif lease_ms == '0' then
      -- The keys to delete replace the values that have been read.
      matched_value, delete_count = value, delete_count + 1
      values[delete_count] = KEYS[last_index]
    else
      matched_value = value
      call('PEXPIRE', KEYS[last_index], lease_ms)
    end
  end
  if delete_count > 0 then
    call('DEL', unpack(values, 1, delete_count))
  end
  next_argument = next_argument + 3
end
if not (remaining_operations or ARGV[next_argument]) then
  return fencing_block
end
