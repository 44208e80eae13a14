/* What the kernels' Python bindings share. */
#ifndef APEX_REPLAY_BUFFERS_H
#define APEX_REPLAY_BUFFERS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* MSVC names the processor rather than its features. */
#if defined(__SSE2__) || defined(_M_X64)
#define HAS_SSE2
#include <emmintrin.h>
#endif

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address)
#elif defined(HAS_SSE2)
#define PREFETCH(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#else
#define PREFETCH(address) ((void)0)
#endif

/* Taking the GIL back can cost a whole switch interval, so short work keeps it. */
#define LONG_WORK_BYTES (1 << 20)
#define RUN(is_long, statement)                                  \
    do {                                                         \
        PyThreadState *saved = (is_long) ? PyEval_SaveThread() : NULL; \
        statement;                                               \
        if (saved) PyEval_RestoreThread(saved);                  \
    } while (0)

/* The number of 8-byte values in a buffer. */
#define COUNT(buffer) ((int64_t)((buffer).len / 8))

#define RELEASE(...) \
    release_all((Py_buffer *[]){__VA_ARGS__}, sizeof((Py_buffer *[]){__VA_ARGS__}) / sizeof(void *))

static inline void release_all(Py_buffer **buffers, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(buffers[i]);
}

/* Kernels return NULL, or what is wrong. */
typedef const char *Problem;
#define NO_MEMORY "out of memory"

static inline PyObject *raise_problem(Problem problem) {
    if (!PyErr_Occurred())
        PyErr_SetString(strcmp(problem, NO_MEMORY) ? PyExc_ValueError : PyExc_MemoryError, problem);
    return NULL;
}

static inline PyObject *none_or_raise(Problem problem) {
    return problem ? raise_problem(problem) : Py_NewRef(Py_None);
}

static inline PyObject *named_c(PyObject *module) {
    if (module && PyModule_AddStringConstant(module, "NAME", "c") < 0) Py_CLEAR(module);
    return module;
}

#endif
