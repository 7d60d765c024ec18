# An active-backup bond, whose active member fails in the middle of a transfer.
# Argument: fail_over_mac. With `active`, the bond takes the MAC address of its new active member.
give_nic 1 h1 eth0
give_nic 3 h1 eth1
give_nic 2 h2
ip -n h1 link add bond0 type bond mode active-backup miimon 100 fail_over_mac "$1"
ip -n h1 link set eth0 master bond0
ip -n h1 link set eth1 master bond0
bring_up h1 bond0
bring_up h2 eth0
await_ping h1 10.0.0.2

active_member() { ip -n h1 -details link show bond0 | sed -En 's/.*active_slave (eth.).*/\1/p'; }
has_left() { [[ $(active_member) == eth[^${1#eth}] ]]; }
members_are_up() { [[ $(on h1 grep -c 'MII Status: up' /proc/net/bonding/bond0) == 3 ]]; }

fail_over() {
    local member
    eventually members_are_up || return 1
    member=$(active_member)
    ip -n h1 link set "$member" down
    eventually has_left "$member" && ip -n h1 link set "$member" up
}

payload_with_failover() {
    head -c 500000 payload
    eventually test -s received >&2 && fail_over >&2 && tail -c +500001 payload
}

for link in auto packet udp xdp; do
    export RCP_LINK=$link
    check "$link: to the bond" cat_arrives h2 h1
    source=payload_with_failover check "$link: to the bond, through a failover" cat_arrives h2 h1
    source=payload_with_failover check "$link: from the bond, through a failover" cat_arrives h1 h2

    serve h1
    fail_over
    check "$link: an idle server is found at the first try after a failover" \
        on h2 rcp-bench lat h1:7000 --time 0.2s
    stop "$server"
done

unset RCP_LINK
check "rcp-cast to the bond" cast_arrives h2 h1
serve h2
check "doctor says what xdp does on a bond, and probes through it" \
    prints 'warn +xdp .*bond.*replies on the xdp link of bond0' doctor h1 h2:7000 --link xdp
check "a member is refused" exits 1 'part of a bond' on h1 rcp-cat h2:7000 --interface eth0
