-- Executes the operations that sole_holder.lua and free_lock.lua have left. One that fails does not
-- affect the others.

local reply = { fencing_block }
last_index = 0
for _, operation in ipairs(parse_operations()) do
  for index = last_index + 1, last_index + operation.count do
    local value = remaining_operations[index]
    -- An earlier operation may have changed any value but the first.
    local result = value and execute_operation(KEYS[index], operation, index == 1 and value ~= true and value)
    reply[#reply + 1] = result and format('%d ', index) .. result or nil
    last_index = index
  end
end
return reply
