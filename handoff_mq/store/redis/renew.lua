-- Arguments: lease, then member and token for each lease. Returns 1 for each that still holds.
local lease_end = now() + tonumber(argument())
local held = {}
while position < #ARGV do
    local member, token = argument(), argument()
    local record = redis.call('HMGET', record_key(member), 'token', 'queue')
    if record[1] == token then redis.call('ZADD', queue_key(record[2]), lease_end, member) end
    held[#held + 1] = record[1] == token and 1 or 0
end
return held
