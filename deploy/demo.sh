#!/usr/bin/env bash
# Runs a coordinator and three agents on loopback, and shows them enforcing one limit.
set -euo pipefail

usage() {
  cat <<'END'
Usage: deploy/demo.sh [--once] [--bin DIR]
Builds Allot, starts a small fleet and keeps traffic flowing until Ctrl-C. It leaves nothing behind.

  --once     exit after the walk-through
  --bin DIR  use the programs in DIR, and install and build nothing
END
}

fail() { echo "demo.sh: $*" >&2 && exit 1; }
print_step() { printf '\n== %s\n' "$*"; }
send_request() { "${curl[@]}" --show-error --max-time 20 "$@"; }

# Stops the processes with these ids.
stop_processes() {
  (($# > 0)) || return 0
  kill "$@" 2>/dev/null || true
  wait "$@" 2>/dev/null || true
}

# Agents stop before the coordinator, so that they can release their leases.
clean_up() {
  trap '' INT TERM HUP PIPE
  stop_processes "${per_key_clients[@]}" "${streams[@]}"
  stop_processes "${servers[@]:1}"
  stop_processes "${servers[@]}"
  rm -rf "$scratch"
}

# Waits up to 20 s for a command to succeed.
wait_until() {
  local deadline=$((SECONDS + 20))
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
}

# Sets $url from a server's log. Also succeeds if the server has ended.
is_listening_or_exited() {
  url=$(sed -nE 's|.*(listens\|serving HTTP) on (127\.0\.0\.1:[0-9]+).*|http://\2|p' "$1")
  [[ -n $url ]] || ! kill -0 "$2" 2>/dev/null
}

is_ready() { send_request --fail --output /dev/null "$url/readyz" 2>/dev/null; }

# start_server PORT PROGRAM FLAG...: falls back to an ephemeral port if PORT is in use. Sets $url.
start_server() {
  local port log=$scratch/$1.log
  for port in "$1" 0; do
    : >"$log"
    "$bin/$2" --listen "127.0.0.1:$port" "${@:3}" 2>>"$log" &
    servers+=($!)
    wait_until is_listening_or_exited "$log" $! || break
    [[ -z $url ]] || break
    unset 'servers[-1]'
  done
  if [[ -z $url ]] || ! wait_until is_ready; then fail "$2 did not start: $(<"$log")"; fi
}

start_fleet() {
  local n
  start_server 7400 allot-coordinator --data "$scratch/data"
  coordinator=$url
  echo "coordinator  $url"
  for n in 1 2 3; do
    start_server $((7400 + n)) allot-agent --coordinator "$coordinator" --name "agent-$n"
    agents[n]=$url
    echo "agent-$n      $url"
  done
}

put_budget() { send_request --fail --output /dev/null --request PUT "$coordinator/v1/budgets/$1" --data "$2"; }

show_one_limit() {
  local n status allowed=0
  print_step 'One budget of 10 an hour, and 30 checks over the three agents'
  put_budget signups '{"limit": 10, "per": "hour"}'
  for n in {0..29}; do
    status=$(send_request --output /dev/null --write-out '%{http_code}' \
      "${agents[n % 3 + 1]}/v1/check?budget=signups")
    printf '%s ' "$status"
    ((n % 10 < 9)) || echo
    [[ $status != 200 ]] || allowed=$((allowed + 1))
  done
  echo "$allowed of 30 were allowed. With a limiter on each server, all 30 would be."
  ((allowed == 10)) || fail 'that should have been 10'
}

# send_checks AGENT RATE QUERY: sends RATE checks a second in the background. curl expands the range
# in the URL fragment, which it does not send.
send_checks() {
  "${curl[@]}" --rate "$2/s" "${agents[$1]}/v1/check?$3#[1-1000000000]" >/dev/null &
}

# send_skewed_traffic AGENT RATE: sends RATE checks a second to AGENT, and 25 to each other agent.
send_skewed_traffic() {
  local n
  stop_processes "${streams[@]}"
  streams=()
  for n in 1 2 3; do
    send_checks "$n" $((n == $1 ? $2 : 25)) budget=api
    streams+=($!)
  done
}

# Prints one "agent rate" line for each lease.
list_leased_rates() {
  send_request --fail "$coordinator/v1/budgets/api/usage" |
    jq --raw-output '.holders[] | "\(.agent) \(.rate_per_second | round)"'
}

holds_majority() { list_leased_rates | awk -v name="$1" '$1 == name {own = $2} {all += $2} END {exit own <= all / 2}'; }

show_leased_rates() {
  send_skewed_traffic "$1" 200
  sleep 2
  wait_until holds_majority "agent-$1" || fail "the share did not move to agent-$1"
  echo "Most traffic goes to agent-$1:"
  list_leased_rates | awk '{printf "  %s holds %3d/s  ", $1, $2; for (n = 0; n < $2; n += 5) printf "#"; print ""}'
}

show_rebalancing() {
  print_step 'One budget of 200 a second, whose shares follow the traffic'
  put_budget api '{"limit": 200, "per": "1s", "burst": 300}'
  show_leased_rates 1
  show_leased_rates 3
}

start_per_key_clients() {
  local n=0 client
  put_budget users '{"limit": 120, "per": "min", "burst": 60, "per_key": true}'
  put_budget users/overrides/acme '{"limit": 1200}'
  for client in scraper:20 mallory:8 bob:4 acme:15 alice:2 carol:1; do
    send_checks $((n++ % 3 + 1)) "${client#*:}" "budget=users&key=${client%:*}"
    per_key_clients+=($!)
  done
}

print_suggestions() {
  print_step 'Things to try'
  cat <<END
  curl -i '${agents[1]}/v1/check?budget=signups'
  curl -X PUT $coordinator/v1/budgets/api -d '{"limit": 100, "per": "1s"}'
  curl '$coordinator/v1/budgets/users/usage?key=scraper'
  $(printf %q "$bin/allotctl") --coordinator $coordinator top

The dashboard is at $coordinator/
END
}

run_traffic_forever() {
  local iteration rates=(100 250 60 330)
  echo 'Traffic keeps flowing, and moves every 15 s. Press Ctrl-C to stop.'
  for ((iteration = 0; ; iteration++)); do
    send_skewed_traffic $((iteration % 3 + 1)) "${rates[iteration % 4]}"
    sleep 15 &
    streams+=($!)
    wait $!
    unset 'streams[-1]'
  done
}

once=false bin=''
while (($# > 0)); do
  case $1 in
    --once) once=true ;;
    --bin) bin=${2:?--bin needs a directory} && shift ;;
    -h | --help) usage && exit ;;
    *) echo "demo.sh: unknown option $1 (see --help)" >&2 && exit 2 ;;
  esac
  shift
done

if [[ -z $bin ]]; then
  root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
  "$root/deploy/setup.sh" --programs-only --with curl --with jq
  bin=$root/build/bin
fi

# Settings meant for a real fleet, or for the user's own curl, must not reach this one.
unset "${!ALLOT_@}"
curl=(curl --disable --silent --noproxy '*')
servers=() agents=() streams=() per_key_clients=()
scratch=$(mktemp -d)
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

print_step 'A coordinator and three agents'
start_fleet
show_one_limit
start_per_key_clients
show_rebalancing
print_suggestions
$once || run_traffic_forever
