-- Arguments: limit.
local members = redis.call('ZRANGE', expiries, '-inf', now(), 'BYSCORE', 'LIMIT', 0, argument())
return rows_in(expiries, members)
