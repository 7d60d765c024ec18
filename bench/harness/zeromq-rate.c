/* ZeroMQ's rate of 64-byte messages, as its receiver counts it.
 *
 *   zeromq-rate pull ADDRESS            prints messages a second
 *   zeromq-rate push ADDRESS SECONDS
 *
 * Each message starts with its number, and an empty one ends the run. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

enum { MESSAGE_WORDS = 8, MESSAGES_PER_CLOCK_READ = 256 };

static int checked(int result) {
    if (result < 0) {
        fprintf(stderr, "zeromq-rate: %s\n", zmq_strerror(zmq_errno()));
        exit(1);
    }
    return result;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void push(void *socket, const char *address, double seconds) {
    uint64_t message[MESSAGE_WORDS] = {0};
    checked(zmq_connect(socket, address));
    for (double end = now() + seconds; now() < end;)
        for (int i = 0; i < MESSAGES_PER_CLOCK_READ; i++, message[0]++)
            checked(zmq_send(socket, message, sizeof message, 0));
    checked(zmq_send(socket, "", 0, 0));
}

static void pull(void *socket, const char *address) {
    uint64_t message[MESSAGE_WORDS], count = 0;
    double start = 0;
    checked(zmq_bind(socket, address));
    while (checked(zmq_recv(socket, message, sizeof message, 0)) > 0) {
        if (count == 0)
            start = now();
        if (message[0] != count++) {
            fputs("zeromq-rate: a message is missing\n", stderr);
            exit(1);
        }
    }
    printf("%.0f\n", count / (now() - start));
}

int main(int argc, char **argv) {
    int pushes = argc == 4 && strcmp(argv[1], "push") == 0;
    if (!pushes && !(argc == 3 && strcmp(argv[1], "pull") == 0)) {
        fputs("usage: zeromq-rate pull ADDRESS | push ADDRESS SECONDS\n", stderr);
        return 2;
    }
    void *context = zmq_ctx_new();
    void *socket = zmq_socket(context, pushes ? ZMQ_PUSH : ZMQ_PULL);
    if (pushes)
        push(socket, argv[2], atof(argv[3]));
    else
        pull(socket, argv[2]);
    zmq_close(socket);
    return checked(zmq_ctx_term(context));
}
