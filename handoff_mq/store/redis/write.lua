-- Arguments: any number of changes. Returns 1 for each that was applied, else 0.
local applied = {}
while position < #ARGV do
    applied[#applied + 1] = apply_change(true) and 1 or 0
end
return applied
