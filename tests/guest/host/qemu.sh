# The emulated machine. Its three NICs share a hub inside QEMU, which leads nowhere else.

# A guest that hangs is stopped after this long.
GUEST_TIMEOUT=15m

# QEMU's device for each driver. virtio_net has zero-copy only if it uses the DMA interface.
declare -A NIC_DEVICES=(
    [virtio_net]=virtio-net-pci,disable-legacy=on,iommu_platform=on
    [e1000]=e1000
    [e1000e]=e1000e
    [igb]=igb
    [vmxnet3]=vmxnet3
)

# boot KERNEL IMAGE DRIVER 'CASE ARGUMENT...': prints the guest's console until it ends.
boot() {
    local kernel=$1 image=$2 driver=$3 test_case=$4 nics=() n
    for n in 0 1 2; do
        nics+=(
            -netdev "hubport,id=cable$n,hubid=0"
            -device "pcie-root-port,id=slot$n,chassis=$n"
            -device "${NIC_DEVICES[$driver]},netdev=cable$n,bus=slot$n,mac=02:00:00:00:00:0$((n + 1)),romfile="
        )
    done
    # Software emulation runs anywhere. With two processors, igb has two queues. They share a thread,
    # because on two QEMU can run stale code while the kernel patches itself, which makes it panic.
    timeout --foreground "$GUEST_TIMEOUT" qemu-system-x86_64 \
        -machine q35 -accel tcg,thread=single -cpu max -smp 2 -m 1G \
        -nodefaults -display none -serial stdio -no-reboot "${nics[@]}" \
        -kernel "$CACHE/$kernel/kernel" -initrd "$image" \
        -append "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests -- $driver $test_case" \
        </dev/null | stdbuf --output=L tr -d '\r'
}
