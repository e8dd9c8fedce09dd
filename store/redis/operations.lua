-- The store's operations. Redis runs each atomically, so no key is ever seen without its expiry.
--
-- KEYS: the index, a sorted set of the names of all values, boxes and waits, by which a prefix is found.
-- ARGV: the operation, the lifetime in ms of the value or box that it writes, then its own arguments.
-- A change begins its own with its session's key, its number in the session, and the number of this try.
-- An operation whose name ends in "?" is one that a full Redis may refuse.

local index, lifetime = KEYS[1], tonumber(ARGV[2])
local call = redis.call
local SESSION_MS, WAIT_MS, BATCH = 3600000, 120000, 500
local WAKEUP = '\255bell'
local KINDS = {'dlaunch:value:', 'dlaunch:box:', 'dlaunch:barrier:'}
local PURGES = index .. '\255purges' -- the prefixes of which some batches are left
local operation, refusable = ARGV[1]:match('^(.-)(%??)$')

-- Redis holds a script to maxmemory only at its first write, and never refuses a deletion.
local function pass_limit()
  call('DEL', index .. '\255nothing')
end

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function extend(key, ms)
  if call('PTTL', key) < ms then call('PEXPIRE', key, ms) end
end

-- Expired keys leave their names behind. Each new name pays for checking a few, which bounds the litter.
local function add_to_index(key)
  if call('ZADD', index, 0, key) == 1 then
    for _, name in ipairs(call('ZRANDMEMBER', index, 3)) do
      if call('EXISTS', name) == 0 then call('ZREM', index, name) end
    end
  end
  extend(index, math.max(lifetime, WAIT_MS))
end

-- A key's wake-up stream exists only while somebody may wait. Returns the position to wait from.
local function watch(stream)
  local last = call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  local position = last and last[1] or call('XADD', stream, '*', '', '')
  call('PEXPIRE', stream, WAIT_MS)
  add_to_index(stream)
  return position
end

local function notify(key)
  call('XADD', key .. WAKEUP, 'NOMKSTREAM', 'MAXLEN', 1, '*', '', '')
end

local function written(key)
  add_to_index(key)
  notify(key)
end

local function remember(session, number, reply)
  call('HSET', session, 'applied', number, 'reply', reply)
  call('PEXPIRE', session, SESSION_MS)
end

-- UTF-8 never holds the byte 255.
local function names_under(prefix, after)
  return call('ZRANGEBYLEX', index, after == '' and '[' .. prefix or '(' .. after, '(' .. prefix .. '\255',
    'LIMIT', 0, BATCH)
end

local function purge_batch(prefix)
  for _, kind in ipairs(KINDS) do
    local names = names_under(kind .. prefix, '')
    if #names > 0 then
      call('UNLINK', unpack(names))
      call('ZREM', index, unpack(names))
    end
    if #names == BATCH then
      call('SADD', PURGES, prefix)
      call('PEXPIRE', PURGES, WAIT_MS)
      return 'more'
    end
  end
  call('SREM', PURGES, prefix)
  return ''
end

-- These may be repeated freely.
local queries = {}

function queries.hello()
  return call('XTRIM', index .. WAKEUP, 'MINID', 0)
end

-- Returns nothing, or the position in the first absent key's stream and the places of all that are absent.
function queries.absent(listen)
  local found = {}
  for i = 4, #ARGV do
    if call('EXISTS', ARGV[i]) == 0 then
      if #found == 0 then found[1] = listen == '1' and watch(ARGV[i] .. WAKEUP) or '' end
      found[#found + 1] = i - 4
    end
  end
  return found
end

-- One batch, after the name with which the next begins.
function queries.keys(prefix, after)
  local names = names_under(prefix, after)
  local found = {names[BATCH] or ''}
  for _, name in ipairs(names) do
    if not name:find('\255', 1, true) and call('EXISTS', name) == 1 then found[#found + 1] = name end
  end
  return found
end

function queries.renew_keys()
  for i = 3, #ARGV do extend(ARGV[i], lifetime) end
  extend(index, lifetime)
end

-- One batch; returns where the next begins. Of the clients that share a prefix, one in `turn` ms does it.
function queries.renew_prefix(prefix, after, turn)
  if after == '' and not call('SET', prefix .. '\255renewed', '', 'NX', 'PX', turn) then return false end
  local names = names_under(prefix, after)
  for _, name in ipairs(names) do
    if name:sub(-#WAKEUP) ~= WAKEUP then extend(name, lifetime) end
  end
  extend(index, lifetime)
  return names[BATCH] or false
end

-- Ends a relay's blocking read, which includes this stream.
function queries.ring(stream)
  call('XADD', stream, 'MAXLEN', 1, '*', '', '')
  call('PEXPIRE', stream, WAIT_MS)
end

-- A rank is about to give up on this barrier. The relays there learn of it, and then hold back no rank.
function queries.roll_call(key)
  if call('HGET', key, 'called') == '0' then
    call('HSET', key, 'called', '1')
    notify(key)
  end
end

-- Goes on with a purge that another client has begun. Returns whether there was one.
function queries.make_room()
  local prefix = call('SRANDMEMBER', PURGES)
  return prefix and purge_batch(prefix) and 1
end

-- These return 'ok' and a string if they have taken effect, and otherwise another word and its details.
local changes = {}

function changes.set(key, value)
  call('SET', key, value, 'PX', lifetime)
  written(key)
  return {'ok', ''}
end

function changes.add(key, amount)
  local result = redis.pcall('INCRBY', key, amount)
  if type(result) == 'table' then
    if result.err:find('overflow') then return {'overflow'} end
    if result.err:find('not an integer') then return {'text', call('GETRANGE', key, 0, 23)} end
    return result
  end
  call('PEXPIRE', key, lifetime)
  written(key)
  return {'ok', call('GET', key)} -- Lua's numbers have 53 bits
end

function changes.compare_set(key, value, expected)
  local present = call('GET', key)
  if present ~= (expected or false) then return {'differs', present} end
  return changes.set(key, value)
end

function changes.append(key, value, most)
  if call('STRLEN', key) + #value > tonumber(most) then return {'long'} end
  call('APPEND', key, value)
  call('PEXPIRE', key, lifetime)
  written(key)
  return {'ok', ''}
end

function changes.delete(key)
  local existed = call('DEL', key)
  call('ZREM', index, key)
  return {'ok', tostring(existed)}
end

function changes.purge(prefix)
  return {'ok', purge_batch(prefix)}
end

function changes.post(most)
  for i = 7, #ARGV, 2 do
    local box = ARGV[i]
    call('XADD', box, 'MAXLEN', most, '*', '', ARGV[i + 1])
    if call('PTTL', box) < 0 then -- only reading prolongs a box
      call('PEXPIRE', box, lifetime)
      add_to_index(box)
    end
  end
  return {'ok', ''}
end

-- A waiting rank calls again before its `stay` in ms is over; one that does not has died. 0 means to leave.
-- A relay speaks for several `ranks`, with spaces between.
function changes.barrier(key, ranks, size, stay)
  local waiting, now, me = key .. '\255waiting', now_ms(), ARGV[3] .. ' ' .. ARGV[4]
  call('ZREMRANGEBYSCORE', waiting, '-inf', now)
  if call('EXISTS', waiting) == 0 then call('DEL', key) end
  -- `key` holds 'size', 'called', and the caller of each rank that has come, even if it has left again.
  local agreed = call('HGET', key, 'size') or size
  if agreed ~= size then return {'size', agreed} end
  local members, callers, stays = {}, {}, {}
  for rank in ranks:gmatch('%d+') do
    if call('ZSCORE', waiting, rank) and call('HGET', key, rank) ~= me then return {'twice', rank} end
    local last = 2 * #members
    members[#members + 1] = rank
    callers[last + 1], callers[last + 2], stays[last + 1], stays[last + 2] = rank, me, now + stay, rank
  end
  local called = call('HGET', key, 'called') or '0'
  call('HSET', key, 'size', size, 'called', called, unpack(callers))
  call('PEXPIRE', key, WAIT_MS)
  call('ZADD', waiting, unpack(stays))
  call('PEXPIRE', waiting, WAIT_MS)
  if call('ZCARD', waiting) == tonumber(size) then
    call('HDEL', key, 'size', 'called')
    local told = {}
    for _, caller in ipairs(call('HVALS', key)) do
      local session, number = caller:match('^(.*) (%d+)$')
      if not told[caller] then remember(session, number, '') end
      told[caller] = true
    end
    call('DEL', key, waiting)
    notify(key)
    return {'ok', ''}
  end
  if stay ~= '0' then
    call('ZADD', index, 0, key, 0, waiting)
    return {'wait', watch(key .. WAKEUP), called}
  end
  local came = call('HLEN', key) - 2 < tonumber(size) and call('HKEYS', key) or call('ZRANGE', waiting, 0, -1)
  call('ZREM', waiting, unpack(members))
  if call('EXISTS', waiting) == 0 then call('DEL', key) end
  return {'late', came}
end

if refusable == '' then pass_limit() end
if queries[operation] then return queries[operation](ARGV[3], ARGV[4], ARGV[5]) end

local session, number, sending = ARGV[3], ARGV[4], ARGV[5]
local known = call('HMGET', session, 'applied', 'reply', 'sending')
if known[1] == number then return {'ok', known[2]} end
-- It was held up on a connection that its sender has given up, and a later one has overtaken it.
if known[3] and tonumber(known[3]) > tonumber(sending) then return {'overtaken'} end
local result = changes[operation](ARGV[6], ARGV[7], ARGV[8], ARGV[9])
if result.err then return result end
if result[1] ~= 'ok' then pass_limit() end
call('HSET', session, 'sending', sending)
if result[1] == 'ok' then remember(session, number, result[2]) else call('PEXPIRE', session, SESSION_MS) end
return result
