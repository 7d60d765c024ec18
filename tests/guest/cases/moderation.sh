# doctor reports interrupt moderation, also under other devices, and its remedy works as printed.
give_nic 1 h1 eth0
give_nic 2 h1 eth1
ip -n h1 link set eth0 up
ip -n h1 link add bond0 type bond mode active-backup miimon 100
ip -n h1 link set eth1 master bond0
ip -n h1 link set bond0 up
ip -n h1 link add v5 up link bond0 type vlan id 5

follow_remedy() {
    local command
    command=$(doctor h1 --interface "$1" | sed -En 's/.*`sudo (ethtool -C [^`]*)`.*/\1/p')
    [[ -n $command ]] && on h1 sh -c "$command"
}

for pair in 'eth0 eth0' 'v5 eth1'; do
    read -r interface nic <<<"$pair"
    check "$interface: $nic is named" \
        eventually prints "warn +moderation .* on $nic .*ethtool -C $nic " doctor h1 --interface "$interface"
    check "$interface: the remedy is taken" follow_remedy "$interface"
    check "$interface: and works" eventually prints 'ok +moderation' doctor h1 --interface "$interface"
done
