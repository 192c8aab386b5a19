-- Arguments: members. Returns their tokens, as text because Lua's numbers are too narrow.
local tokens = {}
for i, member in ipairs(ARGV) do
    tokens[i] = redis.call('HGET', record_key(member), 'token') or '0'
end
return tokens
