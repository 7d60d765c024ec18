// Times one kind of MPI call, and prints one number on rank 0.
// Usage: mpi-timings round-trip|rate|bulk|get|barrier|broadcast|all-reduce BYTES SECONDS

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WINDOW = 64 };
static int rank, ranks, bytes;
static char *out, *in;

static void require(int holds) {
    if (!holds) fputs("wrong data has arrived\n", stderr), MPI_Abort(MPI_COMM_WORLD, 1);
}

// The first and the last byte say which round a message is of.
static void stamp(char *message, int round) { message[0] = message[bytes - 1] = round; }
static void check(char *message, char round) { require(message[0] == round && message[bytes - 1] == round); }

static void round_trip(int round) {
    stamp(out, round);
    if (rank == 0) MPI_Send(out, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(in, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    check(in, round);
}

// As in the OSU benchmarks: a window of messages from one buffer into one, and then an answer.
static void flood(int round) {
    MPI_Request requests[WINDOW];
    stamp(out, round);
    for (int at = 0; at < WINDOW; at++)
        if (rank == 0) MPI_Isend(out, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, requests + at);
        else MPI_Irecv(in, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, requests + at);
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Recv(in, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else check(in, round), MPI_Send(out, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

static void barrier(int round) { (void)round, MPI_Barrier(MPI_COMM_WORLD); }

static void broadcast(int round) {
    stamp(in, rank == 0 ? round : ~round);
    MPI_Bcast(in, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
    check(in, round);
}

static void all_reduce(int round) {
    int last = bytes / sizeof(float) - 1;
    ((float *)out)[last] = round % 100;
    MPI_Allreduce(out, in, last + 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    require(((float *)in)[last] == round % 100 * ranks);
}

// The seconds of one call. The number of calls doubles until they fill the time.
static double timed(void (*call)(int), double least) {
    call(0);
    for (int count = 1;; count *= 2) {
        MPI_Barrier(MPI_COMM_WORLD);
        double took = -MPI_Wtime();
        for (int round = 0; round < count; round++) call(round);
        MPI_Barrier(MPI_COMM_WORLD);
        took += MPI_Wtime();
        MPI_Bcast(&took, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (took >= least / 2) return took / count;
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The mean seconds of a get, while rank 1 computes for that long and makes no call.
static double get(double seconds) {
    MPI_Win window;
    stamp(out, 7);
    MPI_Win_create(out, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(MPI_COMM_WORLD);
    double began = now(), count = 0;
    while (now() - began < (rank == 0 ? 0.9 : 1) * seconds)
        if (rank == 0) {
            stamp(in, 0);
            MPI_Get(in, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
            MPI_Win_flush(1, window);
            check(in, 7), count++;
        }
    double took = now() - began;
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return took / count;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const char *work = argv[1];
    double seconds = atof(argv[3]), figure;
    bytes = atoi(argv[2]), out = calloc(1, bytes), in = calloc(1, bytes);
    if (!strcmp(work, "round-trip")) figure = timed(round_trip, seconds) * 1e6;
    else if (!strcmp(work, "rate")) figure = WINDOW / timed(flood, seconds) / 1e6;
    else if (!strcmp(work, "bulk")) figure = 8.0 * WINDOW * bytes / timed(flood, seconds) / 1e9;
    else if (!strcmp(work, "get")) figure = get(seconds) * 1e6;
    else if (!strcmp(work, "barrier")) figure = timed(barrier, seconds) * 1e6;
    else figure = timed(!strcmp(work, "broadcast") ? broadcast : all_reduce, seconds);
    if (rank == 0) printf("%g\n", figure);
    return MPI_Finalize();
}
