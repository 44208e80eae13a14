/* The kernels that follow an episode from step to step, a run at a time, and sum along it. */
#include "items.h"
#include "nstep.h"

/* A row of `links`: how many runs away the episode goes on, or at most 0. */
typedef struct { int32_t back, ahead; } Links;
typedef struct { const int64_t *firsts; const Links *links; int64_t count, oldest; } Runs;
/* A step, and its run. */
typedef struct { int64_t number, run; } Step;

enum { SEARCHED_AT_ONCE = 64 };

static Problem read_runs(Py_buffer firsts, Py_buffer links, int64_t oldest, Py_buffer numbers,
                         Runs *runs) {
    *runs = (Runs){firsts.buf, links.buf, COUNT(links), oldest};
    if (COUNT(firsts) != runs->count + 1) return WRONG_LENGTHS;
    for (int64_t i = 0; i < COUNT(numbers); i++) {
        int64_t number = ((const int64_t *)numbers.buf)[i];
        if (number < oldest || number < runs->firsts[0] || number >= runs->firsts[runs->count])
            return "a step is not live";
    }
    return NULL;
}

/* Several binary searches in step, so that their cache misses overlap. */
static void find_runs(Runs runs, const int64_t *numbers, int64_t count, int64_t *found) {
    if (count > SEARCHED_AT_ONCE) count = SEARCHED_AT_ONCE;
    for (int64_t i = 0; i < count; i++) found[i] = 0;
    for (int64_t left = runs.count, half; left > 1; left -= half) {
        half = left / 2;
        for (int64_t i = 0; i < count; i++)
            found[i] += half & -(int64_t)(runs.firsts[found[i] + half] <= numbers[i]);
    }
}

/* These two move a step by up to `most`, and return by how much. */
static inline int64_t go_back(Runs runs, Step *step, int64_t most) {
    for (int64_t left = most;; left--) {
        int64_t first = runs.firsts[step->run];
        int64_t room = step->number - (first > runs.oldest ? first : runs.oldest);
        if (left <= room) return step->number -= left, most;
        step->number -= room, left -= room;
        int64_t gap = runs.links[step->run].back;
        if (gap <= 0 || gap > step->run) return most - left;
        step->run -= gap, step->number = runs.firsts[step->run + 1] - 1;
    }
}

static inline int64_t go_ahead(Runs runs, Step *step, int64_t most) {
    for (int64_t left = most;; left--) {
        int64_t room = runs.firsts[step->run + 1] - 1 - step->number;
        if (left <= room) return step->number += left, most;
        step->number += room, left -= room;
        int64_t gap = runs.links[step->run].ahead;
        if (gap <= 0 || gap >= runs.count - step->run) return most - left;
        step->run += gap, step->number = runs.firsts[step->run];
    }
}

static inline void follow_one(Runs runs, Step step, int64_t offset, int64_t length, int64_t *out) {
    int64_t at = 0;
    if (offset < 0) {
        int64_t lacking = -offset - go_back(runs, &step, -offset);
        while (at < lacking && at < length) out[at++] = -1;
    }
    if (at < length && (offset <= 0 || go_ahead(runs, &step, offset) == offset))
        do out[at++] = step.number;
        while (at < length && go_ahead(runs, &step, 1));
    while (at < length) out[at++] = -1;
}

PyObject *py_extent(PyObject *self, PyObject *args) {
    Py_buffer firsts, links, numbers, out;
    long long oldest, most_before, most_after;
    if (!PyArg_ParseTuple(args, "(y*y*L)y*LLw*", &firsts, &links, &oldest, &numbers, &most_before,
                          &most_after, &out))
        return NULL;
    Runs runs;
    const int64_t *number = numbers.buf;
    int64_t count = COUNT(numbers), *before = out.buf, found[SEARCHED_AT_ONCE];
    Problem problem = read_runs(firsts, links, oldest, numbers, &runs);
    if (COUNT(out) != 2 * count || most_before < 0 || most_after < 0) problem = WRONG_LENGTHS;
    for (int64_t i = 0; i < count && !problem; i++) {
        if (i % SEARCHED_AT_ONCE == 0) find_runs(runs, number + i, count - i, found);
        Step first = {number[i], found[i % SEARCHED_AT_ONCE]}, last = first;
        before[i] = go_back(runs, &first, most_before);
        before[count + i] = go_ahead(runs, &last, most_after);
    }
    RELEASE(&firsts, &links, &numbers, &out);
    return none_or_raise(problem);
}

PyObject *py_follow(PyObject *self, PyObject *args) {
    Py_buffer firsts, links, numbers, out;
    long long oldest, offset;
    if (!PyArg_ParseTuple(args, "(y*y*L)y*Lw*", &firsts, &links, &oldest, &numbers, &offset, &out))
        return NULL;
    Runs runs;
    const int64_t *number = numbers.buf;
    int64_t count = COUNT(numbers), length = count ? COUNT(out) / count : 0, found[SEARCHED_AT_ONCE];
    Problem problem = read_runs(firsts, links, oldest, numbers, &runs);
    if (COUNT(out) != count * length) problem = WRONG_LENGTHS;
    for (int64_t i = 0; i < count && !problem; i++) {
        if (i % SEARCHED_AT_ONCE == 0) find_runs(runs, number + i, count - i, found);
        follow_one(runs, (Step){number[i], found[i % SEARCHED_AT_ONCE]}, offset, length,
                   (int64_t *)out.buf + i * length);
    }
    RELEASE(&firsts, &links, &numbers, &out);
    return none_or_raise(problem);
}

static inline int64_t goal_of(Runs runs, Step step, int from_start, int is_final, double choice) {
    if (from_start) go_back(runs, &step, INT64_MAX);
    Step last = step;
    int64_t after = go_ahead(runs, &last, INT64_MAX);
    if (is_final) return last.number;
    go_ahead(runs, &step, (int64_t)(choice * (double)(after + 1)));
    return step.number;
}

PyObject *py_choose_goals(PyObject *self, PyObject *args) {
    Py_buffer firsts, links, numbers, uniform, out;
    long long oldest;
    int from_start, is_final;
    double share;
    if (!PyArg_ParseTuple(args, "(y*y*L)y*y*(ppd)w*", &firsts, &links, &oldest, &numbers, &uniform,
                          &from_start, &is_final, &share, &out))
        return NULL;
    Runs runs;
    const int64_t *number = numbers.buf;
    int64_t count = COUNT(numbers), *steps = out.buf, found[SEARCHED_AT_ONCE];
    const double *choice = uniform.buf;
    Problem problem = read_runs(firsts, links, oldest, numbers, &runs);
    if (COUNT(uniform) != 2 * count || COUNT(out) != 2 * count) problem = WRONG_LENGTHS;
    for (int64_t i = 0; i < count && !problem; i++) {
        if (i % SEARCHED_AT_ONCE == 0) find_runs(runs, number + i, count - i, found);
        Step step = {number[i], found[i % SEARCHED_AT_ONCE]};
        steps[2 * i] = step.number;
        steps[2 * i + 1] =
            choice[count + i] < share ? goal_of(runs, step, from_start, is_final, choice[i]) : -1;
    }
    RELEASE(&firsts, &links, &numbers, &uniform, &out);
    return none_or_raise(problem);
}

PyObject *py_sum_steps(PyObject *self, PyObject *args) {
    Py_buffer rewards, gammas, lengths, terminated, sums, discounts;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*w*", &rewards, &gammas, &lengths, &terminated, &sums,
                          &discounts))
        return NULL;
    int64_t count = COUNT(lengths), n = count ? COUNT(gammas) / count : 0;
    int64_t width = count ? COUNT(sums) / count : 0;
    int agree = terminated.len == count && COUNT(discounts) == count && COUNT(rewards) == count * n * width;
    for (int64_t i = 0; i < count && agree; i++) {
        int64_t length = ((const int64_t *)lengths.buf)[i];
        if (!(agree = length >= 1 && length <= n)) break;
        PerStep own = {(const double *)gammas.buf + i * n, 8};
        for (int64_t j = 0; j < width; j++) {
            PerStep element = {(const double *)rewards.buf + i * n * width + j, 8 * width};
            ((double *)sums.buf)[i * width + j] = n_step_reward(element, own, 1, length);
        }
        ((double *)discounts.buf)[i] = n_step_discount(own, 1, length, ((uint8_t *)terminated.buf)[i]);
    }
    RELEASE(&rewards, &gammas, &lengths, &terminated, &sums, &discounts);
    return none_or_raise(agree ? NULL : WRONG_LENGTHS);
}
