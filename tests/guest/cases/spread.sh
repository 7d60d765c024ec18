# A bond that hashes each flow to one member. One session must use both.
give_nic 1 h1 eth0
give_nic 3 h1 eth1
give_nic 2 h2
ip -n h1 link add bond0 type bond mode balance-xor xmit_hash_policy layer3+4 miimon 100
ip -n h1 link set eth0 master bond0
ip -n h1 link set eth1 master bond0
bring_up h1 bond0
bring_up h2 eth0
await_ping h1 10.0.0.2

bytes_sent() { on h1 awk -v name="$1:" '$1 == name { print $10 }' /proc/net/dev; }

# Eight source ports all hash to one member once in 128 processes, so this may take another.
spreads() {
    local first second
    first=$(bytes_sent eth0) second=$(bytes_sent eth1)
    on h1 rcp-bench bw h2:7000 --time 2s "$@" || return 1
    first=$(($(bytes_sent eth0) - first)) second=$(($(bytes_sent eth1) - second))
    echo "the members sent $first and $second bytes"
    ((first * 20 > second && second * 20 > first))
}

for link in auto udp; do
    export RCP_LINK=$link
    check "$link: the payload arrives" cat_arrives h1 h2
    serve h2
    check "$link: both members carry one session" eventually spreads
    stop "$server"
done
