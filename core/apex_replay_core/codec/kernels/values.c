/* Reads the values of variable fields where they lie. */
#include "held.h"

enum { AHEAD = 8 };

/* Sets *found to a new array with the value at each place. */
static Problem find_values(Held *segments, Py_buffer places, Span **found) {
    const int64_t *place = places.buf;
    Span *values = *found = malloc((COUNT(places) + 1) * sizeof(Span));
    Problem problem = values ? NULL : NO_MEMORY;
    for (int64_t i = 0; i < COUNT(places) && !problem; i++)
        problem = take(segments, place[i] < 0 ? -1 : place[i] >> 32, &values[i]);
    for (int64_t i = 0; i < COUNT(places) && !problem; i++) {
        if (i + AHEAD < COUNT(places) && holds(values[i + AHEAD], (uint32_t)place[i + AHEAD], HEADER))
            PREFETCH(values[i + AHEAD].data + (uint32_t)place[i + AHEAD]);
        Frame frame;
        if (!(problem = read_value(values[i], (uint32_t)place[i], &frame)))
            values[i] = (Span){(uint8_t *)frame.body, frame.length};
    }
    return problem;
}

PyObject *py_value_sizes(PyObject *self, PyObject *args) {
    PyObject *segments;
    Py_buffer places, sizes;
    if (!PyArg_ParseTuple(args, "Oy*w*", &segments, &places, &sizes)) return NULL;
    Held held;
    Span *values = NULL;
    Problem problem = hold(&held, segments, PyBUF_SIMPLE);
    if (!problem) problem = sizes.len == places.len ? find_values(&held, places, &values) : WRONG_LENGTHS;
    for (int64_t i = 0; i < COUNT(places) && !problem; i++) ((int64_t *)sizes.buf)[i] = values[i].size;
    free(values), let_go(&held);
    RELEASE(&places, &sizes);
    return none_or_raise(problem);
}

static Problem join(const Span *values, int64_t count, Span out) {
    int64_t at = 0;
    int is_uncached = out.size > LONG_WORK_BYTES;
    for (int64_t i = 0; i < count; at += values[i++].size) {
        if (!holds(out, at, values[i].size)) return WRONG_LENGTHS;
        if (values[i].size) copy_out(out.data + at, values[i].data, values[i].size, is_uncached);
    }
    finish_copies();
    return at == out.size ? NULL : WRONG_LENGTHS;
}

PyObject *py_join_values(PyObject *self, PyObject *args) {
    PyObject *segments;
    Py_buffer places, out;
    if (!PyArg_ParseTuple(args, "Oy*w*", &segments, &places, &out)) return NULL;
    Held held;
    Span *values = NULL;
    Problem problem = hold(&held, segments, PyBUF_SIMPLE);
    if (!problem) problem = find_values(&held, places, &values);
    if (!problem) RUN(out.len > LONG_WORK_BYTES, problem = join(values, COUNT(places), span(out)));
    free(values), let_go(&held);
    RELEASE(&places, &out);
    return none_or_raise(problem);
}
