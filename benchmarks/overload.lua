-- Calls each slow toolset in turn, and tells right sums from proper refusals and from all else.

local head, body = os.getenv("LOAD_HEAD"), os.getenv("LOAD_BODY")
local toolsets = tonumber(os.getenv("LOAD_TOOLSETS"))
local requests, counter = {}, 0

served, limited, shed, wrong = 0, 0, 0, 0

function init()
  for n = 0, toolsets - 1 do
    local content = body:gsub("@", n)
    requests[n] = head:gsub("@", n) .. "Content-Length: " .. #content .. "\r\n\r\n" .. content
  end
end

function request()
  counter = counter + 1
  return requests[counter % toolsets]
end

function response(status, headers, reply)
  if status == 200 and reply:find(os.getenv("LOAD_SUM"), 1, true) then served = served + 1
  elseif status == 429 and headers["retry-after"] then limited = limited + 1
  elseif status == 503 and headers["retry-after"] then shed = shed + 1
  else wrong = wrong + 1 end
end

local only_thread

function setup(thread)
  only_thread = thread
end

function done(summary)
  local errors = summary.errors
  io.write(string.format(
    "RESULT %d %d %d %d\n", only_thread:get("served"), only_thread:get("limited"),
    only_thread:get("shed"),
    only_thread:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout
  ))
end
