/* The tree kernels. twin.py specifies them; every index and length is checked.
 *
 * Both walk one level at a time for the whole batch, and ask for memory ahead of its use, so that
 * the cache misses of different items overlap. */
#include "items.h"

enum { FAN_OUT = 8, AHEAD = 12, LONG_WORK_ITEMS = 1 << 15 };
/* Where a level has this many targets a group, each group is added up once for all of them. */
enum { SHARERS = 4 };

typedef struct { double *sums, *mins, *maxs; const int64_t *starts; int64_t levels; } Tree;

/* Each level must be whole groups, with room above for their parents. */
static Problem check_levels(Py_buffer starts, int64_t nodes) {
    const int64_t *start = starts.buf;
    int64_t levels = COUNT(starts);
    if (levels < 2 || start[0] != 0) return WRONG_LENGTHS;
    for (int64_t i = 1; i < levels; i++)
        if (start[i] <= start[i - 1] || start[i] >= nodes || start[i] % FAN_OUT) return WRONG_LENGTHS;
    for (int64_t i = 1; i < levels; i++) {
        int64_t end = i + 1 < levels ? start[i + 1] : start[i] + 1;
        if ((start[i] - start[i - 1]) / FAN_OUT > end - start[i]) return WRONG_LENGTHS;
    }
    return NULL;
}

static inline double sum_of(const double *c) {
    return c[0] + c[1] + c[2] + c[3] + c[4] + c[5] + c[6] + c[7];
}

/* Doubles that are not negative sort as their bits do. Less 1, a zero sorts last. */
static inline double min_above_zero(const double *children) {
    uint64_t bits[FAN_OUT], least = UINT64_MAX;
    memcpy(bits, children, sizeof bits);
    for (int i = 0; i < FAN_OUT; i++) least = bits[i] - 1 < least ? bits[i] - 1 : least;
    least += 1;
    double result;
    memcpy(&result, &least, sizeof result);
    return result;
}

static inline double max_of(const double *children) {
    double most = children[0];
    for (int i = 1; i < FAN_OUT; i++) most = children[i] > most ? children[i] : most;
    return most;
}

/* Recomputes the parents of `nodes`, and leaves them there. Returns their number.
 * The lowest bit of an entry says that the node's minimum or maximum changed: most do not, and
 * then those above it need not be read. */
static int64_t raise_level(Tree tree, int64_t level, int64_t *nodes, int64_t count) {
    int64_t below = tree.starts[level], above = tree.starts[level + 1], parents = 0;
    const double *smallest = level ? tree.mins : tree.sums;
    if (count > (above - below) / FAN_OUT) { /* Fewer parents than entries: do them all. */
        count = (above - below) / FAN_OUT;
        for (int64_t i = 0; i < count; i++) nodes[i] = i * FAN_OUT << 1 | 1;
    }
    for (int64_t i = 0; i < count; i++) {
        if (i + AHEAD < count) {
            int64_t later = nodes[i + AHEAD] >> 1;
            PREFETCH(tree.sums + below + later), PREFETCH(tree.sums + above + later / FAN_OUT);
            if (nodes[i + AHEAD] & 1) {
                PREFETCH(tree.maxs + below + later), PREFETCH(tree.maxs + above + later / FAN_OUT);
                PREFETCH(tree.mins + above + later / FAN_OUT);
            }
        }
        int64_t parent = (nodes[i] >> 1) / FAN_OUT, changed = nodes[i] & 1;
        while (i + 1 < count && (nodes[i + 1] >> 1) / FAN_OUT == parent) changed |= nodes[++i] & 1;
        int64_t first = below + parent * FAN_OUT, at = above + parent;
        tree.sums[at] = sum_of(tree.sums + first);
        if (changed) {
            double least = min_above_zero(smallest + first), most = max_of(tree.maxs + first);
            changed = (least != tree.mins[at]) | (most != tree.maxs[at]);
            tree.mins[at] = least, tree.maxs[at] = most;
        }
        nodes[parents++] = parent << 1 | changed;
    }
    return parents;
}

static Problem set(Tree tree, const int64_t *slots, const double *masses, const double *priorities,
                   int64_t count, int64_t *nodes) {
    for (int64_t i = 0; i < count; i++) {
        int64_t slot = slots[i];
        if (slot < 0 || slot >= tree.starts[1]) return "a slot is out of range";
        nodes[i] = slot << 1 | 1;
    }
    for (int64_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            PREFETCH(tree.sums + (nodes[i + AHEAD] >> 1)),
                PREFETCH(tree.maxs + (nodes[i + AHEAD] >> 1));
        tree.sums[nodes[i] >> 1] = masses[i], tree.maxs[nodes[i] >> 1] = priorities[i];
    }
    for (int64_t level = 0; level + 1 < tree.levels; level++)
        count = raise_level(tree, level, nodes, count);
    return NULL;
}

/* running[c] is the sum of the children before child c. */
static inline const double *run_up(const double *children, double *running) {
    running[0] = 0;
    for (int c = 0; c < FAN_OUT; c++) running[c + 1] = running[c] + children[c];
    return running;
}

/* `known` has room for the running sums of count / SHARERS groups. */
static Problem find(Tree tree, double *targets, int64_t count, int64_t *nodes, double *known) {
    memset(nodes, 0, count * sizeof(int64_t));
    for (int64_t level = tree.levels - 2; level >= 0; level--) {
        const double *values = tree.sums + tree.starts[level];
        int64_t groups = (tree.starts[level + 1] - tree.starts[level]) / FAN_OUT;
        int are_known = groups <= count / SHARERS;
        for (int64_t group = 0; are_known && group < groups; group++)
            run_up(values + group * FAN_OUT, known + group * (FAN_OUT + 1));
        for (int64_t i = 0; i < count; i++) {
            if (!are_known && i + AHEAD < count) PREFETCH(values + nodes[i + AHEAD] * FAN_OUT);
            int64_t node = nodes[i];
            if (node < 0 || node >= groups) return "the tree has mass in its padding";
            const double *children = values + node * FAN_OUT;
            double own[FAN_OUT + 1], target = targets[i];
            const double *running = are_known ? known + node * (FAN_OUT + 1) : run_up(children, own);
            int child = (running[4] <= target) * 4;
            child += (running[child + 2] <= target) * 2;
            child += running[child + 1] <= target;
            if (running[FAN_OUT] <= target)
                while (child > 0 && !(children[child] > 0)) child--;
            targets[i] = target - running[child];
            nodes[i] = node * FAN_OUT + child;
        }
    }
    return NULL;
}

static PyObject *py_tree_set(PyObject *self, PyObject *args) {
    Py_buffer sums, mins, maxs, starts, slots, masses, priorities;
    if (!PyArg_ParseTuple(args, "w*w*w*y*y*y*y*", &sums, &mins, &maxs, &starts, &slots, &masses,
                          &priorities))
        return NULL;
    Tree tree = {sums.buf, mins.buf, maxs.buf, starts.buf, COUNT(starts)};
    int64_t *nodes = malloc(slots.len + 1);
    Problem problem = nodes ? check_levels(starts, COUNT(sums)) : NO_MEMORY;
    if (mins.len != sums.len || maxs.len != sums.len || masses.len != slots.len ||
        priorities.len != slots.len)
        problem = WRONG_LENGTHS;
    if (!problem)
        RUN(COUNT(slots) > LONG_WORK_ITEMS,
            problem = set(tree, slots.buf, masses.buf, priorities.buf, COUNT(slots), nodes));
    free(nodes);
    RELEASE(&sums, &mins, &maxs, &starts, &slots, &masses, &priorities);
    return none_or_raise(problem);
}

Problem find_slots(Py_buffer sums, Py_buffer starts, const double *targets, int64_t count,
                   int64_t *slots) {
    Tree tree = {sums.buf, NULL, NULL, starts.buf, COUNT(starts)};
    double *remaining = malloc((count + count / SHARERS * (FAN_OUT + 1) + 1) * 8);
    Problem problem = remaining ? check_levels(starts, COUNT(sums)) : NO_MEMORY;
    if (!problem) {
        memcpy(remaining, targets, 8 * count);
        RUN(count > LONG_WORK_ITEMS, problem = find(tree, remaining, count, slots, remaining + count));
    }
    free(remaining);
    return problem;
}

static PyObject *py_tree_find(PyObject *self, PyObject *args) {
    Py_buffer sums, starts, targets, slots;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &sums, &starts, &targets, &slots)) return NULL;
    Problem problem = slots.len != targets.len
                          ? WRONG_LENGTHS
                          : find_slots(sums, starts, targets.buf, COUNT(slots), slots.buf);
    RELEASE(&sums, &starts, &targets, &slots);
    return none_or_raise(problem);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(tree_set),   METHOD(tree_find), METHOD(stratify),   METHOD(items_at),
    METHOD(live_slots), METHOD(locate),    METHOD(draw_batch), METHOD(read_updates),
    METHOD(extent),     METHOD(follow),    METHOD(choose_goals), METHOD(sum_steps),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return named_c(PyModule_Create(&definition)); }
