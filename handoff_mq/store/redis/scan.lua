-- Arguments: queue, the due_at and id to start after, the latest due_at, limit.
local set, after_due, after_id = queue_key(argument()), argument(), argument()
local due_by, limit = argument(), argument()
local seen = 0
for _, member in ipairs(redis.call('ZRANGE', set, after_due, after_due, 'BYSCORE')) do
    if string.match(member, '^[^:]*') <= after_id then seen = seen + 1 end
end
return rows_in(set, redis.call('ZRANGE', set, after_due, due_by, 'BYSCORE', 'LIMIT', seen, limit))
