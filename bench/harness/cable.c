// A long cable between the taps near and far, for kernels that have no netem.
//
//     cable MBPS QUEUE_BYTES POLICED LOSS JITTER_US REORDER_US DELAY_US LATER_DELAY_US
//
// Each direction has all of these. POLICED makes the queue the burst of a policer, which delays
// nothing. Jitter keeps the order of frames. SIGUSR1 swaps the two delays.

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

// Frames wait in a timing wheel, which spans two seconds.
enum { TICK_US = 16, TICKS = 1 << 17, MAX_FRAME = 1600, READS_PER_TURN = 256 };
// The longest that the wheel waits, in ticks, and the shortest, which spares the cores.
enum { LONGEST_SLEEP = 1024, SHORTEST_SLEEP = 2 };

struct frame {
    struct frame *next;
    int tap;
    ssize_t length;
    char bytes[MAX_FRAME];
};

struct direction {
    int from, to;
    double busy_until, last_arrival;
};

static struct { struct frame *first, *last; } wheel[TICKS];
// Every frame that was due before this tick has been delivered.
static int64_t cursor;
static struct frame *spare;

static double mbps, queue_bytes, policed, loss, jitter, reorder, delays[2];
static volatile sig_atomic_t route;

static void change_route(int signal) {
    (void)signal;
    route = !route;
}

static double micros(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int make_tap(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) < 0) err(1, "cannot make the tap %s", name);
    return tap;
}

// Puts the spare frame into the wheel, unless the cable loses it.
static void carry(struct direction *way, double now) {
    double backlog = MAX(way->busy_until - now, 0), bytes_per_us = mbps / 8;
    if (drand48() < loss || backlog * bytes_per_us > queue_bytes) return;
    way->busy_until = now + backlog + spare->length / bytes_per_us;
    double arrival = (policed ? now : way->busy_until) + delays[route] + jitter * drand48();
    way->last_arrival = MAX(way->last_arrival, arrival);

    int64_t tick = (way->last_arrival + reorder * drand48()) / TICK_US;
    if (tick - cursor >= TICKS) errx(1, "a frame would be under way for over two seconds");
    size_t slot = MAX(tick, cursor) % TICKS;
    spare->tap = way->to;
    spare->next = NULL;
    *(wheel[slot].first ? &wheel[slot].last->next : &wheel[slot].first) = spare;
    wheel[slot].last = spare;
    spare = NULL;
}

// Returns whether there was a frame.
static bool take_in(struct direction *way) {
    for (int turn = 0; turn < READS_PER_TURN; turn++) {
        if (!spare && !(spare = malloc(sizeof *spare))) err(1, "no memory for a frame");
        if ((spare->length = read(way->from, spare->bytes, MAX_FRAME)) < 0) return turn > 0;
        carry(way, micros());
    }
    return true;
}

static void deliver_due(void) {
    for (int64_t now = micros() / TICK_US; cursor < now; cursor++) {
        for (struct frame *frame; (frame = wheel[cursor % TICKS].first); free(frame)) {
            wheel[cursor % TICKS].first = frame->next;
            // A tap that is down refuses the frame, as a cable without a carrier would.
            (void)!write(frame->tap, frame->bytes, frame->length);
        }
    }
}

int main(int count, char **words) {
    double *settings[] = {&mbps, &queue_bytes, &policed, &loss, &jitter, &reorder, delays, delays + 1};
    if (count != 9) errx(2, "see the top of cable.c for the arguments");
    for (int index = 1; index < count; index++) *settings[index - 1] = atof(words[index]);

    int near = make_tap("near"), far = make_tap("far");
    struct direction ways[] = {{.from = near, .to = far}, {.from = far, .to = near}};
    struct pollfd polled[] = {{.fd = near, .events = POLLIN}, {.fd = far, .events = POLLIN}};
    signal(SIGUSR1, change_route);
    prctl(PR_SET_TIMERSLACK, 1);
    cursor = micros() / TICK_US;
    puts("ready");
    fflush(stdout);

    for (;;) {
        bool is_busy = take_in(&ways[0]) | take_in(&ways[1]);
        deliver_due();
        long ticks = 0;
        while (!is_busy && ticks < LONGEST_SLEEP && !wheel[(cursor + ticks) % TICKS].first) ticks++;
        struct timespec sleep = {.tv_nsec = MAX(ticks + 1, SHORTEST_SLEEP) * TICK_US * 1000};
        // Woken by every frame, the cable would take the core from a sender in mid-batch.
        ppoll(polled, is_busy ? 0 : 2, &sleep, NULL);
    }
}
