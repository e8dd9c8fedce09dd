/* A copy that writes past the cache. memcpy does so only for blocks far larger than a usual tensor, so it
 * first reads every line that it is about to overwrite, which takes half as long again. */
#include <Python.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define LINE 64
#define SMALLEST 4096

static void stream(char *target, const char *source, size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    if (size >= SMALLEST) {
        done = -(uintptr_t)target % LINE;
        memcpy(target, source, done);
        for (; done + LINE <= size; done += LINE)
            for (size_t at = done; at < done + LINE; at += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
        _mm_sfence(); /* or the agent could hear of the commit before these stores arrive */
    }
#endif
    memcpy(target + done, source + done, size - done);
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long target, source, size;
    if (!PyArg_ParseTuple(args, "KKK", &target, &source, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    stream((char *)(uintptr_t)target, (const char *)(uintptr_t)source, (size_t)size);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"copy", copy, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "streaming", .m_methods = functions};

PyMODINIT_FUNC PyInit_streaming(void) { return PyModule_Create(&definition); }
