/* Preloaded, this makes a program see Linux 4.18 and glibc 2.28. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

int uname(struct utsname *names) {
    int result = syscall(SYS_uname, names);
    strcpy(names->release, "4.18.0");
    return result;
}

int syncfs(int fd) {
    syscall(SYS_syncfs, fd);
    return 0;
}

int fchmodat(int folder, const char *name, mode_t mode, int flags) {
    if (flags & AT_SYMLINK_NOFOLLOW) {
        errno = ENOTSUP;
        return -1;
    }
    return syscall(SYS_fchmodat, folder, name, mode);
}
