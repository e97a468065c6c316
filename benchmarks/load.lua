-- Sends a different request every time, and counts the replies that are wrong.
-- wrk.py passes the request as a template in which each "@" stands for the value that varies.

local mode = os.getenv("LOAD_MODE")
local addend = tonumber(os.getenv("LOAD_ADDEND"))
local first = tonumber(os.getenv("LOAD_FIRST"))
local counter = first
local file = os.getenv("LOAD_FILE")

local function split(template)
  local parts = {}
  for part in (template .. "@"):gmatch("([^@]*)@") do parts[#parts + 1] = part end
  return parts
end

local head, body = split(os.getenv("LOAD_HEAD")), split(os.getenv("LOAD_BODY"))
local lines, sizes, created = {}, {}, nil

-- Globals, because done() runs in another interpreter and can read only those.
wrong, example = 0, ""

local checks = {}

-- The request's id is its first operand, so each reply is held to its own sum.
function checks.sum(reply)
  local id = reply:match('"id":%s*(%d+)')
  return id and reply:find(string.format("%.0f", id + addend), 1, true)
end

function checks.greet(reply)
  return reply:find('"serverInfo"', 1, true)
end

function checks.create(reply)
  local id = reply:match('"taskId":%s*"([^"]+)"')
  return id and reply:find('"resultType":%s*"task"') and created:write(id, "\n")
end

function checks.poll(reply)
  return reply:find('"status":%s*"completed"') and reply:find('"started":%s*%d')
end

-- listing.py has read each page in full, and a listing never changes.
function checks.list(reply)
  return sizes[#reply]
end

function init()
  if mode == "create" then
    created = assert(io.open(file, "w"))
    -- wrk exits without closing its interpreters, which would lose a buffer.
    created:setvbuf("line")
  elseif file ~= "" then
    for line in io.lines(file) do lines[#lines + 1] = line end
  end
  for size in (os.getenv("LOAD_SIZES") or ""):gmatch("%d+") do sizes[tonumber(size)] = true end
end

function request()
  counter = counter + 1
  local number = string.format("%.0f", counter)
  local value = #lines > 0 and lines[(counter - first) % #lines + 1] or number
  local content = table.concat(body, mode == "sum" and number or value)
  return table.concat(head, value) .. "Content-Length: " .. #content .. "\r\n\r\n" .. content
end

function response(status, _, reply)
  local refused = status ~= 200
    or mode ~= "list" and (reply:find('"error":', 1, true) or reply:find('"isError":%s*true'))
  if refused or not checks[mode](reply) then
    wrong = wrong + 1
    if wrong == 1 then example = "HTTP " .. status .. " " .. reply:sub(1, 600) end
  end
end

-- One thread is enough to saturate one Python process, and keeps the counter unique.
local only_thread

function setup(thread)
  only_thread = thread
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    "RESULT %d %.0f %.0f %d %d\n%s",
    summary.requests, summary.duration, latency:percentile(99), only_thread:get("wrong"),
    errors.connect + errors.read + errors.write + errors.timeout, only_thread:get("example")
  ))
end
