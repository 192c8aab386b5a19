-- Put in front of every script. KEYS[1] is the namespace's prefix, and all keys start with it:
--   row:<id>:<kind>      hash        queue, token, body
--   due:<name>           sorted set  the <id>:<kind> of a queue's rows, by due_at
--   expiring             sorted set  <id>:<kind> by expires_at
--   queue_names          set         the names of the queues that may have rows
--   labels               sorted set  "<name> <id>" for each part that is a label
--   parts:<id>           hash        name to bytes
-- Renewing a lease changes only the queue. So a transaction that WATCHes a record's key fails if
-- another worker takes the record, but not if its own worker renews the lease.
local prefix = KEYS[1]
local KINDS = { 'publisher', 'delivery', 'consumer', 'chore', 'cell' }

local position = 0
local function argument()
    position = position + 1
    return ARGV[position]
end

local function now()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function record_key(member) return prefix .. 'row:' .. member end
local function queue_key(name) return prefix .. 'due:' .. name end
local function parts_key(id) return prefix .. 'parts:' .. id end
local expiries, queues, labels = prefix .. 'expiring', prefix .. 'queue_names', prefix .. 'labels'

local function is_label(name) return string.sub(name, 1, 6) == 'label:' end

local function put_part(id, name, data)
    redis.call('HSET', parts_key(id), name, data)
    if is_label(name) then redis.call('ZADD', labels, 0, name .. ' ' .. id) end
end

local function unindex(id, name)
    if is_label(name) then redis.call('ZREM', labels, name .. ' ' .. id) end
end

-- Adds a record to a reply as member, queue, due_at, expires_at, token, body.
local function reply_with(reply, member)
    local record = redis.call('HMGET', record_key(member), 'queue', 'token', 'body')
    if record[1] then
        local due_at = redis.call('ZSCORE', queue_key(record[1]), member) or 0
        local expires_at = redis.call('ZSCORE', expiries, member) or ''
        reply[#reply + 1] = { member, record[1], due_at, expires_at, record[2], record[3] or '' }
    end
    return record[1]
end

-- Returns the members' records. It removes a member whose record was evicted or deleted, which
-- would otherwise stay at the head of its set for ever.
local function rows_in(set, members)
    local reply = {}
    for _, member in ipairs(members) do
        if not reply_with(reply, member) then redis.call('ZREM', set, member) end
    end
    return reply
end

local function erase(id)
    for _, kind in ipairs(KINDS) do
        local member = id .. ':' .. kind
        local queue = redis.call('HGET', record_key(member), 'queue')
        if queue then
            redis.call('ZREM', queue_key(queue), member)
            redis.call('ZREM', expiries, member)
            redis.call('DEL', record_key(member))
        end
    end
    for _, name in ipairs(redis.call('HKEYS', parts_key(id))) do unindex(id, name) end
    redis.call('UNLINK', parts_key(id))
end

-- Consumes one change from the arguments, and applies it if it is wanted and its guards hold.
-- A script cannot roll back, so every guard is checked before the first write.
local function apply_change(wanted)
    local put_count, drop_count = tonumber(argument()), tonumber(argument())
    local part_count, erased = tonumber(argument()), argument()
    local first = position
    position = position + put_count * 7 + drop_count * 2 + part_count * 3
    if not wanted then return false end

    local old_queues = {}
    for i = 1, put_count do
        local at = first + (i - 1) * 7
        local old = redis.call('HMGET', record_key(ARGV[at + 1]), 'token', 'queue')
        if (old[1] or '0') ~= ARGV[at + 2] then return false end
        old_queues[i] = old[2]
    end

    position = first
    for i = 1, put_count do
        local member, _, queue, due_at = argument(), argument(), argument(), argument()
        local expires_at, token, body = argument(), argument(), argument()
        if body == '' then -- the stored body stays
            redis.call('HSET', record_key(member), 'queue', queue, 'token', token)
        else
            redis.call('HSET', record_key(member), 'queue', queue, 'token', token, 'body', body)
        end
        if old_queues[i] ~= queue then
            if old_queues[i] then redis.call('ZREM', queue_key(old_queues[i]), member) end
            redis.call('SADD', queues, queue)
        end
        redis.call('ZADD', queue_key(queue), due_at, member)
        if expires_at ~= '' then
            redis.call('ZADD', expiries, expires_at, member)
        elseif old_queues[i] then
            redis.call('ZREM', expiries, member)
        end
    end
    for _ = 1, drop_count do
        local id, name = argument(), argument()
        redis.call('HDEL', parts_key(id), name)
        unindex(id, name)
    end
    for _ = 1, part_count do put_part(argument(), argument(), argument()) end
    if erased ~= '' then erase(erased) end
    return true
end
