# The guest's only file system: an initramfs.

# The kernel loads the virtual devices' modules on demand, and init loads the NIC's.
GUEST_MODULES=(virtio_pci virtio_net e1000 e1000e igb vmxnet3 8021q bonding bridge ipvlan macvlan sch_netem)

# build_image KERNEL COMMANDS: writes the archive to standard output.
build_image() {
    local root=$SCRATCH/root.$1
    mkdir -p "$root"/{bin,dev,proc,run,sbin,sys,tmp,var}
    ln -s /run "$root/var/run"
    add_programs "$root" "$2"
    add_modules "$root" "$CACHE/$1"
    cp -r "$SUITE"/{init,lib.sh,cases} "$root"
    (cd "$root" && find . | cpio --create --format=newc --owner=0:0 --quiet)
}

add_programs() {
    local root=$1 commands=$2 name
    for name in rcp-bench rcp-cast rcp-cat rcp-ctl; do
        strip -o "$root/bin/$name" "$commands/$name"
    done
    for name in bash busybox ethtool ip setpriv tc; do
        cp "$(type -P "$name")" "$root/bin"
    done
    ldd "$root"/bin/* | awk '/^\t/ && $(NF - 1) ~ /^\// { print $(NF - 1) }' | sort -u |
        xargs cp --dereference --parents --target-directory="$root"
    for name in $(busybox --list); do
        [[ -e $root/bin/$name ]] || ln -s busybox "$root/bin/$name"
    done
    ln -s ../bin/busybox "$root/sbin/modprobe"
}

add_modules() {
    local root=$1 kernel=$2 release folder
    release=$(ls "$kernel/lib/modules")
    folder=$root/lib/modules/$release
    mkdir -p "$folder"
    cp "$kernel/lib/modules/$release"/modules.{order,builtin,builtin.modinfo} "$folder"
    modprobe --dirname "$kernel" --set-version "$release" --all --show-depends "${GUEST_MODULES[@]}" |
        awk '$1 == "insmod" { print $2 }' | sort -u | xargs cp --target-directory="$folder"
    find "$folder" -name '*.ko.xz' -exec xz --decompress {} +
    depmod --basedir "$root" "$release"
}
