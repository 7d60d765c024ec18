// What MPI promises, checked among any number of ranks from three up. It prints "ok" at the end.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(holds) ((holds) || (fprintf(stderr, "line %d fails\n", __LINE__), MPI_Abort(MPI_COMM_WORLD, 1)))

enum { LONG = 1 << 20 };
static int rank, size, next, previous, own[LONG], got[LONG];

static void fill(int *data, int seed) {
    for (int at = 0; at < LONG; at++) data[at] = seed * 7919 + at;
}

static void require_filled(int *data, int count, int seed) {
    for (int at = 0; at < count; at++) REQUIRE(data[at] == seed * 7919 + at);
}

static void messages(void) {
    MPI_Status status;
    MPI_Request request;
    MPI_Message message;
    int count, is_cancelled;
    for (int len = 0; len <= LONG; len = len * 8 + 1) {
        MPI_Isend(own, len, MPI_INT, next, len % 1000, MPI_COMM_WORLD, &request);
        MPI_Mprobe(previous, MPI_ANY_TAG, MPI_COMM_WORLD, &message, &status);
        MPI_Get_count(&status, MPI_INT, &count);
        REQUIRE(count == len && status.MPI_TAG == len % 1000);
        MPI_Mrecv(got, len, MPI_INT, &message, &status);
        MPI_Wait(&request, &status);
        require_filled(got, len, previous);
        MPI_Sendrecv(own, len, MPI_INT, rank, 0, got, len, MPI_INT, rank, 0, MPI_COMM_WORLD, &status);
        require_filled(got, len, rank);
    }
    MPI_Irecv(got, 1, MPI_INT, MPI_ANY_SOURCE, 5000, MPI_COMM_WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    REQUIRE(is_cancelled);
}

// Far more than the receiver has credit for must be passed over to reach the last.
static void unexpected_messages(void) {
    enum { COUNT = 3000, LEN = 256 };
    static MPI_Request requests[COUNT + 1];
    for (int at = 0; at <= COUNT; at++) MPI_Isend(own + at, LEN, MPI_INT, next, at == COUNT, MPI_COMM_WORLD, requests + at);
    for (int at = -1; at < COUNT; at++) {
        MPI_Recv(got, LEN, MPI_INT, previous, at < 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        REQUIRE(got[0] == previous * 7919 + (at < 0 ? COUNT : at));
    }
    MPI_Waitall(COUNT + 1, requests, MPI_STATUSES_IGNORE);
}

static void collectives(MPI_Comm comm) {
    int place, count;
    MPI_Datatype strided;
    MPI_Comm_rank(comm, &place);
    MPI_Comm_size(comm, &count);
    for (int len = 1; len <= LONG; len *= 32) {
        fill(got, place);
        MPI_Bcast(got, len, MPI_INT, count - 1, comm);
        require_filled(got, len, count - 1);
        fill(got, place);
        MPI_Allreduce(MPI_IN_PLACE, got, len, MPI_INT, MPI_MAX, comm);
        require_filled(got, len, count - 1);
        double one = 1, sum;
        MPI_Allreduce(&one, &sum, 1, MPI_DOUBLE, MPI_SUM, comm);
        REQUIRE(sum == count);
        MPI_Barrier(comm);
    }
    // The root has every other element, and the rest have them in a row.
    MPI_Type_vector(100, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    fill(got, place);
    MPI_Bcast(got, place ? 100 : 1, place ? MPI_INT : strided, 0, comm);
    REQUIRE(got[99] == (place ? 198 : 99));
    MPI_Type_free(&strided);
}

// Rank 0 reaches the barrier only once rank 1's MPI has taken its message, inside the barrier.
static void progress_within_a_collective(void) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 1) MPI_Irecv(got, LONG, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
    if (rank == 0) MPI_Ssend(own, LONG, MPI_INT, 1, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void one_sided(void) {
    MPI_Win window;
    int one = 1, old, *memory = calloc(LONG + 1, sizeof(int));
    MPI_Win_create(memory, (LONG + 1) * sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(own, LONG, MPI_INT, next, 0, LONG, MPI_INT, window);
    MPI_Accumulate(&one, 1, MPI_INT, 0, LONG, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    require_filled(memory, LONG, previous);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, window);
    MPI_Get(got, LONG, MPI_INT, next, 0, LONG, MPI_INT, window);
    MPI_Fetch_and_op(&one, &old, MPI_INT, 0, LONG, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    require_filled(got, LONG, rank);
    REQUIRE(size <= old && old < 2 * size);
    MPI_Win_free(&window);
    REQUIRE(rank != 0 || memory[LONG] == 2 * size);
}

int main(int argc, char **argv) {
    MPI_Comm half;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    fill(own, rank);
    messages();
    MPI_Barrier(MPI_COMM_WORLD);
    unexpected_messages();
    collectives(MPI_COMM_WORLD);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    collectives(half);
    MPI_Comm_free(&half);
    progress_within_a_collective();
    one_sided();
    if (rank == 0) puts("ok");
    return MPI_Finalize();
}
