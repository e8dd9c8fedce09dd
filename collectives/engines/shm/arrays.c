/* Asking an array for its buffer costs more than copying a small gradient, so these read its fields. */
#include "arrays.h"

#include <stdbool.h>

/* How every ndarray begins. It is the same in NumPy 1 and 2, whose macros build it into all extensions. */
typedef struct {
    PyObject_HEAD
    char *data;
    int axes;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;
enum { C_ORDER = 0x1, ALIGNED = 0x100, WRITABLE = 0x400, USABLE = C_ORDER | ALIGNED | WRITABLE };

static const Array *usable(PyObject *object, PyTypeObject *ndarray) {
    const Array *array = (const Array *)object;
    return Py_TYPE(object) == ndarray && (array->flags & USABLE) == USABLE ? array : NULL;
}

static bool has_shape(const Array *array, PyObject *shape) {
    if (!PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) != array->axes) return false;
    for (int axis = 0; axis < array->axes; axis++)
        if (PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) != array->shape[axis]) return false;
    return true;
}

PyObject *find_mismatches(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ndarray, *shapes, *dtypes, *arrays;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyType_Type, &ndarray, &PyList_Type, &shapes, &PyList_Type,
                          &dtypes, &PyList_Type, &arrays))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(arrays);
    if (PyList_GET_SIZE(shapes) != count || PyList_GET_SIZE(dtypes) != count)
        return PyErr_Format(PyExc_ValueError, "the lists differ in length");
    PyObject *indices = PyList_New(0);
    for (Py_ssize_t i = 0; indices && i < count; i++) {
        const Array *array = usable(PyList_GET_ITEM(arrays, i), (PyTypeObject *)ndarray);
        if (array && array->dtype == PyList_GET_ITEM(dtypes, i) &&
            has_shape(array, PyList_GET_ITEM(shapes, i)))
            continue;
        PyObject *index = PyLong_FromSsize_t(i);
        if (!index || PyList_Append(indices, index)) Py_CLEAR(indices);
        Py_XDECREF(index);
    }
    return indices;
}

PyObject *transfer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays, *flat_object;
    Py_ssize_t itemsize;
    int inwards;
    if (!PyArg_ParseTuple(args, "O!Onp", &PyTuple_Type, &arrays, &flat_object, &itemsize, &inwards))
        return NULL;
    const Array *flat = (const Array *)flat_object;
    Py_ssize_t done = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arrays); i++) {
        const Array *array = usable(PyTuple_GET_ITEM(arrays, i), Py_TYPE(flat_object));
        Py_ssize_t elements = 1;
        for (int axis = 0; array && axis < array->axes; axis++) elements *= array->shape[axis];
        if (!array || done + elements > flat->shape[0])
            return PyErr_Format(PyExc_ValueError, "an unfit array");
        char *place = flat->data + done * itemsize;
        memcpy(inwards ? place : array->data, inwards ? array->data : place, (size_t)(elements * itemsize));
        done += elements;
    }
    Py_RETURN_NONE;
}
