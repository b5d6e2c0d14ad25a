-- HAProxy's action `lua.allot HOST:PORT BUDGETS KEY-HEADER`, which calls an agent's gate.
-- It sets txn.allot to allowed, refused or down, and leaves it unset after any other status.

local token = os.getenv("ALLOT_CLIENT_TOKEN")
local outcomes = { ["200"] = "allowed", ["429"] = "refused", ["503"] = "down" }
local variables = {
  ["ratelimit"] = "txn.allot_state",
  ["ratelimit-policy"] = "txn.allot_policy",
  ["retry-after"] = "txn.allot_retry_after",
}

local function build_gate_request(txn, budgets, key_header)
  local lines = {
    "GET /v1/gate/" .. budgets .. " HTTP/1.1",
    "Host: allot",
    "Connection: close",
    "X-Forwarded-For: " .. (txn.f:src() or ""),
  }
  if token then table.insert(lines, "Allot-Token: " .. token) end
  for _, value in pairs(txn.http:req_get_headers()[key_header:lower()] or {}) do
    table.insert(lines, key_header .. ": " .. value)
  end
  return table.concat(lines, "\r\n") .. "\r\n\r\n"
end

local function send_request(agent, request)
  local host, port = agent:match("^(.*):(%d+)$")
  local socket = core.tcp()
  socket:settimeout(2)
  local reply = socket:connect(host, tonumber(port)) and socket:send(request) and socket:receive("*a")
  socket:close()
  return reply or ""
end

core.register_action("allot", { "http-req" }, function(txn, agent, budgets, key_header)
  local reply = send_request(agent, build_gate_request(txn, budgets, key_header))
  local status = reply:match("^HTTP/1%.1 (%d+)") or "503"
  if outcomes[status] then txn:set_var("txn.allot", outcomes[status]) end
  for name, value in reply:gmatch("\n([%w-]+): ([^\r]*)") do
    if variables[name:lower()] then txn:set_var(variables[name:lower()], value) end
  end
end, 3)
