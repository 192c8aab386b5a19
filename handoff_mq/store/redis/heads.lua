-- Arguments: a prefix of queue names. Returns now, the next expiry, then name and due_at by turns.
local wanted = argument()
local reply = { now(), redis.call('ZRANGE', expiries, 0, 0, 'WITHSCORES')[2] or '' }
for _, name in ipairs(redis.call('SMEMBERS', queues)) do
    if string.sub(name, 1, #wanted) == wanted then
        local due_at = redis.call('ZRANGE', queue_key(name), 0, 0, 'WITHSCORES')[2]
        if due_at then
            reply[#reply + 1] = name
            reply[#reply + 1] = due_at
        end
    end
end
return reply
