-- The first part of both scripts, which mod.rs assembles. `LockRecord` in backend/record.rs is the
-- reference for the semantics, docs/stored-format.md describes the records and messages, and
-- docs/design.md has the grammar of the reply.
--
-- KEYS     the lock's key for each operation; then the fencing counter, if an operation uses it
-- ARGV[1]  the server time in ms after which an acquire is rejected, a space, and the description of
--          the operations, which operations.lua documents
-- ARGV[2…] the arguments of sole_holder.lua and free_lock.lua, or of job.lua
--
-- Reply: "<first fencing token> <extra token count>". If any operation did not simply succeed, an
-- array of that and "<index> <result>" for each such operation.
--
-- There is no shebang: with one, a server that is out of memory would reject releases too.
-- %d overflows on a 32-bit server. So a time or token is formatted with %.0f or, several times faster,
-- in two parts with %d%09d.

local KEYS, ARGV, call, format, sub = KEYS, ARGV, redis.call, string.format, string.sub
local fencing_block = '0 0'
