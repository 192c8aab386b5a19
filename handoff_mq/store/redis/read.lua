-- Arguments: ids.
local reply = {}
for _, id in ipairs(ARGV) do
    for _, kind in ipairs(KINDS) do reply_with(reply, id .. ':' .. kind) end
end
return reply
