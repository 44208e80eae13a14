/* The kernels of the index and the block store, and those that do a whole draw or update. */
#include "items.h"

enum { KEY_STEP = 256 };
/* twin.BLOCK_COLUMNS; the first four are an item's place. */
enum { SEGMENT, RECORD, POOL, POOL_BYTES, FIRST, RECORD_BYTES, LAYOUT, BORN_US, BLOCK_COLUMNS };

/* A row of `jumps`. */
typedef struct { int64_t number, key; } Jump;

/* Each of these is followed by the format and the arguments with which to parse it. */
typedef struct { long long oldest; Py_buffer jumps, table; } Index;
#define INDEX "Ly*y*"
#define INDEX_OF(index) &index.oldest, &index.jumps, &index.table

typedef struct { Py_buffer jumps; long long start, stop, slot_count; } Live;
#define LIVE "y*LLL"
#define LIVE_OF(live) &live.jumps, &live.start, &live.stop, &live.slot_count

typedef struct { Py_buffer rows; long long first_block; } Store;
#define STORE "y*L"
#define STORE_OF(store) &store.rows, &store.first_block

static Problem stratify(const double *randoms, int64_t count, double scale, double *out) {
    const double *ranks = randoms + count;
    for (int64_t i = 0; i < count; i++)
        if (!(ranks[i] >= 0 && ranks[i] * count < count)) return "a random number is out of range";
    int64_t *order = calloc(2 * count + 1, sizeof(int64_t));
    if (!order) return NO_MEMORY;
    /* Uniform numbers are nearly sorted once they are in `count` buckets. */
    int64_t *next = order + count;
    for (int64_t i = 0; i < count; i++) next[(int64_t)(ranks[i] * count) + 1]++;
    for (int64_t i = 0; i < count; i++) next[i + 1] += next[i];
    for (int64_t i = 0; i < count; i++) order[next[(int64_t)(ranks[i] * count)]++] = i;
    for (int64_t i = 1, j; i < count; i++) {
        int64_t own = order[i];
        for (j = i; j > 0 && ranks[order[j - 1]] > ranks[own]; j--) order[j] = order[j - 1];
        order[j] = own;
    }
    for (int64_t i = 0; i < count; i++) out[i] = (randoms[i] + order[i]) / count * scale;
    return free(order), NULL;
}

/* The last jump whose number (in column 0) or key (in column 1) is at most this; or else the first. */
static inline const Jump *jump_to(const Jump *first, const Jump *last, int column, int64_t value) {
    if (((const int64_t *)last)[column] <= value) return last;
    for (int64_t left = last - first, half; left > 1; left -= half) {
        half = left / 2;
        first += half & -(int64_t)(((const int64_t *)(first + half))[column] <= value);
    }
    return first;
}

static Problem items_at(const Index *index, const int64_t *slots, int64_t count, int64_t *numbers,
                        int64_t *keys, uint32_t *blocks) {
    int64_t slot_count = index->table.len / 4, oldest = index->oldest;
    if (COUNT(index->jumps) < 2 || !slot_count) return WRONG_LENGTHS;
    const Jump *first = index->jumps.buf, *last = first + COUNT(index->jumps) / 2 - 1;
    for (int64_t i = 0, lap = oldest / slot_count * slot_count; i < count; i++) {
        if (slots[i] < 0 || slots[i] >= slot_count) return "a slot is out of range";
        int64_t number = numbers[i] = lap + slots[i] + (lap + slots[i] < oldest) * slot_count;
        const Jump *jump = jump_to(first, last, 0, number);
        keys[i] = jump->key + (number - jump->number) * KEY_STEP;
        blocks[i] = ((const uint32_t *)index->table.buf)[slots[i]];
    }
    return NULL;
}

/* Returns the number of live keys, or -1 if `live` is not sound. The keys need not be aligned. */
static int64_t live_slots(const Live *live, const uint8_t *keys, int64_t count, int64_t *slots) {
    int64_t start = live->start, stop = live->stop, slot_count = live->slot_count, found = 0;
    if (COUNT(live->jumps) < 2 || slot_count < 1 || stop - start > slot_count) return -1;
    const Jump *first = live->jumps.buf, *last = first + COUNT(live->jumps) / 2 - 1;
    for (int64_t i = 0, lap = start / slot_count * slot_count; i < count; i++) {
        int64_t key;
        memcpy(&key, keys + 8 * i, 8);
        const Jump *jump = jump_to(first, last, 1, key);
        int64_t end = jump < last && jump[1].number < stop ? jump[1].number : stop;
        int64_t number = key < jump->key ? -1 : jump->number + (key - jump->key) / KEY_STEP;
        int is_live = number >= start && number < end;
        slots[i] = is_live ? number - lap - (number - lap >= slot_count) * slot_count : -1;
        found += is_live;
    }
    return found;
}

static Problem locate(const Store *store, const uint32_t *blocks, const int64_t *numbers, int64_t count,
                      int64_t *place, int64_t *layouts, int64_t *born_us) {
    for (int64_t i = 0; i < count; i++, place += 4) {
        int64_t at = (uint32_t)(blocks[i] - (uint32_t)store->first_block);
        if (at >= COUNT(store->rows) / BLOCK_COLUMNS) return "a block is out of range";
        const int64_t *row = (const int64_t *)store->rows.buf + at * BLOCK_COLUMNS;
        place[SEGMENT] = row[SEGMENT];
        place[RECORD] = row[RECORD] + (numbers[i] - row[FIRST]) * row[RECORD_BYTES];
        place[POOL] = row[POOL], place[POOL_BYTES] = row[POOL_BYTES];
        layouts[i] = row[LAYOUT], born_us[i] = row[BORN_US];
    }
    return NULL;
}

static double total_age(const int64_t *born_us, int64_t count, double now_us) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += now_us - (double)born_us[i];
    return total;
}

PyObject *py_stratify(PyObject *self, PyObject *args) {
    Py_buffer randoms, out;
    double scale;
    if (!PyArg_ParseTuple(args, "y*dw*", &randoms, &scale, &out)) return NULL;
    Problem problem =
        randoms.len != 2 * out.len ? WRONG_LENGTHS : stratify(randoms.buf, COUNT(out), scale, out.buf);
    RELEASE(&randoms, &out);
    return none_or_raise(problem);
}

PyObject *py_items_at(PyObject *self, PyObject *args) {
    Index index;
    Py_buffer slots, numbers, keys, blocks;
    if (!PyArg_ParseTuple(args, "y*" INDEX "w*w*w*", &slots, INDEX_OF(index), &numbers, &keys, &blocks))
        return NULL;
    int agree = numbers.len == slots.len && keys.len == slots.len && blocks.len == 4 * COUNT(slots);
    Problem problem = agree
                          ? items_at(&index, slots.buf, COUNT(slots), numbers.buf, keys.buf, blocks.buf)
                          : WRONG_LENGTHS;
    RELEASE(&slots, &index.jumps, &index.table, &numbers, &keys, &blocks);
    return none_or_raise(problem);
}

PyObject *py_live_slots(PyObject *self, PyObject *args) {
    Live live;
    Py_buffer keys, out;
    if (!PyArg_ParseTuple(args, "y*" LIVE "w*", &keys, LIVE_OF(live), &out)) return NULL;
    int64_t found = out.len == keys.len ? live_slots(&live, keys.buf, COUNT(keys), out.buf) : -1;
    RELEASE(&keys, &live.jumps, &out);
    return found < 0 ? raise_problem(WRONG_LENGTHS) : PyLong_FromLongLong(found);
}

PyObject *py_locate(PyObject *self, PyObject *args) {
    Store store;
    Py_buffer blocks, numbers, places, layouts, born_us;
    if (!PyArg_ParseTuple(args, STORE "y*y*w*w*w*", STORE_OF(store), &blocks, &numbers, &places,
                          &layouts, &born_us))
        return NULL;
    int64_t count = COUNT(numbers);
    int agree = blocks.len == 4 * count && COUNT(places) == 4 * count && COUNT(layouts) == count &&
                COUNT(born_us) == count;
    Problem problem =
        agree ? locate(&store, blocks.buf, numbers.buf, count, places.buf, layouts.buf, born_us.buf)
              : WRONG_LENGTHS;
    RELEASE(&store.rows, &blocks, &numbers, &places, &layouts, &born_us);
    return none_or_raise(problem);
}

static void weigh(const double *sums, const double *maxs, double mass, const int64_t *slots,
                  int64_t count, double least, double *values) {
    double *probabilities = values + count, lowest = INFINITY;
    for (int64_t i = 0; i < count; i++) {
        values[i] = maxs[slots[i]], probabilities[i] = sums[slots[i]] / mass;
        lowest = probabilities[i] < lowest ? probabilities[i] : lowest;
    }
    for (int64_t i = 0; i < count; i++)
        probabilities[count + i] = probabilities[i] / (least < 0 ? lowest : least);
}

PyObject *py_draw_batch(PyObject *self, PyObject *args) {
    Index index;
    Store store;
    Py_buffer sums, maxs, starts, randoms, keys, values, places, layouts;
    double least, now_us, age = 0;
    if (!PyArg_ParseTuple(args, "(y*y*y*)(" INDEX ")(" STORE ")y*dd(w*w*w*w*)", &sums, &maxs, &starts,
                          INDEX_OF(index), STORE_OF(store), &randoms, &least, &now_us, &keys, &values,
                          &places, &layouts))
        return NULL;
    int64_t count = COUNT(keys), root = COUNT(starts) ? ((int64_t *)starts.buf)[COUNT(starts) - 1] : -1;
    int agree = maxs.len == sums.len && root >= 0 && root < COUNT(sums) && COUNT(values) == 3 * count &&
                COUNT(places) == 4 * count && COUNT(layouts) == count &&
                (COUNT(randoms) == count || COUNT(randoms) == 2 * count);
    int64_t *slots = agree ? malloc(4 * count * sizeof(int64_t) + 1) : NULL;
    Problem problem = !agree ? WRONG_LENGTHS : slots ? NULL : NO_MEMORY;
    if (!problem) {
        int64_t *numbers = slots + count, *born_us = numbers + count;
        uint32_t *blocks = (uint32_t *)(born_us + count);
        double mass = ((double *)sums.buf)[root], *points = values.buf;
        if (COUNT(randoms) > count) problem = stratify(randoms.buf, count, mass, points);
        else for (int64_t i = 0; i < count; i++) points[i] = ((double *)randoms.buf)[i] * mass;
        if (!problem) problem = find_slots(sums, starts, points, count, slots);
        if (!problem) problem = items_at(&index, slots, count, numbers, keys.buf, blocks);
        if (!problem)
            problem = locate(&store, blocks, numbers, count, places.buf, layouts.buf, born_us);
        if (!problem)
            weigh(sums.buf, maxs.buf, mass, slots, count, least, values.buf),
                age = total_age(born_us, count, now_us);
    }
    free(slots);
    RELEASE(&sums, &maxs, &starts, &index.jumps, &index.table, &store.rows, &randoms, &keys, &values,
            &places, &layouts);
    return problem ? raise_problem(problem) : PyFloat_FromDouble(age);
}

/* Takes a contiguous column of one of these kinds, which must be native. */
static int is_column(PyObject *array, const char *kinds, int64_t count, int most_axes,
                     Py_buffer *view) {
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return PyErr_Clear(), 0;
    return view->format[0] && !view->format[1] && strchr(kinds, view->format[0]) && view->ndim >= 1 &&
           view->ndim <= most_axes && view->shape[0] == count && view->len == count * view->itemsize;
}

PyObject *py_read_updates(PyObject *self, PyObject *args) {
    Live live;
    PyObject *key_array, *error_array;
    Py_buffer keys = {0}, errors = {0}, slots, priorities;
    double epsilon, clip, limit;
    if (!PyArg_ParseTuple(args, "OO(" LIVE ")(ddd)w*w*", &key_array, &error_array, LIVE_OF(live),
                          &epsilon, &clip, &limit, &slots, &priorities))
        return NULL;
    int64_t count = COUNT(slots);
    int fine = priorities.len == slots.len && is_column(key_array, "lq", count, 1, &keys) &&
               keys.itemsize == 8 && is_column(error_array, "fd", count, 2, &errors) &&
               live_slots(&live, keys.buf, count, slots.buf) == count;
    for (int64_t i = 0; i < count && fine; i++) {
        double size = fabs(errors.itemsize == 4 ? ((float *)errors.buf)[i] : ((double *)errors.buf)[i]);
        ((double *)priorities.buf)[i] = size + epsilon < clip ? size + epsilon : clip;
        fine = size <= limit &&
               (uint8_t)((int64_t *)keys.buf)[i] == (uint8_t)((Jump *)live.jumps.buf)->key;
    }
    RELEASE(&keys, &errors, &live.jumps, &slots, &priorities);
    return PyBool_FromLong(fine);
}
