// For LD_PRELOAD: holds socket buffers to what an ordinary user gets from an untuned kernel.
// The limits themselves are the whole machine's, and cannot be set for one network namespace.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/param.h>
#include <sys/socket.h>

// The default of net.core.rmem_max and wmem_max.
enum { LIMIT = 212992 };

int setsockopt(int socket, int level, int name, const void *value, socklen_t length) {
    __typeof__(setsockopt) *real = dlsym(RTLD_NEXT, "setsockopt");
    int receives = name == SO_RCVBUF || name == SO_RCVBUFFORCE;
    int sends = name == SO_SNDBUF || name == SO_SNDBUFFORCE;
    if (level != SOL_SOCKET || !(receives || sends)) return real(socket, level, name, value, length);
    int size = MIN(*(const int *)value, LIMIT);
    return real(socket, level, receives ? SO_RCVBUF : SO_SNDBUF, &size, sizeof size);
}
