/* The kernels of items.c, for the module's list in tree.c. */
#include "buffers.h"

#define WRONG_LENGTHS "the arguments' lengths do not agree"

PyObject *py_stratify(PyObject *self, PyObject *args);
PyObject *py_items_at(PyObject *self, PyObject *args);
PyObject *py_live_slots(PyObject *self, PyObject *args);
PyObject *py_locate(PyObject *self, PyObject *args);
PyObject *py_total_age(PyObject *self, PyObject *args);
