# What the cases are written with. They run in the guest, where a host is a network namespace:
# host hN has the NIC with MAC address 02:00:00:00:00:0N, and the IP address 10.0.0.N.
#
# Nothing here asserts a speed. A time limit only ends a wait for what will never come.

PATIENCE=60
failed_checks=0

rcp-ctl keygen >/dev/null 2>&1
head -c 1048576 /dev/urandom >payload

# check DESCRIPTION COMMAND...: the command must succeed. Its output is shown if it does not.
check() {
    if "${@:2}" >check.log 2>&1; then
        echo "ok    $1 (at $SECONDS s)"
    else
        echo "FAIL  $1"
        sed 's/^/        /' check.log
        failed_checks=$((failed_checks + 1))
    fi
}

eventually() {
    local deadline=$((SECONDS + PATIENCE))
    until "$@" >attempt.log 2>&1; do
        ((SECONDS < deadline)) || { echo "never succeeded: $*" && cat attempt.log && return 1; }
        sleep 0.2
    done
}

# exits CODE PATTERN COMMAND...: it ends with that code, and its output matches.
exits() {
    local output code=0
    output=$("${@:3}" 2>&1) || code=$?
    echo "$output"
    [[ $code == "$1" && $output =~ $2 ]] || { echo "exit code $code; wanted $1, and: $2" && return 1; }
}
prints() { exits 0 "$@"; }

kernel_is_content() { ! dmesg | grep -E -A 20 'WARNING:|BUG:|Oops|NETDEV WATCHDOG|Unit Hang'; }

## Hosts

# on HOST COMMAND...
on() { RCP_NAME=$1 timeout "$((2 * PATIENCE))" nsenter --net="/run/netns/$1" "${@:2}"; }

# start HOST COMMAND...: in the background. $! is the command's own process.
start() { RCP_NAME=$1 nsenter --net="/run/netns/$1" "${@:2}" <&0 & }

stop() {
    kill -KILL "$@" 2>/dev/null || true
    wait "$@" 2>/dev/null || true
}

# give_nic N HOST [NAME]: moves the Nth NIC there, as eth0 unless it is named.
give_nic() {
    local address
    address=$(grep -l "02:00:00:00:00:0$1" /sys/class/net/*/address)
    [[ -e /run/netns/$2 ]] || ip netns add "$2"
    ip link set "$(basename "${address%/*}")" netns "$2" name "${3:-eth0}"
    # QEMU's igb sends a run of datagrams as one.
    [[ $DRIVER != igb ]] || on "$2" ethtool -K "${3:-eth0}" tx-udp-segmentation off
}

# bring_up HOST DEVICE [SUBNET]: with the address 10.0.SUBNET.N.
bring_up() {
    ip -n "$1" link set lo up
    ip -n "$1" link set "$2" up
    ip -n "$1" address add "10.0.${3:-0}.${1#h}/24" broadcast + dev "$2"
}

# plain_hosts COUNT [MTU]: h1, h2 and so on, with one NIC each.
plain_hosts() {
    local n
    for n in $(seq "$1"); do
        give_nic "$n" "h$n"
        ip -n "h$n" link set eth0 mtu "${2:-1500}"
        bring_up "h$n" eth0
    done
    for n in $(seq 2 "$1"); do await_ping h1 "10.0.0.$n"; done
}

await_ping() { eventually on "$1" ping -c 1 -W 1 "$2"; }

## RCP

# await_port HOST PID PORT: fails at once if that process has ended.
await_port() {
    has_bound_or_ended() { [[ ! -e /proc/$2 ]] || on "$1" rcp-ctl stat | grep -A 1 -F "($2)" | grep ":$3 "; }
    eventually has_bound_or_ended "$@" && [[ -e /proc/$2 ]]
}

# serve HOST FLAG...: starts `rcp-bench server` on port 7000, as process $server.
serve() {
    start "$1" rcp-bench server "${@:2}" >server.log 2>&1
    server=$!
    await_port "$1" "$server" 7000 || { cat server.log && return 1; }
}

whole_payload() { cat payload; }

# cat_arrives FROM TO FLAG...: sends the payload with rcp-cat. These variables change how:
#   port    the listener's, instead of 7100
#   source  a command that writes the payload
cat_arrives() {
    local from=$1 to=$2 port=${port:-7100} listener
    start "$to" rcp-cat --listen ":$port" "${@:3}" >received
    listener=$!
    if await_port "$to" "$listener" "$port" &&
        "${source:-whole_payload}" | on "$from" rcp-cat "$to:$port" "${@:3}"; then
        wait "$listener" && cmp payload received
    else
        stop "$listener"
        return 1
    fi
}

# cast_arrives FROM TO,TO... FLAG...: sends the payload with rcp-cast.
cast_arrives() {
    local from=$1 list=$2 host receivers=() flags=(--group guests --max-wait "${PATIENCE}s" "${@:3}")
    for host in ${list//,/ }; do
        rm -rf "cast.$host"
        start "$host" rcp-cast recv "${flags[@]}" "cast.$host"
        receivers+=($!)
    done
    on "$from" rcp-cast send "${flags[@]}" --to "$list" payload || { stop "${receivers[@]}" && return 1; }
    for host in ${list//,/ }; do
        wait "${receivers[0]}" && cmp payload "cast.$host/payload" || return 1
        receivers=("${receivers[@]:1}")
    done
}

# doctor HOST ARGUMENT...: a host that replies ends the wait.
doctor() { on "$1" rcp-ctl doctor --wait 20s "${@:2}"; }

## The hosts' other traffic

# ip_passes FROM TO ADDRESS: the longest frames pass both ways, and so does the payload by TCP.
ip_passes() {
    local from=$1 to=$2 address=$3 listener
    eventually on "$from" ping -c 1 -W 1 -s 1472 "$address" || return 1
    start "$to" nc -l -p 9000 -e sh -c 'cat >by_tcp'
    listener=$!
    if eventually on "$from" nc "$address" 9000 -e cat payload && eventually cmp payload by_tcp; then
        wait "$listener" && rm by_tcp
    else
        stop "$listener"
        return 1
    fi
}
