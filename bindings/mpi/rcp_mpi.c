// Gives MPI_Barrier, MPI_Bcast and MPI_Allreduce to RCP, through MPI's profiling interface.
// Every rank must choose alike between RCP and MPI, so a choice rests only on what they agree on.

#include <limits.h>
#include <mpi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The functions of src/lib.rs.
struct card {
    uint64_t context;
    unsigned char name[56];
};
void *rcp_mpi_open(void (*idle)(void));
void rcp_mpi_close(void *network);
void rcp_mpi_card(void *network, struct card *card);
void *rcp_mpi_join(void *network, const struct card *cards, size_t count);
void rcp_mpi_leave(void *communicator);
bool rcp_mpi_barrier(void *communicator);
bool rcp_mpi_broadcast(void *communicator, size_t root, void *data, size_t len);
bool rcp_mpi_all_reduce(void *communicator, void *data, size_t len, size_t datatype, size_t op);

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// Joining costs a few collectives, which a communicator that is hardly used would not repay.
enum { CALLS_BEFORE_JOINING = 4, BYTES_WORTH_JOINING = 64 << 10 };

// An attribute of each communicator that has had one of our calls.
struct entry {
    MPI_Comm comm;
    int calls;
    bool is_decided;
    // Null if its collectives are left to MPI.
    void *rcp;
    struct entry *next;
};

static pthread_once_t once = PTHREAD_ONCE_INIT, network_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry *entries;
static int key = MPI_KEYVAL_INVALID;
static MPI_Comm silent;
static void *network;

// Another rank may need this one's MPI to move before it can come to the collective.
static void keep_mpi_going(void) {
    int found;
    PMPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, silent, &found, MPI_STATUS_IGNORE);
}

static int forget(MPI_Comm comm, int keyval, void *value, void *extra) {
    (void)comm, (void)keyval, (void)extra;
    struct entry *entry = value, **link = &entries;
    pthread_mutex_lock(&lock);
    while (*link != entry) link = &(*link)->next;
    *link = entry->next;
    pthread_mutex_unlock(&lock);
    rcp_mpi_leave(entry->rcp);
    free(entry);
    return MPI_SUCCESS;
}

static void create_key(void) { PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget, &key, NULL); }

static void open_network(void) {
    PMPI_Comm_split(MPI_COMM_SELF, 0, 0, &silent);
    network = rcp_mpi_open(keep_mpi_going);
}

static bool holds_everywhere(int holds, MPI_Comm comm) {
    return PMPI_Allreduce(MPI_IN_PLACE, &holds, 1, MPI_INT, MPI_MIN, comm) == MPI_SUCCESS && holds;
}

// On one host MPI's shared memory is faster.
static bool spans_hosts(MPI_Comm comm, int size) {
    MPI_Comm host;
    int neighbours;
    PMPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    PMPI_Comm_size(host, &neighbours);
    PMPI_Comm_free(&host);
    return neighbours < size;
}

static void *join(MPI_Comm comm) {
    int size;
    PMPI_Comm_size(comm, &size);
    if (!spans_hosts(comm, size)) return NULL;
    pthread_once(&network_once, open_network);
    struct card own, *cards = malloc(size * sizeof own);
    void *joined = NULL;
    if (holds_everywhere(network && cards, comm)) {
        rcp_mpi_card(network, &own);
        PMPI_Allgather(&own, sizeof own, MPI_BYTE, cards, sizeof own, MPI_BYTE, comm);
        joined = rcp_mpi_join(network, cards, size);
        if (!holds_everywhere(joined != NULL, comm)) rcp_mpi_leave(joined), joined = NULL;
    }
    free(cards);
    return joined;
}

// The communicator of RCP for a collective of so many bytes, or null.
static void *rcp_for(MPI_Comm comm, size_t bytes) {
    struct entry *entry;
    int is_found, is_inter;
    pthread_once(&once, create_key);
    if (comm == MPI_COMM_NULL || PMPI_Comm_get_attr(comm, key, &entry, &is_found) != MPI_SUCCESS) return NULL;
    if (!is_found) {
        if (!(entry = calloc(1, sizeof *entry))) PMPI_Abort(comm, MPI_ERR_NO_MEM);
        PMPI_Comm_test_inter(comm, &is_inter);
        pthread_mutex_lock(&lock);
        *entry = (struct entry){.comm = comm, .is_decided = is_inter, .next = entries};
        entries = entry;
        pthread_mutex_unlock(&lock);
        PMPI_Comm_set_attr(comm, key, entry);
    }
    if (!entry->is_decided && (++entry->calls > CALLS_BEFORE_JOINING || bytes >= BYTES_WORTH_JOINING)) {
        entry->is_decided = true;
        entry->rcp = join(comm);
    }
    return entry->rcp;
}

static int result(bool has_succeeded, MPI_Comm comm) {
    if (!has_succeeded) PMPI_Comm_call_errhandler(comm, MPI_ERR_OTHER);
    return has_succeeded ? MPI_SUCCESS : MPI_ERR_OTHER;
}

// Zero also stands for arguments that MPI is to refuse.
static size_t bytes_of(int count, MPI_Datatype type) {
    MPI_Count size;
    return count > 0 && type != MPI_DATATYPE_NULL && PMPI_Type_size_x(type, &size) == MPI_SUCCESS ? count * size : 0;
}

static bool is_plain(MPI_Datatype type) {
    int integers, addresses, types, combiner, size;
    MPI_Aint lower, extent;
    PMPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
    PMPI_Type_size(type, &size);
    PMPI_Type_get_extent(type, &lower, &extent);
    return combiner == MPI_COMBINER_NAMED && size == extent;
}

// Its place among the signed, the unsigned and the floating types of 1, 2, 4 and 8 bytes, or -1.
static int datatype_number(MPI_Datatype type) {
    const MPI_Datatype kinds[][10] = {
        {MPI_SIGNED_CHAR, MPI_SHORT, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_INT8_T, MPI_INT16_T, MPI_INT32_T,
         MPI_INT64_T, MPI_INTEGER},
        {MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG,
         MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T},
        {MPI_FLOAT, MPI_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION},
    };
    const int first_of_kind[] = {0, 4, 6};
    size_t size = bytes_of(1, type);
    for (int kind = 0; kind < COUNT(kinds); kind++)
        for (int at = 0; at < COUNT(kinds[kind]); at++)
            if (kinds[kind][at] == type && size && size <= 8) return first_of_kind[kind] + __builtin_ctzl(size);
    return -1;
}

static int op_number(MPI_Op op, int datatype) {
    const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR};
    const int defined = datatype < 0 ? 0 : datatype < 8 ? COUNT(ops) : 4;
    for (int at = 0; at < defined; at++)
        if (ops[at] == op) return at;
    return -1;
}

int MPI_Barrier(MPI_Comm comm) {
    void *rcp = rcp_for(comm, 0);
    return rcp ? result(rcp_mpi_barrier(rcp), comm) : PMPI_Barrier(comm);
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    size_t len = bytes_of(count, type);
    void *rcp = len && len <= INT_MAX && root >= 0 ? rcp_for(comm, len) : NULL;
    if (!rcp) return PMPI_Bcast(buffer, count, type, root, comm);
    if (is_plain(type)) return result(rcp_mpi_broadcast(rcp, root, buffer, len), comm);

    // Ranks may describe the same bytes by different types, so this cannot be left to MPI.
    int rank, position = 0;
    void *packed = malloc(len);
    PMPI_Comm_rank(comm, &rank);
    bool is_done = packed &&
                   (rank != root || PMPI_Pack(buffer, count, type, packed, len, &position, comm) == MPI_SUCCESS) &&
                   rcp_mpi_broadcast(rcp, root, packed, len) &&
                   (rank == root || PMPI_Unpack(packed, len, &position, buffer, count, type, comm) == MPI_SUCCESS);
    free(packed);
    return result(is_done, comm);
}

int MPI_Allreduce(const void *own, void *all, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    int datatype = datatype_number(type), reduction = op_number(op, datatype);
    size_t len = reduction < 0 ? 0 : bytes_of(count, type);
    void *rcp = len ? rcp_for(comm, len) : NULL;
    if (!rcp) return PMPI_Allreduce(own, all, count, type, op, comm);
    if (own != MPI_IN_PLACE) memmove(all, own, len);
    return result(rcp_mpi_all_reduce(rcp, all, len, datatype, reduction), comm);
}

// An endpoint that is not closed passes for dead.
int MPI_Finalize(void) {
    while (entries) PMPI_Comm_delete_attr(entries->comm, key);
    rcp_mpi_close(network);
    network = NULL;
    return PMPI_Finalize();
}
