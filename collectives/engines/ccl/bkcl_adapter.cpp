// BKCL behind a fixed C interface, in NCCL's order of arguments. The compiler is given the site's bkcl.h with
// -include, and every number, size and linkage comes from there.

#include <cstddef>
#include <cstring>

// Older releases have no bfloat16. A name qualified with :: is looked for here only if the header lacks it.
#ifdef BKCL_BFLOAT16
#define OPTIONAL_BFLOAT16 BKCL_BFLOAT16
#else
namespace absent {
constexpr std::nullptr_t BKCL_BFLOAT16 = nullptr;
}
using namespace absent;
#define OPTIONAL_BFLOAT16 ::BKCL_BFLOAT16
#endif

namespace {

using DataType = decltype(BKCL_FLOAT);
using Op = decltype(BKCL_ADD);

// Becomes whichever pointer type the header asks for.
struct Pointer {
    void* address;
    template <class T> operator T*() const { return static_cast<T*>(address); }
};

// Success need not be 0, so a failure may be. Here 0 is success, and a failure is twice its code plus one.
template <class Result> int outcome(Result result) {
    return result == BKCL_SUCCESS ? 0 : 2 * static_cast<int>(result) + 1;
}

template <class Value> bool give(Value value, int* out) {
    *out = static_cast<int>(value);
    return true;
}

[[maybe_unused]] bool give(std::nullptr_t, int*) { return false; }

// Older releases cannot abort. The first of these exists only if the header declares the function.
template <class Context> auto abort_if_able(Context context, int) -> decltype(bkcl_comm_abort(context), void()) {
    bkcl_comm_abort(context);
}

template <class Context> void abort_if_able(Context, long) {}

}  // namespace

extern "C" {

bool dlaunch_constant(const char* name, int* out) {
    auto is = [name](const char* other) { return std::strcmp(name, other) == 0; };
    if (is("id_bytes")) return give(sizeof(BKCLUniqueId), out);
    if (is("uint8")) return give(BKCL_UINT8, out);
    if (is("int32")) return give(BKCL_INT32, out);
    if (is("int64")) return give(BKCL_INT64, out);
    if (is("float16")) return give(BKCL_FLOAT16, out);
    if (is("bfloat16")) return give(OPTIONAL_BFLOAT16, out);
    if (is("float32")) return give(BKCL_FLOAT, out);
    if (is("float64")) return give(BKCL_FLOAT64, out);
    if (is("sum")) return give(BKCL_ADD, out);
    if (is("prod")) return give(BKCL_PRODUCT, out);
    if (is("min")) return give(BKCL_MIN, out);
    if (is("max")) return give(BKCL_MAX, out);
    return false;
}

int dlaunch_make_id(void* bytes) {
    BKCLUniqueId id{};
    int code = outcome(bkcl_get_unique_id(&id));
    std::memcpy(bytes, &id, sizeof id);
    return code;
}

int dlaunch_connect(BKCLContext_t** comm, int rank, int size, const void* bytes) {
    BKCLUniqueId id;
    std::memcpy(&id, bytes, sizeof id);
    BKCLContext_t context{};
    int code = outcome(bkcl_init_rank(&context, rank, size, &id));
    if (code == 0) *comm = new BKCLContext_t(context);
    return code;
}

int dlaunch_destroy(BKCLContext_t* comm) {
    int code = outcome(bkcl_destroy_context(*comm));
    delete comm;
    return code;
}

void dlaunch_abort(BKCLContext_t* comm) {
    abort_if_able(*comm, 0);
    delete comm;
}

int dlaunch_group_start() { return outcome(bkcl_group_start()); }

int dlaunch_group_end() { return outcome(bkcl_group_end()); }

int dlaunch_all_reduce(void* send, void* recv, size_t count, int dtype, int op, BKCLContext_t* comm,
                       void* stream) {
    return outcome(bkcl_all_reduce(*comm, send, recv, count, DataType(dtype), Op(op), Pointer{stream}));
}

int dlaunch_reduce(void* send, void* recv, size_t count, int dtype, int op, int root, BKCLContext_t* comm,
                   void* stream) {
    return outcome(bkcl_reduce(*comm, send, recv, count, DataType(dtype), Op(op), root, Pointer{stream}));
}

int dlaunch_reduce_scatter(void* send, void* recv, size_t count, int dtype, int op, BKCLContext_t* comm,
                           void* stream) {
    return outcome(bkcl_reduce_scatter(*comm, send, recv, count, DataType(dtype), Op(op), Pointer{stream}));
}

int dlaunch_broadcast(void* send, void* recv, size_t count, int dtype, int root, BKCLContext_t* comm,
                      void* stream) {
    return outcome(bkcl_broadcast(*comm, send, recv, count, DataType(dtype), root, Pointer{stream}));
}

int dlaunch_all_gather(void* send, void* recv, size_t count, int dtype, BKCLContext_t* comm, void* stream) {
    return outcome(bkcl_all_gather(*comm, send, count, recv, DataType(dtype), Pointer{stream}));
}

int dlaunch_send(void* address, size_t count, int dtype, int peer, BKCLContext_t* comm, void* stream) {
    return outcome(bkcl_send(*comm, address, count, peer, DataType(dtype), Pointer{stream}));
}

int dlaunch_recv(void* address, size_t count, int dtype, int peer, BKCLContext_t* comm, void* stream) {
    return outcome(bkcl_recv(*comm, address, count, peer, DataType(dtype), Pointer{stream}));
}

}  // extern "C"
