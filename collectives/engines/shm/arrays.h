/* Loops over many small NumPy arrays, for GradientSync. native.pyi describes them. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *find_mismatches(PyObject *module, PyObject *args);
PyObject *transfer(PyObject *module, PyObject *args);
