-- A write inside an application's MULTI. Our code never sees the reply to EXEC, so the script
-- itself must deal with a send that is refused.
-- Arguments: one change, and then four things for each send:
--   the change that inserts it;
--   the id and name of the part that exists if the same state was sent before;
--   for the tenant and the subject, some bytes, and 1 if its envelope then has those;
--   the change to make instead if its key already names another state.
if not apply_change(true) then
    return redis.error_reply('handoff_mq: the record changed before EXEC')
end
while position < #ARGV do
    local inserted = apply_change(true)
    local id = argument()
    local is_same = redis.call('HEXISTS', parts_key(id), argument()) == 1
    local body = redis.call('HGET', record_key(id .. ':delivery'), 'body') or ''
    for _ = 1, 2 do
        local has_field = string.find(body, argument(), 1, true) ~= nil
        is_same = (has_field == (argument() == '1')) and is_same
    end
    apply_change(not inserted and not is_same)
end
return 1
