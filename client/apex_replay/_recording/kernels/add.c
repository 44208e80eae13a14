/* The fast path of an actor's `add`: one call puts a step in the log. fast_path.py says which steps.
 *
 * It either does what the Python path would, or changes nothing and leaves the step to that, which
 * alone raises errors. It first reads every argument, which may run Python code and so a signal
 * handler. Only then does it look at the log, and from there on no Python code runs. */
#include "add.h"

static inline int64_t env_of(const Given *given, int64_t row) {
    return given->env_ids ? (int64_t)number_at(given->env_ids, row) : row;
}

static double best_of(const Value *q, int64_t row, int64_t width) {
    double best = -INFINITY;
    for (int64_t at = row * width; at < (row + 1) * width; at++) {
        double value = number_at(q, at);
        if (isnan(value)) return NAN;
        best = value > best ? value : best;
    }
    return best;
}

static inline int is_flag(double value) { return value == 0 || value == 1; }

/* Logs a row's array of rewards. Returns whether any is not 0, or NaN if one is out of range. */
static double take_array_reward(const Log *log, const Given *g, int64_t row) {
    const Carried *rewards = &log->carried[log->carried_count - 1];
    int64_t size = rewards->nest.row_bytes / sizeof(double), has_any = 0;
    int64_t first = ((int64_t *)log->buffers[TABLE_COUNTS].buf)[STEPS];
    double *logged = (double *)rewards->table.buf + (first + row) * size;
    for (int64_t i = 0; i < size; i++) {
        logged[i] = g->reward->ndim ? number_at(g->reward, row * size + i) : 0;
        if (!(fabs(logged[i]) <= log->reward_limit)) return NAN;
        has_any |= logged[i] != 0;
    }
    return (double)has_any;
}

/* Fills in a step's numbers and flags. False if one needs the Python path. */
static inline int take_numbers(const Log *log, const Given *g, int64_t row, Step *step) {
    double terminated = number_at(g->terminated, row), truncated = number_at(g->truncated, row);
    double reward = log->takes[REWARD] ? take_array_reward(log, g, row) : number_at(g->reward, row);
    *step = (Step){reward, g->priority ? number_at(g->priority, row) : NAN,
                   number_at(g->discount, row), NAN, NAN, NAN,
                   .terminated = terminated == 1, .truncated = truncated == 1};
    int fine = fabs(step->reward) <= log->reward_limit && step->discount >= 0 && step->discount <= 1 &&
               is_flag(terminated) && is_flag(truncated) &&
               (!g->priority || fabs(step->priority) <= log->priority_limit);
    if (g->q_values) {
        double action = g->q_width > 1 ? number_at(g->carried[0], row) : 0;
        if (!(action >= 0 && action < g->q_width)) return 0;
        step->q_chosen = number_at(g->q_values, row * g->q_width + (int64_t)action);
        step->q_best = best_of(g->q_values, row, g->q_width);
        fine &= fabs(step->q_chosen) <= FLT_MAX && fabs(step->q_best) <= FLT_MAX;
    }
    if (g->next_q_values) {
        step->next_q_best = best_of(g->next_q_values, row, g->next_q_width);
        fine &= fabs(step->next_q_best) <= FLT_MAX;
        /* They are those of the next episode's first observation. */
        if (log->mode == SAME_STEP && (step->terminated || step->truncated)) step->next_q_best = NAN;
    }
    return fine;
}

/* With a `seal_at` below 0, the caller has no lock, and needs the permit. */
static int has_room(const Log *log, int64_t rows, int64_t seal_at) {
    const int64_t *permit = log->buffers[PERMIT].buf;
    if (seal_at < 0 && (uint64_t)permit[PERMITTED_THREAD] == PyThread_get_thread_ident())
        seal_at = permit[PERMITTED_STEPS];
    const int64_t *counts = log->buffers[TABLE_COUNTS].buf;
    int64_t at = counts[STEPS], row = counts[OBSERVATIONS];
    int fits = counts[FRESH] < seal_at && counts[LONGEST] < log->max_env_steps && at >= 0 && row >= 0 &&
               (at + rows) * (int64_t)sizeof(Step) <= log->buffers[TABLE_STEPS].len &&
               row * log->obs_row_bytes + 2 * rows * log->obs.row_bytes <= log->buffers[TABLE_OBS].len;
    for (const Carried *each = log->carried; each < log->carried + log->carried_count; each++)
        fits &= (at + rows) * each->nest.row_bytes <= each->table.len;
    return fits;
}

/* Writes the step to free rows. Returns the row of its first next_obs, or -1 for the Python path. */
static int64_t write_rows(const Log *restrict log, const Given *restrict g, int64_t endings) {
    const Py_buffer *b = log->buffers;
    const int64_t *counts = b[TABLE_COUNTS].buf, *last_step = b[LAST_STEP].buf;
    const int64_t *last_obs = b[LAST_OBS].buf, *times = b[TIME].buf;
    const uint8_t *has_ended = b[HAS_ENDED].buf, *has_row = b[HAS_ROW].buf;
    uint8_t *table = b[TABLE_OBS].buf;
    int64_t size = log->obs_row_bytes, free_row = counts[OBSERVATIONS];
    Step *steps = (Step *)b[TABLE_STEPS].buf + counts[STEPS];
    for (int64_t row = 0; row < g->rows; row++) {
        Step *step = &steps[row];
        int64_t env = env_of(g, row);
        if (row + AHEAD < g->rows) PREFETCH(step + AHEAD);
        if (env < 0 || env >= log->envs || last_obs[env] < 0 ||
            last_obs[env] + log->obs_rows > counts[OBSERVATIONS])
            return -1;
        if (!take_numbers(log, g, row, step) || (g->rows < log->envs && !has_row[env])) return -1;
        int is_end = step->terminated | step->truncated, is_open = last_step[env] != NO_STEP;
        int is_same = is_same_row(&log->obs, g->obs, row, table + last_obs[env] * size);
        int is_reset = log->mode == NEXT_STEP && has_ended[env];
        if ((is_open && !is_same) || (log->trust == UNTRUSTED && (has_ended[env] || is_end)) ||
            (has_ended[env] && log->mode == DISABLED && is_same) ||
            (is_reset && (!is_same || is_end || (step->reward != 0 && log->trust != DECLARED))))
            return -1;
        step->time = is_open ? times[env] + 1 : 0;
        step->env = is_reset ? -1 : (int32_t)env;
        step->obs = (int32_t)(is_same ? last_obs[env] : free_row);
        step->next_obs = (int32_t)env; /* until `commit` */
        if (!is_same) {
            copy_rows(&log->obs, g->obs, row, 1, table + free_row * size);
            free_row += log->obs_rows;
        }
    }
    int64_t older_bytes = log->obs.row_bytes - size; /* of a stack's frames but the newest */
    if (older_bytes && !memcmp(table + free_row * size - older_bytes, g->next_obs->data, older_bytes)) {
        memcpy(table + free_row * size, g->next_obs->data + older_bytes, size);
        free_row -= log->obs_rows - 1;
    } else copy_rows(&log->obs, g->next_obs, 0, g->rows, table + free_row * size);
    for (int64_t row = 0, done = 0; g->final_obs && row < g->rows && done < endings; row++)
        if (steps[row].terminated || steps[row].truncated)
            memcpy(table + (free_row + row) * size, g->final_obs + done++ * size, size);
    for (int i = 0; i < log->carried_count - log->takes[REWARD]; i++) {
        const Carried *each = &log->carried[i];
        copy_rows(&each->nest, g->carried[i], 0, g->rows,
                  (uint8_t *)each->table.buf + counts[STEPS] * each->nest.row_bytes);
    }
    return free_row;
}

/* Makes the written rows part of the log. */
static void commit(const Log *log, int64_t rows, int64_t first_next_obs) {
    const Py_buffer *b = log->buffers;
    int64_t *counts = b[TABLE_COUNTS].buf, *last_step = b[LAST_STEP].buf, *last_obs = b[LAST_OBS].buf;
    int64_t *times = b[TIME].buf, *fresh_of = b[FRESH_OF].buf, at = counts[STEPS],
            longest = counts[LONGEST];
    uint8_t *has_ended = b[HAS_ENDED].buf, *has_row = b[HAS_ROW].buf;
    for (int64_t row = 0; row < rows; row++) {
        Step *step = (Step *)b[TABLE_STEPS].buf + at + row;
        int64_t env = step->next_obs;
        has_ended[env] = step->terminated || step->truncated, has_row[env] = (uint8_t)log->is_vector;
        last_step[env] = has_ended[env] || step->env < 0 ? NO_STEP : at + row;
        last_obs[env] = step->next_obs = (int32_t)(first_next_obs + row);
        times[env] = step->time;
        if (++fresh_of[env] > longest) longest = fresh_of[env];
    }
    counts[STEPS] = at + rows, counts[OBSERVATIONS] = first_next_obs + rows * log->obs_rows;
    counts[FRESH] += rows, counts[LONGEST] = longest;
}

static PyObject *py_add(PyObject *capsule, PyObject *const *two, Py_ssize_t count) {
    const Log *log = PyCapsule_GetPointer(capsule, NULL);
    if (count != 2 || PyTuple_Size(two[1]) != ARGUMENTS) return raise_problem("the step is wrong");
    int64_t seal_at = PyLong_AsLongLong(two[0]), endings = 0, first_next_obs = -1;
    if (PyErr_Occurred()) return NULL;
    if (!has_room(log, 0, seal_at)) return PyBool_FromLong(0); /* before a tensor is copied in vain */
    PyObject *args[ARGUMENTS];
    for (int i = 0; i < ARGUMENTS; i++) args[i] = PyTuple_GetItem(two[1], i);
    Value few[STACK_VALUES];
    Reader reader = log->reader;
    reader.values = log->most_values <= STACK_VALUES ? few : malloc(log->most_values * sizeof(Value));
    Given given = {.rows = log->envs};
    if (reader.values && read_arguments(log, &reader, args, &given, &endings) &&
        has_room(log, given.rows, seal_at))
        RUN(seal_at >= 0 && given.rows * log->obs.row_bytes > LONG_WORK_BYTES / 2,
            first_next_obs = write_rows(log, &given, endings));
    if (first_next_obs >= 0) commit(log, given.rows, first_next_obs);
    if (first_next_obs >= 0) PyList_SetItem(log->last_next_obs, 0, Py_NewRef(args[NEXT_OBS]));
    release_from(&reader, 0), free(given.final_obs);
    if (reader.values != few) free(reader.values);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(first_next_obs >= 0);
}

static void let_go(Log *log) {
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&log->buffers[i]);
    for (int i = 0; i < MAX_CARRIED; i++)
        free_nest(&log->carried[i].nest), PyBuffer_Release(&log->carried[i].table);
    free_nest(&log->obs);
    Py_DECREF(log->reader.array_type), Py_DECREF(log->reader.scalar_type);
    Py_DECREF(log->reader.to_plain), Py_DECREF(log->info_keys), Py_DECREF(log->last_next_obs);
    free(log);
}

static void close_capsule(PyObject *capsule) { let_go(PyCapsule_GetPointer(capsule, NULL)); }

static Problem hold(Log *log, PyObject *tables, PyObject *obs, PyObject *carried) {
    int64_t count = PyList_Size(carried);
    if (PyTuple_Size(tables) != BUFFERS || count < 1 || count > MAX_CARRIED ||
        !compile_nest(&log->obs, obs) || PyTuple_Size(log->info_keys) < FIRST_FINAL_NAME)
        return "the arguments are wrong";
    for (int i = 0; i < BUFFERS; i++)
        if (PyObject_GetBuffer(PyTuple_GetItem(tables, i), &log->buffers[i], PyBUF_WRITABLE) < 0)
            return "a table is not writable";
    log->most_values = 3 * log->obs.arrays + ARGUMENTS;
    for (; log->carried_count < count; log->carried_count++) {
        Carried *each = &log->carried[log->carried_count];
        PyObject *nodes, *table;
        if (!PyArg_ParseTuple(PyList_GetItem(carried, log->carried_count), "iOO", &each->argument,
                              &nodes, &table) ||
            each->argument < 0 || each->argument >= ARGUMENTS || !compile_nest(&each->nest, nodes) ||
            PyObject_GetBuffer(table, &each->table, PyBUF_WRITABLE) < 0)
            return "a carried nest is wrong";
        log->takes[each->argument] = 1, log->most_values += each->nest.arrays;
    }
    const Py_buffer *b = log->buffers;
    log->envs = COUNT(b[LAST_STEP]);
    int agree = COUNT(b[LAST_OBS]) == log->envs && COUNT(b[TIME]) == log->envs &&
                COUNT(b[FRESH_OF]) == log->envs && b[HAS_ENDED].len == log->envs &&
                b[HAS_ROW].len == log->envs && COUNT(b[TABLE_COUNTS]) == COUNTS &&
                COUNT(b[PERMIT]) == PERMIT_CELLS && PyList_Size(log->last_next_obs) == 1 &&
                b[TABLE_STEPS].itemsize == sizeof(Step) && (log->is_vector || log->envs == 1) &&
                (log->obs_rows == 1 || (log->obs_rows > 1 && !log->mode && log->obs.arrays == 1));
    if (agree) log->obs_row_bytes = log->obs.row_bytes / log->obs_rows;
    return agree ? NULL : WRONG_LENGTHS;
}

static PyMethodDef add_method = {"add", (PyCFunction)(void (*)(void))py_add, METH_FASTCALL, NULL};

PyObject *py_adder(PyObject *self, PyObject *args) {
    PyObject *tables, *obs, *carried;
    Log set = {0};
    Reader *reader = &set.reader;
    if (!PyArg_ParseTuple(args, "O!OO!O!O!OO!O!LLLLLdd", &PyTuple_Type, &tables, &obs, &PyList_Type,
                          &carried, &PyType_Type, &reader->array_type, &PyType_Type,
                          &reader->scalar_type, &reader->to_plain, &PyTuple_Type, &set.info_keys,
                          &PyList_Type, &set.last_next_obs, &set.mode, &set.is_vector, &set.trust,
                          &set.obs_rows, &set.max_env_steps, &set.reward_limit, &set.priority_limit))
        return NULL;
    Log *log = malloc(sizeof(Log));
    if (!log) return raise_problem(NO_MEMORY);
    *log = set;
    Py_INCREF(reader->array_type), Py_INCREF(reader->scalar_type), Py_INCREF(reader->to_plain),
        Py_INCREF(set.info_keys), Py_INCREF(set.last_next_obs);
    Problem problem = hold(log, tables, obs, carried);
    PyObject *capsule = problem ? NULL : PyCapsule_New(log, NULL, close_capsule);
    if (!capsule) return let_go(log), raise_problem(problem ? problem : NO_MEMORY);
    PyObject *function = PyCFunction_New(&add_method, capsule);
    Py_DECREF(capsule);
    return function;
}
