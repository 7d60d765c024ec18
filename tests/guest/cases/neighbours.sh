# Whatever becomes of a process on the xdp link, its host's other traffic gets through.
# Argument: the mode that the link takes when nothing limits it.
mode=$1
plain_hosts 2

is_unharmed() { ip_passes h1 h2 10.0.0.2 && cat_arrives h1 h2; }

# Each name draws a dozen echoes or more, and together they are more than any receive ring holds.
flood() {
    # shellcheck disable=SC2046
    exits 1 'no reply' on h1 rcp-ctl doctor --wait 3s $(yes '[02:00:00:00:00:02]:7000' | head -n 512)
}

has_overflowed() { on h2 rcp-ctl stat --json | grep -E '"receive_overflows": ?[1-9]'; }

# A driver that is short of buffers polls for ever, and a sleeping process leaves it so.
is_quiet() {
    polls() { awk '$1 == "NET_RX:" { print $2 + $3 }' /proc/softirqs; }
    local before
    before=$(polls) && sleep 1
    (($(polls) - before < 100))
}

try_server() {
    check "$1: idle" is_unharmed
    check "$1: the driver rests" eventually is_quiet
    check "$1: busy" on h1 rcp-bench bw h2:7000 --time 0.2s --size 64KiB
    kill -STOP "$server"
    check "$1: stopped, it is flooded" flood
    check "$1: stopped" is_unharmed
    kill -CONT "$server"
    check "$1: its ring had been full" eventually has_overflowed
    check "$1: resumed, it serves" on h1 rcp-bench lat h2:7000 --time 0.2s
    stop "$server"
    check "$1: killed" is_unharmed
}

serve h2 --link xdp
check "the mode is $mode" prints "\($mode" on h2 rcp-ctl stat
try_server "defaults"

# The NIC's longest ring, and a process that may lock too little memory to fill it.
[[ $DRIVER != igb ]] || on h2 ethtool -G eth0 rx 4096
start h2 bash -c 'ulimit -l 4096 && exec setpriv --bounding-set -ipc_lock rcp-bench server --link xdp' >server.log 2>&1
server=$!
await_port h2 "$server" 7000
try_server "little memory"
