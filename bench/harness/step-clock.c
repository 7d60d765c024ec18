/* Preloaded, it replaces every clock with one that advances only when it is read.
 *
 * Under callgrind a program is so slow that its timers would fire in every round trip. With this
 * clock it takes the same path as at full speed, and the same one each time.
 */
#include <time.h>

enum { STEP_NANOS = 500, SECOND = 1000000000 };

/* Far ahead of the kernel's monotonic clock, so that no timer that is set from it ever expires.
 * And far behind the time of day, so that no frame seems to have waited since it was stamped. */
static long long nanos = 10LL * 365 * 86400 * SECOND;

int clock_gettime(clockid_t clock, struct timespec *now) {
    (void)clock;
    long long time = __atomic_add_fetch(&nanos, STEP_NANOS, __ATOMIC_RELAXED);
    *now = (struct timespec){.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
    return 0;
}
