/* What an actor's kernels share. */
#ifndef APEX_REPLAY_STEPS_H
#define APEX_REPLAY_STEPS_H

#include "buffers.h"

#define WRONG_LENGTHS "the arguments' lengths do not agree"

/* twin.STEP */
typedef struct {
    double reward, priority, discount, q_chosen, q_best, next_q_best;
    int64_t time;
    int32_t env, obs, next_obs;
    uint8_t terminated, truncated, is_sent;
} Step;

/* The kinds of Python's own numbers. An array's kind is its letter in the buffer protocol. */
enum { PYTHON_FLOAT = 1, PYTHON_INT, PYTHON_BOOL };

/* A number, or an array in C order. */
typedef struct {
    Py_buffer view; /* its obj is NULL for a Python number */
    char kind;
    int ndim;
    double number;       /* of a Python number */
    int64_t integer;     /* of a Python int */
    const uint8_t *data; /* of a nest's array: its first row, */
    int64_t stride;      /* and the distance to the next, which is 0 if one stands for all */
    uint8_t cast[8];     /* a Python number as its array's dtype */
} Value;

/* The values that one call holds, and what it needs to read more. */
typedef struct {
    PyObject *array_type, *scalar_type, *to_plain;
    Value *values;
    int64_t count;
} Reader;

enum { ARRAY, DICT, TUPLE };

/* A nest is its nodes, depth first. `like` has an array's dtype and shape. */
typedef struct { int container, children; char kind; PyObject *key, *to_bits; Py_buffer like; } Node;
typedef struct { Node *nodes; int64_t node_count, arrays, row_bytes, *sizes; } Nest;

/* `rows` for a value with no axis of rows. */
enum { ONE = -1 };

/* Those that read return NULL or 0 if the value needs the Python path. They may run Python code,
 * and if that raises, the exception stays set. */
Value *read_value(Reader *reader, PyObject *object);
Value *read_nest(Reader *reader, const Nest *nest, PyObject *object, int64_t rows);
void release_from(Reader *reader, int64_t first);

int compile_nest(Nest *nest, PyObject *nodes);
void free_nest(Nest *nest);

/* `arrays` are from read_nest. A row of a table is a row of each of them, back to back. */
void copy_rows(const Nest *nest, const Value *arrays, int64_t first, int64_t count, uint8_t *to);

static inline int is_same_row(const Nest *nest, const Value *arrays, int64_t row,
                              const uint8_t *other) {
    for (int64_t i = 0; i < nest->arrays; other += nest->sizes[i++])
        if (memcmp(other, arrays[i].data + row * arrays[i].stride, nest->sizes[i])) return 0;
    return 1;
}

#define READ(type)                                                                                     \
    {                                                                                                  \
        type v;                                                                                        \
        memcpy(&v, (const uint8_t *)value->view.buf + at * sizeof v, sizeof v);                        \
        return (double)v;                                                                              \
    }

/* NaN for a type that is not read here, which then fails every check. */
static inline double number_at(const Value *value, int64_t at) {
    if (!value->view.obj) return value->number;
    at *= value->ndim > 0;
    /* The usual kinds are spared the jump of a switch. */
    if (value->kind == '?') return ((const uint8_t *)value->view.buf)[at] != 0;
    if (value->kind == 'f') READ(float)
    switch (value->kind) {
    case 'd': READ(double)
    case 'q': READ(int64_t)
    case 'i': READ(int32_t)
    case 'h': READ(int16_t)
    case 'b': READ(int8_t)
    case 'B': READ(uint8_t)
    default: return NAN;
    }
}

static inline int is_integer(const Value *value) {
    return value->kind == PYTHON_INT || strchr("qihbB", value->kind);
}

PyObject *py_adder(PyObject *self, PyObject *args);

#endif
