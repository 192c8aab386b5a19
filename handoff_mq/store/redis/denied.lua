-- No arguments. Returns the commands that the store needs and the user may not run.
-- A script cannot roll back, so one that met a denied command would leave half of a change behind.
local key = record_key('any')
local needed = {
    { 'TIME' }, { 'GET', key }, { 'SET', key, 0 }, { 'DEL', key }, { 'UNLINK', key },
    { 'HGET', key, 0 }, { 'HMGET', key, 0 }, { 'HKEYS', key }, { 'HSET', key, 0, 0 },
    { 'HDEL', key, 0 }, { 'SADD', key, 0 }, { 'SMEMBERS', key }, { 'ZADD', key, 0, 0 },
    { 'ZREM', key, 0 }, { 'ZSCORE', key, 0 }, { 'ZRANGE', key, 0, 0 }, { 'ZCOUNT', key, 0, 0 },
}
local denied = {}
for _, command in ipairs(needed) do
    -- Some servers that speak Redis's protocol cannot be asked.
    if redis.acl_check_cmd and not redis.acl_check_cmd(unpack(command)) then
        denied[#denied + 1] = command[1]
    end
end
return denied
