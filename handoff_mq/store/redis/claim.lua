-- Arguments: token, lease, then source, target and limit for each take.
local token, time = argument(), now()
local lease_end = time + tonumber(argument())
local reply = {}
while position < #ARGV do
    local source, target, limit = argument(), argument(), argument()
    local members = redis.call('ZRANGE', queue_key(source), '-inf', time, 'BYSCORE', 'LIMIT', 0, limit)
    for _, member in ipairs(members) do
        local body = redis.call('HGET', record_key(member), 'body')
        redis.call('ZREM', queue_key(source), member)
        redis.call('ZREM', expiries, member)
        -- A record that has vanished is claimed with an empty body, and so becomes a dead letter.
        redis.call('HSET', record_key(member), 'queue', target, 'token', token)
        redis.call('ZADD', queue_key(target), lease_end, member)
        reply[#reply + 1] = { member, target, lease_end, '', token, body or '' }
    end
    if #members > 0 then redis.call('SADD', queues, target) end
end
return reply
