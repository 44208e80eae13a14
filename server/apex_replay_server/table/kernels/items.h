/* What a table's kernels share. twin.py specifies each of them; every index and length is checked. */
#include "buffers.h"

#define WRONG_LENGTHS "the arguments' lengths do not agree"

/* tree.c */
Problem find_slots(Py_buffer sums, Py_buffer starts, const double *targets, int64_t count,
                   int64_t *slots);

/* items.c */
PyObject *py_stratify(PyObject *self, PyObject *args);
PyObject *py_items_at(PyObject *self, PyObject *args);
PyObject *py_live_slots(PyObject *self, PyObject *args);
PyObject *py_locate(PyObject *self, PyObject *args);
PyObject *py_draw_batch(PyObject *self, PyObject *args);
PyObject *py_read_updates(PyObject *self, PyObject *args);

/* runs.c */
PyObject *py_extent(PyObject *self, PyObject *args);
PyObject *py_follow(PyObject *self, PyObject *args);
PyObject *py_choose_goals(PyObject *self, PyObject *args);
PyObject *py_sum_steps(PyObject *self, PyObject *args);
