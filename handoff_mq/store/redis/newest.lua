-- Arguments: queue, limit.
local set = queue_key(argument())
return rows_in(set, redis.call('ZRANGE', set, 0, tonumber(argument()) - 1, 'REV'))
