-- Arguments: id and name for each part.
local reply = {}
while position < #ARGV do
    reply[#reply + 1] = redis.call('HGET', parts_key(argument()), argument())
end
return reply
