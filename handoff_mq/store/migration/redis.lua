-- Arguments: the name of a step, and then its own.
-- Format 1 had the keys record:<id>:<kind>, queue:<name>, expiries and queues. Meanwhile there are:
--   schema_before   string   1
--   format_1        set      the names of the old queues that may still have rows
local schema, schema_before = prefix .. 'schema', prefix .. 'schema_before'
local unmoved = prefix .. 'format_1'
local function old_record(member) return prefix .. 'record:' .. member end
local function old_queue(name) return prefix .. 'queue:' .. name end
local WEEK = 7 * 24 * 3600
local function is_untouched() return redis.call('GET', schema) == '1' end

-- Adds to a reply the rows of a ZRANGE with scores. It removes a member whose record is gone.
local function old_rows(reply, set, found)
    for at = 1, #found, 2 do
        local record = redis.call('HMGET', old_record(found[at]), 'queue', 'body')
        if record[1] then
            reply[#reply + 1] = { found[at], record[1], found[at + 1], '', 1, record[2] or '' }
        else
            redis.call('ZREM', set, found[at])
        end
    end
    return reply
end

-- Takes unfinished rows out of the reach of an older process: it finds none to claim, and none
-- whose token it knows.
local function set_aside(name)
    repeat
        local found = redis.call('ZRANGE', old_queue(name), 0, 999, 'WITHSCORES')
        for at = 1, #found, 2 do
            redis.call('ZADD', old_queue('aside'), found[at + 1], found[at])
            redis.call('ZREM', old_queue(name), found[at])
            if redis.call('HGET', old_record(found[at]), 'queue') then
                redis.call('HSET', old_record(found[at]), 'token', 'fenced')
            end
        end
    until #found == 0
end

local steps = {}

function steps.heartbeats()
    if not is_untouched() then return {} end
    local set = old_queue(argument())
    return old_rows({}, set, redis.call('ZRANGE', set, now() + 1, '+inf', 'BYSCORE', 'WITHSCORES'))
end

function steps.fence()
    if is_untouched() then
        for _, name in ipairs(redis.call('SMEMBERS', prefix .. 'queues')) do
            if string.sub(name, 1, 4) == 'done' then
                redis.call('SADD', unmoved, name)
            else
                set_aside(name)
            end
        end
        redis.call('SADD', unmoved, 'aside')
        -- An older process uses one of these two in each poll, read and write, and gets WRONGTYPE.
        for _, key in ipairs({ prefix .. 'queues', prefix .. 'expiries' }) do
            redis.call('UNLINK', key)
            redis.call('SET', key, 'this store is in format 2; upgrade handoff_mq')
        end
        redis.call('SET', schema, 2)
        redis.call('SET', schema_before, 1)
    end
    local count = 0
    for _, name in ipairs(redis.call('SMEMBERS', unmoved)) do
        count = count + redis.call('ZCOUNT', old_queue(name), '-inf', '+inf')
    end
    return count
end

-- Argument: about how many rows to return.
function steps.first()
    local limit, reply = tonumber(argument()), {}
    for _, name in ipairs(redis.call('SMEMBERS', unmoved)) do
        repeat
            local found = redis.call('ZRANGE', old_queue(name), 0, limit - 1, 'WITHSCORES')
            if #old_rows(reply, old_queue(name), found) > 0 then return reply end
        until #found == 0
    end
    return reply
end

-- Arguments: for each row, its old member and the change that inserts the new row. A row that
-- another process has moved meanwhile is passed over. A string takes the old hash's place for a
-- week, so that an older process that reads the row gets WRONGTYPE, and not "no such handoff".
function steps.move()
    while position < #ARGV do
        local member = argument()
        local queue = redis.pcall('HGET', old_record(member), 'queue')
        if type(queue) == 'table' and not string.find(queue.err, 'WRONGTYPE') then return queue end
        local is_unmoved = type(queue) == 'string'
        apply_change(is_unmoved)
        if is_unmoved then
            redis.call('SET', old_record(member), 2, 'EX', WEEK)
            redis.call('ZREM', old_queue(queue), member)
            redis.call('ZREM', old_queue('aside'), member)
        end
    end
    return 1
end

function steps.finish() return redis.call('DEL', unmoved, schema_before) end

return steps[argument()]()
