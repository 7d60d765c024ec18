# What the suite takes from Debian 12's mirror.

# The suite that each kernel of the plan comes from. igb has had zero-copy since Linux 6.14.
declare -A KERNEL_SUITES=([stable]=bookworm [recent]=trixie-backports)

# apt_in SUITE TOOL ARGUMENT...: runs apt-get or apt-cache on bookworm and SUITE. The lists are kept
# apart, so that the machine's own sources stay as they are.
apt_in() {
    local suite=$1 tool=$2 state=$SCRATCH/apt/$1 mirror
    local options=(
        -qq --target-release "$suite"
        -o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/none"
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o APT::Sandbox::User=root
    )
    if [[ ! -d $state ]]; then
        mirror=$(debian_mirror)
        mkdir -p "$state"/{lists,none}
        printf '%s\n' bookworm bookworm-updates "$suite" | sort -u |
            sed "s|.*|deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror & main|" \
                >"$state/sources.list"
        apt-get "${options[@]}" update --error-on=any >&2
    fi
    "$tool" "${options[@]}" "${@:3}"
}

debian_mirror() {
    # shellcheck disable=SC2016 # This is apt's own notation.
    apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' 'Component: main' |
        sed -n 1p | grep . || {
        echo "apt has no source for bookworm, and the guest suite needs Debian 12" >&2
        return 1
    }
}

install_tools() {
    local tools=(binutils busybox cpio ethtool iproute2 kmod xz-utils)
    export DEBIAN_FRONTEND=noninteractive
    if ! hash strip busybox cpio ethtool ip depmod xz 2>/dev/null; then
        apt-get update -qq
        apt-get install -qq --no-install-recommends --no-remove "${tools[@]}"
    fi
    # The QEMU of bookworm itself has no igb.
    if [[ $(qemu-system-x86_64 -device help 2>&1) != *'name "igb"'* ]]; then
        apt_in bookworm-backports apt-get install --no-install-recommends --no-remove qemu-system-x86
    fi
}

# fetch_kernel KERNEL: unpacks it into the cache, unless it is there.
fetch_kernel() {
    local suite=${KERNEL_SUITES[$1]} unpacked=$CACHE/$1.partial release packages package
    [[ ! -d $CACHE/$1 ]] || return 0
    release=$(apt_in "$suite" apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: linux-image-//p')
    # Newer kernels come in several packages.
    packages=$(apt_in "$suite" apt-cache pkgnames linux- | grep -Fx -f <(printf "linux-%s-$release\n" image base binary modules))
    rm -rf "$unpacked" && mkdir "$unpacked"
    for package in $packages; do
        (cd "$SCRATCH" && apt_in "$suite" apt-get download "$package")
        dpkg-deb --extract "$SCRATCH/${package}"_*.deb "$unpacked"
    done
    # Bookworm's depmod looks in /lib alone.
    [[ -e $unpacked/lib ]] || ln -s usr/lib "$unpacked/lib"
    find "$unpacked" -type f -name 'vmlinuz*' -exec mv {} "$unpacked/kernel" \; -quit
    depmod --basedir "$unpacked" "$release"
    mv "$unpacked" "$CACHE/$1"
}
