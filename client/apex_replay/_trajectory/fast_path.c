/* The fast path of Actor.add: one call puts a step in the log. fast_path.py says which steps.
 *
 * It either does what Actor.add would do in Python, or changes nothing and leaves the step to that,
 * which alone raises errors. It holds the GIL throughout. */
#include <float.h>
#include <math.h>

#include "buffers.h"

enum { NO_AUTORESET, NEXT_STEP, SAME_STEP, DISABLED };
enum { NO_STEP = -1 };
/* The entries of StepLog.counts. */
enum { STEPS, OBSERVATIONS, FRESH, COUNTS };
enum { TABLE_STEPS, TABLE_OBS, TABLE_ACTIONS, LAST_STEP, LAST_OBS, TIME, TABLE_COUNTS, HAS_ENDED,
       HAS_ROW, BUFFERS };
enum { OBS, ACTION, REWARD, NEXT_OBS, TERMINATED, TRUNCATED, Q_VALUES, NEXT_Q_VALUES, PRIORITY,
       DISCOUNT, ARGUMENTS };

/* _steplog._STEP */
typedef struct {
    double reward, priority, discount, q_chosen, q_best, next_q_best;
    int64_t time;
    int32_t env, obs, next_obs;
    uint8_t terminated, truncated, is_sent;
} Step;

typedef struct {
    Py_buffer buffers[BUFFERS], obs_like, action_like; /* the last two have one row's type and shape */
    PyObject *array_type, *scalar_type;
    int64_t mode, envs;
    int is_vector, is_declared; /* as in _autoreset.Autoreset */
    double reward_limit, priority_limit;
} Log;

/* An argument: a Python number, or a NumPy array or scalar in C order. */
typedef struct { Py_buffer view; char kind; double number; int64_t integer; } Value;

/* NumPy calls an int64 'l' or 'q', by platform and by origin. */
static char kind_of(const Py_buffer *view) {
    const char *format = view->format;
    if (format[0] == 0 || format[1] != 0) return 0;
    if (format[0] == 'l') return view->itemsize == 8 ? 'q' : 'i';
    return format[0];
}

static int take(const Log *log, PyObject *object, Value *value) {
    int is_over = 0;
    if (PyFloat_CheckExact(object)) return value->kind = 'F', value->number = PyFloat_AsDouble(object), 1;
    if (PyBool_Check(object)) return value->kind = 'T', value->number = object == Py_True, 1;
    if (PyLong_CheckExact(object)) {
        value->integer = PyLong_AsLongLongAndOverflow(object, &is_over);
        return value->kind = 'N', value->number = (double)value->integer, !is_over;
    }
    int is_array = (PyObject *)Py_TYPE(object) == log->array_type;
    if (!is_array && !PyObject_TypeCheck(object, (PyTypeObject *)log->scalar_type)) return 0;
    if (PyObject_GetBuffer(object, &value->view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return PyErr_Clear(), 0;
    return (value->kind = kind_of(&value->view)) && (is_array || !value->view.ndim);
}

static int is_python(const Value *value) { return !value->view.obj; }

/* Whether it has a row for each environment, each with these axes. */
static int has_rows(const Log *log, const Value *value, int axes, const Py_ssize_t *shape) {
    int first = log->is_vector;
    if (is_python(value) || value->view.ndim != first + axes) return 0;
    if (first && value->view.shape[0] != log->envs) return 0;
    return !axes || !memcmp(value->view.shape + first, shape, axes * sizeof *shape);
}

static const uint8_t *rows_like(const Log *log, const Value *value, const Py_buffer *like) {
    if (value->kind == 'N' && !log->is_vector && !like->ndim && kind_of(like) == 'q')
        return (const uint8_t *)&value->integer;
    int is_like = value->kind == kind_of(like) && has_rows(log, value, like->ndim, like->shape);
    return is_like ? value->view.buf : NULL;
}

#define READ(type) { type v; memcpy(&v, (const type *)value->view.buf + at, sizeof v); return (double)v; }

/* NaN for a type that is not read here, which then fails every check. */
static inline double number(const Value *value, int64_t at) {
    if (is_python(value)) return value->number;
    at *= value->view.ndim > 0;
    switch (value->kind) {
    case 'd': READ(double)
    case 'f': READ(float)
    case 'q': READ(int64_t)
    case 'i': READ(int32_t)
    case '?': READ(uint8_t)
    default: return NAN;
    }
}

static int is_column(const Log *log, const Value *value) {
    return is_python(value) || !value->view.ndim || has_rows(log, value, 0, NULL);
}

/* The values for each environment: 1 for the chosen action's alone, or 0 if they are neither. */
static int64_t q_width(const Log *log, const Value *value) {
    if (is_column(log, value)) return 1;
    const Py_ssize_t *last = value->view.shape + value->view.ndim - 1;
    return has_rows(log, value, 1, last) ? *last : 0;
}

static double best_of(const Value *q, int64_t env, int64_t width) {
    double best = -INFINITY;
    for (int64_t at = env * width; at < (env + 1) * width; at++) {
        double value = number(q, at);
        if (isnan(value)) return NAN;
        best = value > best ? value : best;
    }
    return best;
}

static int is_flag(double value) { return value == 0 || value == 1; }

/* Fills in all but where the steps' observations are. False if a number needs the Python path. */
static int read_numbers(const Log *log, const Value *in, PyObject *const *args, Step *steps) {
    int has_priority = args[PRIORITY] != Py_None;
    int64_t width = args[Q_VALUES] == Py_None ? -1 : q_width(log, &in[Q_VALUES]);
    int64_t next_width = args[NEXT_Q_VALUES] == Py_None ? -1 : q_width(log, &in[NEXT_Q_VALUES]);
    char kind = in[ACTION].kind;
    int fine = width && next_width && is_column(log, &in[REWARD]) && is_column(log, &in[DISCOUNT]) &&
               is_column(log, &in[TERMINATED]) && is_column(log, &in[TRUNCATED]) &&
               is_column(log, &in[PRIORITY]) &&
               (width <= 1 || ((kind == 'N' || kind == 'q' || kind == 'i') && is_column(log, &in[ACTION])));
    for (int64_t env = 0; env < log->envs && fine; env++) {
        double terminated = number(&in[TERMINATED], env), truncated = number(&in[TRUNCATED], env);
        Step step = {number(&in[REWARD], env), has_priority ? number(&in[PRIORITY], env) : NAN,
                     number(&in[DISCOUNT], env), NAN, NAN, NAN,
                     .terminated = terminated == 1, .truncated = truncated == 1};
        fine = fabs(step.reward) <= log->reward_limit && step.discount >= 0 && step.discount <= 1 &&
               is_flag(terminated) && is_flag(truncated) &&
               (!has_priority || fabs(step.priority) <= log->priority_limit);
        if (width > 0) {
            double action = width > 1 ? number(&in[ACTION], env) : 0;
            if (!(action >= 0 && action < width)) return 0;
            step.q_chosen = number(&in[Q_VALUES], env * width + (int64_t)action);
            step.q_best = best_of(&in[Q_VALUES], env, width);
            fine &= fabs(step.q_chosen) <= FLT_MAX && fabs(step.q_best) <= FLT_MAX;
        }
        if (next_width > 0) {
            step.next_q_best = best_of(&in[NEXT_Q_VALUES], env, next_width);
            fine &= fabs(step.next_q_best) <= FLT_MAX;
        }
        steps[env] = step;
    }
    return fine;
}

/* Until the counts move at the very end, it writes only to rows that are free. */
static int add(const Log *log, const Value *in, PyObject *const *args, int64_t seal_at) {
    const Py_buffer *buffers = log->buffers;
    int64_t *counts = buffers[TABLE_COUNTS].buf, *last_step = buffers[LAST_STEP].buf;
    int64_t *last_obs = buffers[LAST_OBS].buf, *times = buffers[TIME].buf;
    uint8_t *has_ended = buffers[HAS_ENDED].buf, *table = buffers[TABLE_OBS].buf;
    int64_t envs = log->envs, at = counts[STEPS], row = counts[OBSERVATIONS];
    int64_t size = log->obs_like.len, action_size = log->action_like.len;
    const uint8_t *obs = rows_like(log, &in[OBS], &log->obs_like);
    const uint8_t *next_obs = rows_like(log, &in[NEXT_OBS], &log->obs_like);
    const uint8_t *actions = rows_like(log, &in[ACTION], &log->action_like);
    if (!obs || !next_obs || !actions || counts[FRESH] >= seal_at || at < 0 || row < 0 ||
        (at + envs) * (int64_t)sizeof(Step) > buffers[TABLE_STEPS].len ||
        (at + envs) * action_size > buffers[TABLE_ACTIONS].len ||
        (row + 2 * envs) * size > buffers[TABLE_OBS].len)
        return 0;
    Step *steps = (Step *)buffers[TABLE_STEPS].buf + at;
    if (!read_numbers(log, in, args, steps)) return 0;

    for (int64_t env = 0; env < envs; env++) {
        Step *step = &steps[env];
        if (last_obs[env] < 0 || last_obs[env] >= counts[OBSERVATIONS]) return 0;
        int is_same = !memcmp(obs + env * size, table + last_obs[env] * size, size);
        int is_open = last_step[env] != NO_STEP, ends = step->terminated || step->truncated;
        int is_reset = log->mode == NEXT_STEP && has_ended[env];
        int has_reward = step->reward != 0 && !log->is_declared;
        if ((is_open && !is_same) || (is_reset && (!is_same || ends || has_reward)) ||
            (log->mode == SAME_STEP && ends) || (log->mode == DISABLED && has_ended[env] && is_same))
            return 0;
        step->time = is_open ? times[env] + 1 : 0;
        step->env = is_reset ? -1 : (int32_t)env;
        step->obs = (int32_t)(is_same ? last_obs[env] : row);
        if (!is_same) memcpy(table + row++ * size, obs + env * size, size);
    }
    memcpy(table + row * size, next_obs, envs * size);
    memcpy((uint8_t *)buffers[TABLE_ACTIONS].buf + at * action_size, actions, envs * action_size);
    for (int64_t env = 0; env < envs; env++) {
        Step *step = &steps[env];
        has_ended[env] = step->terminated || step->truncated;
        last_step[env] = has_ended[env] || step->env < 0 ? NO_STEP : at + env;
        last_obs[env] = step->next_obs = (int32_t)(row + env);
        times[env] = step->time;
    }
    memset(buffers[HAS_ROW].buf, log->is_vector, envs);
    counts[STEPS] = at + envs, counts[OBSERVATIONS] = row + envs, counts[FRESH] += envs;
    return 1;
}

static PyObject *py_add(PyObject *capsule, PyObject *const *given, Py_ssize_t count) {
    const Log *log = PyCapsule_GetPointer(capsule, NULL);
    if (count != 2 || PyTuple_Size(given[1]) != ARGUMENTS) return raise_problem("the step is wrong");
    int64_t seal_at = PyLong_AsLongLong(given[0]);
    if (PyErr_Occurred()) return NULL;
    PyObject *args[ARGUMENTS];
    Value in[ARGUMENTS];
    int fine = 1;
    for (int i = 0; i < ARGUMENTS; i++) {
        args[i] = PyTuple_GetItem(given[1], i);
        in[i].view.obj = NULL, in[i].kind = 0, in[i].number = NAN, in[i].integer = 0;
        fine = fine && (args[i] == Py_None || take(log, args[i], &in[i]));
    }
    fine = fine && add(log, in, args, seal_at);
    for (int i = 0; i < ARGUMENTS; i++) PyBuffer_Release(&in[i].view);
    return PyBool_FromLong(fine);
}

static void let_go(Log *log) {
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&log->buffers[i]);
    RELEASE(&log->obs_like, &log->action_like);
    Py_XDECREF(log->array_type), Py_XDECREF(log->scalar_type);
    free(log);
}

static void close_capsule(PyObject *capsule) { let_go(PyCapsule_GetPointer(capsule, NULL)); }

static Problem hold(Log *log, PyObject *tables, PyObject *obs_like, PyObject *action_like) {
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
    if (PyTuple_Size(tables) != BUFFERS || PyObject_GetBuffer(obs_like, &log->obs_like, flags) < 0 ||
        PyObject_GetBuffer(action_like, &log->action_like, flags) < 0)
        return "the arguments are wrong";
    for (int i = 0; i < BUFFERS; i++)
        if (PyObject_GetBuffer(PyTuple_GetItem(tables, i), &log->buffers[i], PyBUF_WRITABLE) < 0)
            return "a table is not writable";
    const Py_buffer *b = log->buffers;
    log->envs = COUNT(b[LAST_STEP]);
    int agree = COUNT(b[LAST_OBS]) == log->envs && COUNT(b[TIME]) == log->envs &&
                b[HAS_ENDED].len == log->envs && b[HAS_ROW].len == log->envs &&
                COUNT(b[TABLE_COUNTS]) == COUNTS && b[TABLE_STEPS].itemsize == sizeof(Step) &&
                (log->is_vector || log->envs == 1);
    return agree ? NULL : "the tables' lengths do not agree";
}

static PyMethodDef add_method = {"add", (PyCFunction)(void (*)(void))py_add, METH_FASTCALL, NULL};

static PyObject *py_adder(PyObject *self, PyObject *args) {
    PyObject *tables, *obs_like, *action_like, *array_type, *scalar_type;
    long long mode;
    int is_vector, is_declared;
    double reward_limit, priority_limit;
    if (!PyArg_ParseTuple(args, "O!OOO!O!Lppdd", &PyTuple_Type, &tables, &obs_like, &action_like,
                          &PyType_Type, &array_type, &PyType_Type, &scalar_type, &mode,
                          &is_vector, &is_declared, &reward_limit, &priority_limit))
        return NULL;
    Log *log = calloc(1, sizeof(Log));
    if (!log) return raise_problem(NO_MEMORY);
    log->array_type = Py_NewRef(array_type), log->scalar_type = Py_NewRef(scalar_type);
    log->mode = mode, log->is_vector = is_vector, log->is_declared = is_declared;
    log->reward_limit = reward_limit, log->priority_limit = priority_limit;
    Problem problem = hold(log, tables, obs_like, action_like);
    PyObject *capsule = problem ? NULL : PyCapsule_New(log, NULL, close_capsule);
    if (!capsule) return let_go(log), raise_problem(problem ? problem : NO_MEMORY);
    PyObject *function = PyCFunction_New(&add_method, capsule);
    Py_DECREF(capsule);
    return function;
}

static PyMethodDef methods[] = {{"adder", py_adder, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return named_c(PyModule_Create(&definition)); }
