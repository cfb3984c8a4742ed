-- Runs each command that the lock script needs, since an ACL error inside a script does not name its
-- command. Then it creates the keys, which the client deletes one by one.
--
-- KEYS   scratch keys that do not exist
-- Reply: "<command>: <error>" for each command that failed

local failures = {}

local function check(name, result)
  if type(result) == 'table' and result.err then
    failures[#failures + 1] = name .. ': ' .. result.err
  end
end

check('TIME', redis.pcall('TIME'))
check('SET', redis.pcall('SET', KEYS[1], '', 'XX'))
check('GET', redis.pcall('GET', KEYS[1]))
check('MGET', redis.pcall('MGET', KEYS[1]))
check('PTTL', redis.pcall('PTTL', KEYS[1]))
check('PEXPIRE', redis.pcall('PEXPIRE', KEYS[1], '1'))
check('DEL', redis.pcall('DEL', KEYS[1]))
if not failures[1] then
  for _, key in ipairs(KEYS) do
    redis.call('SET', key, '', 'PX', '60000')
  end
end
return failures
