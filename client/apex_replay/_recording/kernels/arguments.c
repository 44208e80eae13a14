/* Reads the arguments of an actor's `add`, `info` among them, without looking at the log's steps. */
#include "add.h"

static int has_shape_of_column(const Value *value, int64_t rows) {
    const Py_ssize_t *shape = value->view.shape;
    return !value->ndim ||
           (shape[0] == rows && (value->ndim == 1 || (value->ndim == 2 && shape[1] == 1)));
}

static const Value *read_column(Reader *reader, PyObject *object, int64_t rows) {
    const Value *value = read_value(reader, object);
    return value && has_shape_of_column(value, rows) ? value : NULL;
}

/* rewards.reward_rows, of any dtype that number_at reads. */
static const Value *read_array_reward(const Log *log, Reader *reader, PyObject *object, int64_t rows) {
    const Py_buffer *like = &log->carried[log->carried_count - 1].nest.nodes->like;
    const Value *value = read_value(reader, object);
    if (!value || !value->ndim) return value && number_at(value, 0) == 0 ? value : NULL;
    int first = log->is_vector;
    int fits = value->ndim == first + like->ndim && (!first || value->view.shape[0] == rows) &&
               !memcmp(value->view.shape + first, like->shape, like->ndim * sizeof(Py_ssize_t));
    return fits ? value : NULL;
}

/* *width is the number of values for each row: 1 for the chosen action's alone. */
static const Value *read_q_values(const Log *log, Reader *reader, PyObject *object, int64_t rows,
                              int64_t *width) {
    const Value *value = read_value(reader, object);
    if (!value) return NULL;
    const Py_ssize_t *shape = value->view.shape;
    if (has_shape_of_column(value, rows)) *width = 1;
    else if (value->ndim == 2 && shape[0] == rows) *width = shape[1];
    else *width = value->ndim == 1 && !log->is_vector ? shape[0] : 0;
    return *width ? value : NULL;
}

static inline int ends(const Given *given, int64_t row) {
    return number_at(given->terminated, row) == 1 || number_at(given->truncated, row) == 1;
}

/* The first row from `row` on that ends an episode, or else the number of rows. */
static int64_t next_ending(const Given *given, int64_t row) {
    const Value *one = given->terminated, *other = given->truncated;
    if (one->kind == '?' && other->kind == '?' && one->ndim && other->ndim) {
        const uint8_t *terminated = one->view.buf, *truncated = other->view.buf;
        while (row < given->rows && !(terminated[row] | truncated[row])) row++;
    }
    while (row < given->rows && !ends(given, row)) row++;
    return row;
}

/* A borrowed reference, or NULL. */
static PyObject *entry(const Log *log, PyObject *dict, int key) {
    return PyDict_GetItem(dict, PyTuple_GetItem(log->info_keys, key));
}

static int read_env_ids(const Log *log, Reader *reader, PyObject *info, Given *given) {
    if (!entry(log, info, ENV_ID) || entry(log, info, ENV_ID_MASK)) return 1;
    PyObject *object = Py_NewRef(entry(log, info, ENV_ID));
    const Value *ids = given->env_ids = read_value(reader, object);
    Py_DECREF(object);
    if (!ids || ids->ndim != 1 || !is_integer(ids) || !(given->rows = ids->view.shape[0])) return 0;
    uint8_t *is_seen = calloc(log->envs, 1);
    int fine = is_seen != NULL;
    for (int64_t row = 0; row < given->rows && fine; row++) {
        double env = number_at(ids, row);
        fine = env >= 0 && env < log->envs && !is_seen[(int64_t)env]++;
    }
    return free(is_seen), fine;
}

/* The dict of one row, from a vector environment's list or from a single environment. */
static PyObject *dict_of_row(PyObject *info, int64_t row) {
    if (PyDict_CheckExact(info)) return info;
    PyObject *dict = row < PyList_Size(info) ? PyList_GetItem(info, row) : NULL;
    return dict && PyDict_CheckExact(dict) ? dict : NULL;
}

/* Stable-Baselines3's list of dicts. A row that has timed out must not count as terminated. */
static int check_list_of_dicts(const Log *log, Reader *reader, PyObject *info, const Given *given) {
    if (PyList_Size(info) != given->rows) return 0;
    for (int64_t row = 0, first = reader->count; row < given->rows; row++) {
        PyObject *dict = dict_of_row(info, row), *flag = dict ? entry(log, dict, TIMED_OUT) : NULL;
        if (!dict) return 0;
        if (!flag || flag == Py_False) continue;
        Py_INCREF(flag);
        const Value *value = read_value(reader, flag);
        int fine = value && !value->ndim && (value->kind == PYTHON_BOOL || value->kind == '?') &&
                   !(number_at(value, 0) && number_at(given->terminated, row));
        release_from(reader, first), Py_DECREF(flag);
        if (!fine) return 0;
    }
    return 1;
}

/* Which key of `info` has last observations, or -1. */
static int final_name(const Log *log, PyObject *info, int64_t rows) {
    int has_columns = log->is_vector && PyDict_CheckExact(info);
    for (int name = FIRST_FINAL_NAME; info != Py_None && name < PyTuple_Size(log->info_keys); name++)
        for (int64_t row = 0; row < (has_columns ? 1 : rows); row++) {
            PyObject *dict = dict_of_row(info, row), *found = dict ? entry(log, dict, name) : NULL;
            if (found && (found != Py_None || !has_columns)) return name;
        }
    return -1;
}

/* The length of a list, or of an array of objects, or -1 for anything else. */
static int64_t object_count(const Reader *reader, PyObject *column) {
    Py_buffer view;
    if (PyList_CheckExact(column)) return PyList_Size(column);
    if ((PyObject *)Py_TYPE(column) != reader->array_type) return -1;
    if (PyObject_GetBuffer(column, &view, PyBUF_STRIDES | PyBUF_FORMAT) < 0) return PyErr_Clear(), -1;
    int64_t count = view.ndim && !strcmp(view.format, "O") ? view.shape[0] : -1;
    return PyBuffer_Release(&view), count;
}

/* A vector environment's dict has them in a `column`: one nest of rows, or an object for each row. */
static int copy_final_obs(const Log *log, Reader *reader, PyObject *info, int name, PyObject *column,
                          const Given *given, int64_t endings) {
    int64_t objects = column ? object_count(reader, column) : given->rows, first = reader->count;
    if (objects < 0 && PyList_Check(column)) return 0;
    const Value *stacked = objects < 0 ? read_nest(reader, &log->obs, column, given->rows) : NULL;
    if (!stacked && objects != given->rows) return 0;
    uint8_t *to = given->final_obs;
    for (int64_t row = 0; (row = next_ending(given, row)) < given->rows; row++) {
        if (!endings--) return 0;
        if (stacked) copy_rows(&log->obs, stacked, row, 1, to);
        else {
            PyObject *dict = column ? NULL : dict_of_row(info, row);
            PyObject *own = column ? PySequence_GetItem(column, row) : NULL;
            if (dict) own = Py_XNewRef(entry(log, dict, name));
            const Value *arrays = own ? read_nest(reader, &log->obs, own, ONE) : NULL;
            if (arrays) copy_rows(&log->obs, arrays, 0, 1, to);
            release_from(reader, first), Py_XDECREF(own);
            if (!arrays) return 0;
        }
        to += log->obs.row_bytes;
    }
    return 1;
}

/* Autoreset.last_observations */
static int read_final_obs(const Log *log, Reader *reader, PyObject *info, Given *given,
                          int64_t *endings) {
    for (int64_t row = 0; (row = next_ending(given, row)) < given->rows; row++) ++*endings;
    int name = *endings ? final_name(log, info, given->rows) : -1;
    if (!*endings || log->mode != SAME_STEP) return name < 0;
    if (name < 0 || !(given->final_obs = malloc(*endings * log->obs.row_bytes + 1))) return 0;
    PyObject *column =
        log->is_vector && PyDict_CheckExact(info) ? Py_NewRef(entry(log, info, name)) : NULL;
    int fine = copy_final_obs(log, reader, info, name, column, given, *endings);
    Py_XDECREF(column);
    return fine;
}

int read_arguments(const Log *log, Reader *reader, PyObject *const *args, Given *g, int64_t *endings) {
    PyObject *info = log->mode || PyDict_CheckExact(args[INFO]) ? args[INFO] : Py_None;
    int is_list = log->is_vector && PyList_CheckExact(info);
    if (info != Py_None && !is_list && !PyDict_CheckExact(info)) return 0;
    if (log->is_vector && PyDict_CheckExact(info) && !read_env_ids(log, reader, info, g)) return 0;
    if ((args[EXTRAS] != Py_None && !log->takes[EXTRAS]) ||
        (args[STATE] != Py_None && !log->takes[STATE]))
        return 0;

    int64_t rows = g->rows, nest_rows = log->is_vector ? rows : ONE;
    int has_arrays = log->takes[REWARD];
    if (has_arrays && (args[Q_VALUES] != Py_None || args[NEXT_Q_VALUES] != Py_None)) return 0;
    for (int i = 0; i < log->carried_count - has_arrays; i++) {
        int argument = log->carried[i].argument;
        if (argument == NEXT_Q_VALUES && args[argument] == Py_None) argument = Q_VALUES;
        if (!(g->carried[i] = read_nest(reader, &log->carried[i].nest, args[argument], nest_rows)))
            return 0;
    }
    return (g->obs = read_nest(reader, &log->obs, args[OBS], nest_rows)) &&
           (g->next_obs = read_nest(reader, &log->obs, args[NEXT_OBS], nest_rows)) &&
           (g->reward = has_arrays ? read_array_reward(log, reader, args[REWARD], rows)
                                   : read_column(reader, args[REWARD], rows)) &&
           (g->terminated = read_column(reader, args[TERMINATED], rows)) &&
           (g->truncated = read_column(reader, args[TRUNCATED], rows)) &&
           (g->discount = read_column(reader, args[DISCOUNT], rows)) &&
           (args[PRIORITY] == Py_None || (g->priority = read_column(reader, args[PRIORITY], rows))) &&
           (args[Q_VALUES] == Py_None ||
            (g->q_values = read_q_values(log, reader, args[Q_VALUES], rows, &g->q_width))) &&
           (args[NEXT_Q_VALUES] == Py_None ||
            (g->next_q_values =
                 read_q_values(log, reader, args[NEXT_Q_VALUES], rows, &g->next_q_width))) &&
           (g->q_width <= 1 ||
            (log->carried->nest.nodes->container == ARRAY && is_integer(g->carried[0]) &&
             has_shape_of_column(g->carried[0], rows))) &&
           (!is_list || check_list_of_dicts(log, reader, info, g)) &&
           read_final_obs(log, reader, info, g, endings);
}
