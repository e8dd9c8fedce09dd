/* The Python binding of collectives.h. native.pyi describes it. */
#include "arrays.h"
#include "collectives.h"

#include <sys/mman.h>

/* Beside the outcomes of barrier.h. */
enum { BUSY = ABORTED + 1 };

typedef struct {
    PyObject_HEAD
    Group group;
    PyObject *fast_paths, *idle, *raise_error;
    PyThreadState *released; /* set while a collective runs */
} Segment;

static PyObject *dtype_name;

static WaitAction on_wakeup(void *context, bool long_wait) {
    Segment *self = context;
    PyEval_RestoreThread(self->released);
    /* A handler that raises aborts the group, so a collective that is under way gets time to end first. */
    bool signals_due = long_wait || atomic_load(&self->group.barrier.header->aborted_by);
    PyObject *answer = signals_due && PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(self->idle);
    WaitAction action = !answer ? ABORT : answer == Py_True ? POLL_OFTEN : KEEP_SLEEPING;
    Py_XDECREF(answer);
    PyEval_SaveThread();
    return action;
}

static PyObject *to_result(Segment *self, int outcome) {
    if (outcome == DONE) Py_RETURN_TRUE;
    if (outcome == INTERRUPTED) return NULL;
    const Call *call = &self->group.call;
    int aborted_by = (int)atomic_load(&self->group.barrier.header->aborted_by) - 1;
    return PyObject_CallFunction(self->raise_error, "iiiiin", outcome, aborted_by, (int)call->kind,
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
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static bool is_reduction(int reduction) {
    if (reduction < 0 || reduction >= REDUCTION_COUNT) PyErr_SetString(PyExc_ValueError, "no such reduction");
    return !PyErr_Occurred();
}

static bool to_bounds(const Segment *self, PyObject *counts, Py_ssize_t itemsize, size_t *bounds) {
    bounds[0] = 0;
    for (int rank = 0; rank < self->group.barrier.size; rank++) {
        PyObject *count = PySequence_GetItem(counts, rank);
        Py_ssize_t elements = count ? PyNumber_AsSsize_t(count, PyExc_OverflowError) : -1;
        Py_XDECREF(count);
        if (PyErr_Occurred()) return false;
        bounds[rank + 1] = bounds[rank] + (size_t)elements * (size_t)itemsize;
    }
    return true;
}

static PyObject *segment_agree(Segment *self, PyObject *args) {
    int kind, reduction = 0, root = 0;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "i|iin", &kind, &reduction, &root, &bytes)) return NULL;
    Call call = {(uint16_t)kind, (uint16_t)reduction, (uint32_t)root, (uint64_t)bytes, 0};
    WITHOUT_GIL(self, outcome, agree(&self->group, call))
    if (outcome == DISAGREED && kind == KEY) Py_RETURN_FALSE;
    return to_result(self, outcome);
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
    WITHOUT_GIL(self, outcome, all_reduce(&self->group, send, recv, (size_t)bytes, reduction))
    return to_result(self, outcome);
}

static PyObject *segment_reduce_scatter(Segment *self, PyObject *args) {
    void *send, *recv;
    PyObject *counts;
    Py_ssize_t itemsize;
    int reduction;
    size_t bounds[MAX_RANKS + 1];
    if (!PyArg_ParseTuple(args, "O&O&Oni", to_address, &send, to_address, &recv, &counts, &itemsize,
                          &reduction))
        return NULL;
    if (!is_reduction(reduction) || !to_bounds(self, counts, itemsize, bounds)) return NULL;
    WITHOUT_GIL(self, outcome, reduce_scatter(&self->group, send, recv, bounds, reduction))
    return to_result(self, outcome);
}

static PyObject *segment_all_gather(Segment *self, PyObject *args) {
    void *send, *recv;
    PyObject *counts;
    Py_ssize_t itemsize;
    size_t bounds[MAX_RANKS + 1];
    if (!PyArg_ParseTuple(args, "O&O&On", to_address, &send, to_address, &recv, &counts, &itemsize))
        return NULL;
    if (!to_bounds(self, counts, itemsize, bounds)) return NULL;
    WITHOUT_GIL(self, outcome, all_gather(&self->group, send, recv, bounds))
    return to_result(self, outcome);
}

static PyObject *segment_broadcast(Segment *self, PyObject *args) {
    void *send, *recv;
    Py_ssize_t bytes;
    int root;
    if (!PyArg_ParseTuple(args, "O&O&ni", to_address, &send, to_address, &recv, &bytes, &root)) return NULL;
    WITHOUT_GIL(self, outcome, broadcast(&self->group, send, recv, (size_t)bytes, root))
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
    int reduction = find_reduction(self, args[0], args[1], args[2]);
    /* PyBUF_ND asks for C order. */
    if (reduction >= 0 && !PyObject_GetBuffer(args[0], &x, PyBUF_ND) &&
        !PyObject_GetBuffer(args[1], &out, PyBUF_CONTIG) && fit_together(&x, &out)) {
        WITHOUT_GIL(self, outcome, all_reduce(&self->group, x.buf, out.buf, (size_t)x.len, reduction))
        result = to_result(self, outcome);
    } else {
        PyErr_Clear();
        result = Py_NewRef(Py_False);
    }
    PyBuffer_Release(&x);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, rank, size, oversubscribed;
    Py_ssize_t start, buffer;
    PyObject *fast_paths, *idle, *raise_error;
    if (!PyArg_ParseTuple(args, "iniinpO!OO", &fd, &start, &rank, &size, &buffer, &oversubscribed,
                          &PyDict_Type, &fast_paths, &idle, &raise_error))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS || buffer < size * LINE || buffer % LINE)
        return PyErr_Format(PyExc_ValueError, "no segment has this shape");
    /* Not Python's mmap, which would keep a descriptor open for each group. */
    size_t length = segment_offset(size, (size_t)buffer);
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start);
    if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(memory, length);
        return NULL;
    }
    self->fast_paths = Py_NewRef(fast_paths);
    self->idle = Py_NewRef(idle);
    self->raise_error = Py_NewRef(raise_error);
    self->group.barrier = (Barrier){.rank = rank, .size = size, .oversubscribed = oversubscribed,
                                    .on_wakeup = on_wakeup, .context = self};
    group_attach(&self->group, memory, (size_t)buffer);
    return (PyObject *)self;
}

static void segment_dealloc(Segment *self) {
    munmap(self->group.barrier.header, segment_offset(self->group.barrier.size, self->group.buffer_bytes));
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
    METHOD(reduce_scatter, METH_VARARGS),
    METHOD(all_gather, METH_VARARGS),
    METHOD(broadcast, METH_VARARGS),
    METHOD(try_all_reduce, METH_FASTCALL),
    {0},
};

static PyTypeObject segment_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "dlaunch.collectives.engines.shm.native.Segment",
    .tp_basicsize = sizeof(Segment),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = segment_new,
    .tp_dealloc = (destructor)segment_dealloc,
    .tp_methods = segment_methods,
};

static PyObject *offset(PyObject *Py_UNUSED(module), PyObject *args) {
    int rank;
    Py_ssize_t buffer;
    if (!PyArg_ParseTuple(args, "in", &rank, &buffer)) return NULL;
    return PyLong_FromSize_t(segment_offset(rank, (size_t)buffer));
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
    {"reductions", reductions, METH_NOARGS, NULL},
    {0},
};
static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = functions};

#define ADD(constant) PyModule_AddIntMacro(module, constant)
PyMODINIT_FUNC PyInit_native(void) {
    dtype_name = PyUnicode_InternFromString("dtype");
    PyObject *module = dtype_name ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, &segment_type) || ADD(MAX_RANKS) || ADD(ABORTED) || ADD(BUSY) ||
                   ADD(BARRIER) || ADD(ALL_REDUCE) || ADD(REDUCE_SCATTER) || ADD(BROADCAST) || ADD(REDUCE) ||
                   ADD(EXCHANGE) || ADD(KEY)))
        Py_CLEAR(module);
    return module;
}
