/* For bindings that take a sequence of buffers. */
#ifndef APEX_REPLAY_HELD_H
#define APEX_REPLAY_HELD_H

#include "frames.h"

#define WRONG_LENGTHS "the arguments' lengths do not agree"

static inline Span span(Py_buffer buffer) { return (Span){buffer.buf, buffer.len}; }

/* The buffers of a sequence's objects, each taken when first needed and held until `let_go`. */
typedef struct { PyObject *objects; Py_buffer **views; int64_t count; int flags; } Held;

static inline Problem hold(Held *held, PyObject *objects, int flags) {
    int64_t count = PySequence_Size(objects);
    *held = (Held){objects, count < 0 ? NULL : calloc(count + 1, sizeof(void *)), count, flags};
    return held->views ? NULL : NO_MEMORY;
}

static inline Problem take(Held *held, int64_t index, Span *out) {
    if (index < 0 || index >= held->count) return "no such segment";
    if (!held->views[index]) {
        PyObject *object = PySequence_GetItem(held->objects, index);
        Py_buffer *view = malloc(sizeof(Py_buffer));
        int failed = !object || !view || PyObject_GetBuffer(object, view, held->flags) < 0;
        Py_XDECREF(object);
        if (failed) return free(view), NO_MEMORY;
        held->views[index] = view;
    }
    *out = span(*held->views[index]);
    return NULL;
}

static inline void let_go(Held *held) {
    for (int64_t i = 0; held->views && i < held->count; i++)
        if (held->views[i]) PyBuffer_Release(held->views[i]), free(held->views[i]);
    free(held->views);
}

PyObject *py_value_sizes(PyObject *self, PyObject *args);
PyObject *py_join_values(PyObject *self, PyObject *args);

#endif
