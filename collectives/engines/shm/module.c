/* The Python binding of collectives.h and two_level.h. native.pyi describes it. */
#include "arrays.h"
#include "steps.h"
#include "two_level.h"

#include <structmember.h>
#include <sys/mman.h>

/* Beside the outcomes of barrier.h. */
enum { BUSY = ABORTED + 1 };
/* A host's results that are this large together would not stay in the cache. */
enum { UNCACHED_BYTES = 8 << 20 };

typedef struct {
    PyObject_HEAD
    Group group;
    TwoLevel *hosts; /* NULL on one */
    size_t length;
    char has_queue;
    PyObject *fast_paths, *idle, *raise_error;
    PyThreadState *released; /* set while a collective runs */
} Segment;

static PyObject *dtype_name;

static WaitAction on_wakeup(void *context, bool long_wait) {
    Segment *self = context;
    PyEval_RestoreThread(self->released);
    /* A handler that raises aborts the group, so a collective that is under way gets time to end first. */
    bool signals_due = long_wait || atomic_load(&self->group.barrier.header->aborted_by);
    PyObject *answer =
        signals_due && PyErr_CheckSignals() ? NULL : PyObject_CallOneArg(self->idle, (PyObject *)self);
    WaitAction action = !answer ? ABORT : answer == Py_True ? POLL_OFTEN : KEEP_SLEEPING;
    Py_XDECREF(answer);
    PyEval_SaveThread();
    return action;
}

static PyObject *to_result(Segment *self, int outcome) {
    if (outcome == DONE) Py_RETURN_TRUE;
    if (outcome == INTERRUPTED) return NULL;
    const Call *call = &self->group.call;
    if (outcome == FAILED) barrier_abort(&self->group.barrier, self->group.barrier.group_rank);
    int cause = outcome == FAILED ? self->hosts->network.error
                                  : (int)atomic_load(&self->group.barrier.header->aborted_by) - 1;
    return PyObject_CallFunction(self->raise_error, "iiiiin", outcome, cause, (int)call->kind,
                                 (int)call->reduction, (int)call->root, (Py_ssize_t)call->bytes);
}

/* A rank that has aborted must not touch its buffers again: a slow peer may still be reading either. */
#define WITHOUT_GIL(self, outcome, collective) \
    int outcome = (self)->released                                         ? BUSY \
                  : atomic_load(&(self)->group.barrier.header->aborted_by) ? ABORTED \
                                                                           : DONE; \
    if (outcome == DONE) { \
        (self)->released = PyThreadState_Get(); \
        PyEval_SaveThread(); \
        outcome = collective; \
        PyEval_RestoreThread((self)->released); \
        (self)->released = NULL; \
    }

static int to_address(PyObject *number, void *address) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(address, &value, sizeof value); /* it may be a function's, or a handle */
    return !PyErr_Occurred();
}

static bool is_reduction(int reduction) {
    if (reduction < 0 || reduction >= REDUCTION_COUNT) PyErr_SetString(PyExc_ValueError, "no such reduction");
    return !PyErr_Occurred();
}

static int group_size(const Segment *self) { return self->hosts ? self->hosts->size : self->group.barrier.size; }

static Outcome one_level_run(Group *group, Call call, const char *send, char *recv, const size_t *bounds) {
    switch (call.kind) {
    case ALL_REDUCE: return all_reduce(group, send, recv, call.bytes, call.reduction);
    case REDUCE: return reduce(group, send, recv, call.bytes, call.reduction, (int)call.root);
    case REDUCE_SCATTER: return reduce_scatter(group, send, recv, bounds, call.reduction);
    case ALL_GATHER: return all_gather(group, send, recv, bounds);
    case BROADCAST: return broadcast(group, send, recv, call.bytes, (int)call.root);
    default: return agree(group, call);
    }
}

static Outcome dispatch(Segment *self, Call call, const char *send, char *recv, const size_t *bounds) {
    Group *group = &self->group;
    const size_t bytes = call.kind == ALL_GATHER ? bounds[group_size(self)] : call.bytes;
    /* An input that is being replaced has been read already. */
    group->streams = send != recv && bytes * (size_t)group->barrier.size >= UNCACHED_BYTES;
    Outcome outcome = self->hosts ? two_level_run(self->hosts, call, send, recv, bounds)
                                  : one_level_run(group, call, send, recv, bounds);
    end_deliveries(group);
    return outcome;
}

static PyObject *run(Segment *self, Call call, const char *send, char *recv, const size_t *bounds) {
    WITHOUT_GIL(self, outcome, dispatch(self, call, send, recv, bounds))
    if (outcome == DISAGREED && call.kind == KEY) Py_RETURN_FALSE;
    return to_result(self, outcome);
}

static Py_ssize_t integer_at(PyObject *sequence, Py_ssize_t index) {
    PyObject *item = PySequence_GetItem(sequence, index);
    Py_ssize_t value = item ? PyNumber_AsSsize_t(item, PyExc_OverflowError) : -1;
    Py_XDECREF(item);
    return value;
}

static PyObject *run_in_parts(Segment *self, Call call, const char *send, char *recv, PyObject *counts,
                              Py_ssize_t itemsize) {
    const int size = group_size(self);
    size_t *bounds = PyMem_Calloc((size_t)size + 1, sizeof(size_t));
    if (!bounds) return PyErr_NoMemory();
    for (int rank = 0; rank < size && !PyErr_Occurred(); rank++)
        bounds[rank + 1] = bounds[rank] + (size_t)integer_at(counts, rank) * (size_t)itemsize;
    PyObject *result = PyErr_Occurred() ? NULL : run(self, call, send, recv, bounds);
    PyMem_Free(bounds);
    return result;
}

static PyObject *segment_agree(Segment *self, PyObject *args) {
    int kind;
    Py_ssize_t key = 0;
    if (!PyArg_ParseTuple(args, "i|n", &kind, &key)) return NULL;
    return run(self, (Call){(uint16_t)kind, .bytes = (uint64_t)key}, NULL, NULL, NULL);
}

static PyObject *segment_abort(Segment *self, PyObject *args) {
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank)) return NULL;
    barrier_abort(&self->group.barrier, rank);
    Py_RETURN_NONE;
}

static PyObject *segment_aborted_by(Segment *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong((long)atomic_load(&self->group.barrier.header->aborted_by) - 1);
}

static PyObject *segment_all_reduce(Segment *self, PyObject *args) {
    void *send, *recv;
    Py_ssize_t bytes;
    int reduction;
    if (!PyArg_ParseTuple(args, "O&O&ni", to_address, &send, to_address, &recv, &bytes, &reduction))
        return NULL;
    if (!is_reduction(reduction)) return NULL;
    return run(self, (Call){ALL_REDUCE, (uint16_t)reduction, .bytes = (uint64_t)bytes}, send, recv, NULL);
}

static PyObject *segment_reduce(Segment *self, PyObject *args) {
    void *send, *recv;
    Py_ssize_t bytes;
    int reduction, root;
    if (!PyArg_ParseTuple(args, "O&O&nii", to_address, &send, to_address, &recv, &bytes, &reduction, &root))
        return NULL;
    if (!is_reduction(reduction)) return NULL;
    return run(self, (Call){REDUCE, (uint16_t)reduction, (uint32_t)root, (uint64_t)bytes}, send, recv, NULL);
}

static PyObject *segment_reduce_scatter(Segment *self, PyObject *args) {
    void *send, *recv;
    PyObject *counts;
    Py_ssize_t itemsize;
    int reduction;
    if (!PyArg_ParseTuple(args, "O&O&Oni", to_address, &send, to_address, &recv, &counts, &itemsize,
                          &reduction))
        return NULL;
    if (!is_reduction(reduction)) return NULL;
    Call call = {.kind = REDUCE_SCATTER, .reduction = (uint16_t)reduction};
    return run_in_parts(self, call, send, recv, counts, itemsize);
}

static PyObject *segment_all_gather(Segment *self, PyObject *args) {
    void *send, *recv;
    PyObject *counts;
    Py_ssize_t itemsize;
    if (!PyArg_ParseTuple(args, "O&O&On", to_address, &send, to_address, &recv, &counts, &itemsize))
        return NULL;
    return run_in_parts(self, (Call){.kind = ALL_GATHER}, send, recv, counts, itemsize);
}

static PyObject *segment_broadcast(Segment *self, PyObject *args) {
    void *send, *recv;
    Py_ssize_t bytes;
    int root;
    if (!PyArg_ParseTuple(args, "O&O&ni", to_address, &send, to_address, &recv, &bytes, &root)) return NULL;
    return run(self, (Call){BROADCAST, .root = (uint32_t)root, .bytes = (uint64_t)bytes}, send, recv, NULL);
}

static bool to_spans(const Segment *self, PyObject *list, Span *spans) {
    for (int rank = 0; rank < self->group.barrier.size; rank++) {
        PyObject *pair = PyList_GetItem(list, rank);
        Py_ssize_t bytes;
        if (!pair || !PyArg_ParseTuple(pair, "O&n", to_address, &spans[rank].data, &bytes)) return false;
        spans[rank].bytes = (size_t)bytes;
    }
    return true;
}

static PyObject *segment_exchange(Segment *self, PyObject *args) {
    PyObject *given, *taken;
    Span sends[MAX_RANKS], recvs[MAX_RANKS];
    if (!PyArg_ParseTuple(args, "OO", &given, &taken)) return NULL;
    if (!to_spans(self, given, sends) || !to_spans(self, taken, recvs)) return NULL;
    WITHOUT_GIL(self, outcome, exchange(&self->group, sends, recvs))
    if (outcome == DISAGREED && self->hosts) { /* the other hosts have gone on */
        barrier_abort(&self->group.barrier, self->group.barrier.group_rank);
        outcome = ABORTED;
    }
    return to_result(self, outcome);
}

/* -1 unless both arrays have a dtype that has this op. */
static int find_reduction(const Segment *self, PyObject *x, PyObject *out, PyObject *op) {
    PyObject *by_dtype = PyDict_GetItem(self->fast_paths, op), *found[2] = {NULL, NULL},
             *arrays[2] = {x, out};
    for (int i = 0; by_dtype && i < 2; i++) {
        PyObject *dtype = PyObject_GetAttr(arrays[i], dtype_name);
        found[i] = dtype ? PyDict_GetItem(by_dtype, dtype) : NULL;
        Py_XDECREF(dtype);
    }
    return found[0] && found[0] == found[1] ? (int)PyLong_AsLong(found[0]) : -1;
}

static bool fit_together(const Py_buffer *x, const Py_buffer *out) {
    uintptr_t from = (uintptr_t)x->buf, to = (uintptr_t)out->buf, bytes = (uintptr_t)x->len;
    if (x->ndim != out->ndim || (from | to) & (uintptr_t)(x->itemsize - 1)) return false;
    for (int axis = 0; axis < x->ndim; axis++)
        if (x->shape[axis] != out->shape[axis]) return false;
    return from == to || from + bytes <= to || to + bytes <= from;
}

static PyObject *segment_try_all_reduce(Segment *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "try_all_reduce takes x, out and op");
    Py_buffer x = {0}, out = {0};
    PyObject *result;
    int reduction = self->has_queue ? -1 : find_reduction(self, args[0], args[1], args[2]);
    /* PyBUF_ND asks for C order. */
    if (reduction >= 0 && !PyObject_GetBuffer(args[0], &x, PyBUF_ND) &&
        !PyObject_GetBuffer(args[1], &out, PyBUF_CONTIG) && fit_together(&x, &out)) {
        Call call = {ALL_REDUCE, (uint16_t)reduction, .bytes = (uint64_t)x.len};
        result = run(self, call, x.buf, out.buf, NULL);
    } else {
        PyErr_Clear();
        result = Py_NewRef(Py_False);
    }
    PyBuffer_Release(&x);
    PyBuffer_Release(&out);
    return result;
}

static bool connect_hosts(Segment *self, PyObject *description) {
    Network network = {0};
    Mpi *mpi = &network.mpi;
    PyObject *hosts;
    int int_handles;
    if (!PyArg_ParseTuple(description, "O!iO&O&O&O&O&O&piI", &PyList_Type, &hosts,
                          &self->group.barrier.group_rank, to_address, &mpi->isend, to_address, &mpi->irecv,
                          to_address, &mpi->test, to_address, &mpi->cancel, to_address, &mpi->comm, to_address,
                          &mpi->byte, &int_handles, &network.first_tag, &network.epoch))
        return false;
    mpi->has_int_handles = int_handles;
    const int size = (int)PyList_GET_SIZE(hosts);
    int *host_of = PyMem_Calloc((size_t)size, sizeof(int));
    for (int rank = 0; host_of && rank < size && !PyErr_Occurred(); rank++)
        host_of[rank] = (int)integer_at(hosts, rank);
    if (host_of && !PyErr_Occurred()) self->hosts = two_level_new(&self->group, network, host_of, size);
    PyMem_Free(host_of);
    if (!self->hosts && !PyErr_Occurred()) PyErr_NoMemory();
    return self->hosts;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, rank, size, cores;
    Py_ssize_t start, buffer;
    PyObject *fast_paths, *idle, *raise_error, *network;
    if (!PyArg_ParseTuple(args, "iniiniO!OOO", &fd, &start, &rank, &size, &buffer, &cores,
                          &PyDict_Type, &fast_paths, &idle, &raise_error, &network))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS || buffer < size * LINE || buffer % LINE)
        return PyErr_Format(PyExc_ValueError, "no segment has this shape");
    /* Not Python's mmap, which would keep a descriptor open for each group. */
    size_t length = segment_offset(size, (size_t)buffer) + (network != Py_None) * HOST_BUFFERS * (size_t)buffer;
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, fd, start);
    if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(memory, length);
        return NULL;
    }
    self->length = length;
    self->fast_paths = Py_NewRef(fast_paths);
    self->idle = Py_NewRef(idle);
    self->raise_error = Py_NewRef(raise_error);
    self->group.barrier = (Barrier){.rank = rank, .size = size, .group_rank = rank,
                                    .oversubscribed = size > cores, .on_wakeup = on_wakeup, .context = self};
    self->group.cores = cores;
    group_attach(&self->group, memory, (size_t)buffer);
    if (network != Py_None && !connect_hosts(self, network)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void segment_dealloc(Segment *self) {
    /* MPI cannot take back a send, and may use its memory until the process ends. */
    if (!self->hosts || !self->hosts->network.requests) munmap(self->group.barrier.header, self->length);
    free(self->hosts);
    Py_DECREF(self->fast_paths);
    Py_DECREF(self->idle);
    Py_DECREF(self->raise_error);
    Py_TYPE(self)->tp_free(self);
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))segment_##name, flags, NULL}
static PyMethodDef segment_methods[] = {
    METHOD(agree, METH_VARARGS),
    METHOD(abort, METH_VARARGS),
    METHOD(aborted_by, METH_NOARGS),
    METHOD(all_reduce, METH_VARARGS),
    METHOD(reduce, METH_VARARGS),
    METHOD(reduce_scatter, METH_VARARGS),
    METHOD(all_gather, METH_VARARGS),
    METHOD(broadcast, METH_VARARGS),
    METHOD(exchange, METH_VARARGS),
    METHOD(try_all_reduce, METH_FASTCALL),
    {0},
};
static PyMemberDef segment_members[] = {{"has_queue", T_BOOL, offsetof(Segment, has_queue), 0, NULL}, {0}};

static PyTypeObject segment_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "dlaunch.collectives.engines.shm.native.Segment",
    .tp_basicsize = sizeof(Segment),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = segment_new,
    .tp_dealloc = (destructor)segment_dealloc,
    .tp_methods = segment_methods,
    .tp_members = segment_members,
};

static PyObject *offset(PyObject *Py_UNUSED(module), PyObject *args) {
    int rank;
    Py_ssize_t buffer;
    if (!PyArg_ParseTuple(args, "in", &rank, &buffer)) return NULL;
    return PyLong_FromSize_t(segment_offset(rank, (size_t)buffer));
}

static PyObject *most_hosts(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t buffer;
    if (!PyArg_ParseTuple(args, "n", &buffer)) return NULL;
    return PyLong_FromLong(max_hosts((size_t)buffer));
}

static PyObject *reductions(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *list = PyList_New(REDUCTION_COUNT);
    for (int i = 0; list && i < REDUCTION_COUNT; i++) {
        PyObject *row = Py_BuildValue("ss", REDUCTIONS[i].dtype, REDUCTIONS[i].op);
        if (row)
            PyList_SET_ITEM(list, i, row);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyMethodDef functions[] = {
    {"find_mismatches", find_mismatches, METH_VARARGS, NULL},
    {"transfer", transfer, METH_VARARGS, NULL},
    {"offset", offset, METH_VARARGS, NULL},
    {"max_hosts", most_hosts, METH_VARARGS, NULL},
    {"reductions", reductions, METH_NOARGS, NULL},
    {0},
};
static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = functions};

#define ADD(constant) PyModule_AddIntMacro(module, constant)
PyMODINIT_FUNC PyInit_native(void) {
    dtype_name = PyUnicode_InternFromString("dtype");
    PyObject *module = dtype_name ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, &segment_type) || ADD(MAX_RANKS) || ADD(HOST_BUFFERS) ||
                   ADD(NETWORK_TAGS) || ADD(FAILED) || ADD(ABORTED) || ADD(BUSY) || ADD(BARRIER) ||
                   ADD(ALL_REDUCE) || ADD(REDUCE_SCATTER) || ADD(BROADCAST) || ADD(REDUCE) || ADD(EXCHANGE) ||
                   ADD(KEY)))
        Py_CLEAR(module);
    return module;
}
