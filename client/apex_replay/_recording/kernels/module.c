/* The kernels that make items of a log's steps. twin.py specifies them; every index is checked. */
#include "nstep.h"
#include "steps.h"

enum { LONG_WORK_STEPS = 1 << 14 };

#define STEP_COUNT(buffer) ((int64_t)((buffer).len / sizeof(Step)))

/* A counting sort. `envs` has room for each row's environment, so that the rows are read only once. */
static Problem sort_steps(const Step *rows, int64_t count, int32_t *envs, int64_t *order, int64_t *ends,
                          int64_t env_count) {
    memset(ends, 0, env_count * sizeof *ends);
    for (int64_t i = 0; i < count; i++) {
        int32_t env = envs[i] = rows[i].env;
        if (env < -1 || env >= env_count) return "an environment is out of range";
        if (env >= 0) ends[env]++;
    }
    for (int64_t env = 0, start = 0; env < env_count; env++) {
        int64_t own = ends[env];
        ends[env] = start, start += own;
    }
    for (int64_t i = 0; i < count; i++)
        if (envs[i] >= 0) order[ends[envs[i]]++] = i;
    return NULL;
}

static PyObject *py_sort_steps(PyObject *self, PyObject *args) {
    Py_buffer rows, order, ends;
    if (!PyArg_ParseTuple(args, "y*w*w*", &rows, &order, &ends)) return NULL;
    int64_t count = STEP_COUNT(rows);
    int32_t *envs = malloc((count + 1) * sizeof(int32_t));
    Problem problem = COUNT(order) != count ? WRONG_LENGTHS : envs ? NULL : NO_MEMORY;
    if (!problem)
        RUN(count > LONG_WORK_STEPS,
            problem = sort_steps(rows.buf, count, envs, order.buf, ends.buf, COUNT(ends)));
    free(envs);
    RELEASE(&rows, &order, &ends);
    return none_or_raise(problem);
}

static int64_t find_runs(const Step *rows, int64_t count, int64_t *remaining, uint8_t *is_closed,
                         int64_t *obs_at, int64_t *obs_rows) {
    int64_t observations = 0;
    for (int64_t first = 0, last = 0; last < count; last++) {
        uint8_t has_ended = rows[last].terminated || rows[last].truncated;
        obs_at[last] = observations, obs_rows[observations++] = rows[last].obs;
        if (!has_ended && last + 1 < count && rows[last + 1].env == rows[last].env) continue;
        obs_rows[observations++] = rows[last].next_obs;
        for (; first <= last; first++)
            remaining[first] = last - first + 1, is_closed[first] = has_ended;
    }
    return observations;
}

static PyObject *py_find_runs(PyObject *self, PyObject *args) {
    Py_buffer rows, remaining, is_closed, obs_at, obs_rows;
    if (!PyArg_ParseTuple(args, "y*w*w*w*w*", &rows, &remaining, &is_closed, &obs_at, &obs_rows))
        return NULL;
    int64_t count = STEP_COUNT(rows), found = 0;
    int agree = COUNT(remaining) == count && is_closed.len == count && COUNT(obs_at) == count &&
                COUNT(obs_rows) >= 2 * count;
    if (agree)
        RUN(count > LONG_WORK_STEPS,
            found = find_runs(rows.buf, count, remaining.buf, is_closed.buf, obs_at.buf, obs_rows.buf));
    RELEASE(&rows, &remaining, &is_closed, &obs_at, &obs_rows);
    return agree ? PyLong_FromLongLong(found) : raise_problem(WRONG_LENGTHS);
}

typedef struct { int64_t count, *ends; float *sums; uint8_t *flags; double *priorities; } Items;

static Problem sum_windows(const Step *rows, int64_t count, const int64_t *remaining,
                           const int64_t *starts, int64_t n_step, double gamma, Items items) {
    for (int64_t i = 0; i < items.count; i++) {
        int64_t start = starts[i];
        if (start < 0 || start >= count || remaining[start] < 1 || remaining[start] > count - start)
            return "a window is out of range";
        int64_t length = remaining[start] < n_step ? remaining[start] : n_step, end = start + length - 1;
        PerStep rewards = {&rows[start].reward, sizeof(Step)};
        PerStep discounts = {&rows[start].discount, sizeof(Step)};
        double reward = n_step_reward(rewards, discounts, gamma, length);
        double discount = n_step_discount(discounts, gamma, length, rows[end].terminated);
        double priority = rows[start].priority, best = rows[end].next_q_best;
        if (isnan(priority) && !isnan(rows[start].q_chosen)) {
            for (int64_t at = end + (remaining[start] > n_step); isnan(best) && at >= start; at--)
                best = rows[at].q_best;
            priority = reward + discount * best - rows[start].q_chosen;
        }
        items.ends[i] = end, items.priorities[i] = priority;
        items.sums[i] = (float)reward, items.sums[items.count + i] = (float)discount;
        items.flags[i] = rows[end].terminated, items.flags[items.count + i] = rows[end].truncated;
    }
    return NULL;
}

static PyObject *py_sum_windows(PyObject *self, PyObject *args) {
    Py_buffer rows, remaining, starts, ends, sums, flags, priorities;
    long long n_step;
    double gamma;
    if (!PyArg_ParseTuple(args, "y*y*y*Ldw*w*w*w*", &rows, &remaining, &starts, &n_step, &gamma, &ends,
                          &sums, &flags, &priorities))
        return NULL;
    Items items = {COUNT(starts), ends.buf, sums.buf, flags.buf, priorities.buf};
    int agree = COUNT(remaining) == STEP_COUNT(rows) && ends.len == starts.len &&
                sums.len == starts.len && flags.len == 2 * items.count &&
                priorities.len == starts.len && n_step > 0;
    Problem problem = agree ? NULL : WRONG_LENGTHS;
    if (!problem)
        RUN(items.count > LONG_WORK_STEPS,
            problem = sum_windows(rows.buf, STEP_COUNT(rows), remaining.buf, starts.buf, n_step, gamma,
                                  items));
    RELEASE(&rows, &remaining, &starts, &ends, &sums, &flags, &priorities);
    return none_or_raise(problem);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(adder), METHOD(sort_steps), METHOD(find_runs), METHOD(sum_windows), {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return named_c(PyModule_Create(&definition)); }
