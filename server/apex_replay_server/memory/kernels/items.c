/* The kernels of the index and the block store, and of a draw's points. twin.py specifies them. */
#include "items.h"

enum { KEY_STEP = 256 };
/* twin.BLOCK_COLUMNS; the first four are an item's place. */
enum { SEGMENT, RECORD, POOL, POOL_BYTES, FIRST, RECORD_BYTES, LAYOUT, BORN_US, BLOCK_COLUMNS };

/* A row of `jumps`. */
typedef struct { int64_t number, key; } Jump;

PyObject *py_stratify(PyObject *self, PyObject *args) {
    Py_buffer randoms, out;
    double scale;
    if (!PyArg_ParseTuple(args, "y*dw*", &randoms, &scale, &out)) return NULL;
    int64_t count = COUNT(out), *order = calloc(2 * count + 1, sizeof(int64_t)), *next = order + count;
    Problem problem = COUNT(randoms) != 2 * count ? WRONG_LENGTHS : order ? NULL : NO_MEMORY;
    const double *within = randoms.buf, *ranks = problem ? NULL : within + count;
    /* Uniform numbers are nearly sorted once they are in `count` buckets. */
    for (int64_t i = 0; i < count && !problem; i++)
        if (ranks[i] >= 0 && ranks[i] * count < count) next[(int64_t)(ranks[i] * count) + 1]++;
        else problem = "a random number is out of range";
    if (!problem) {
        for (int64_t i = 0; i < count; i++) next[i + 1] += next[i];
        for (int64_t i = 0; i < count; i++) order[next[(int64_t)(ranks[i] * count)]++] = i;
        for (int64_t i = 1, j; i < count; i++) {
            int64_t own = order[i];
            for (j = i; j > 0 && ranks[order[j - 1]] > ranks[own]; j--) order[j] = order[j - 1];
            order[j] = own;
        }
        for (int64_t i = 0; i < count; i++) ((double *)out.buf)[i] = (within[i] + order[i]) / count * scale;
    }
    free(order);
    RELEASE(&randoms, &out);
    return none_or_raise(problem);
}

PyObject *py_items_at(PyObject *self, PyObject *args) {
    Py_buffer slots, jumps, table, numbers, keys, blocks;
    long long oldest;
    if (!PyArg_ParseTuple(args, "y*Ly*y*w*w*w*", &slots, &oldest, &jumps, &table, &numbers, &keys, &blocks)) return NULL;
    int64_t count = COUNT(slots), slot_count = table.len / 4;
    int agree = numbers.len == slots.len && keys.len == slots.len && blocks.len == 4 * count && COUNT(jumps) >= 2 && slot_count;
    Problem problem = agree ? NULL : WRONG_LENGTHS;
    int64_t lap = agree ? oldest / slot_count * slot_count : 0;
    for (int64_t i = 0; i < count && !problem; i++) {
        int64_t slot = ((int64_t *)slots.buf)[i];
        if (slot < 0 || slot >= slot_count) {
            problem = "a slot is out of range";
            break;
        }
        int64_t number = lap + slot + (lap + slot < oldest) * slot_count;
        const Jump *jump = (Jump *)jumps.buf + COUNT(jumps) / 2 - 1;
        while (jump > (Jump *)jumps.buf && jump->number > number) jump--;
        ((int64_t *)numbers.buf)[i] = number;
        ((int64_t *)keys.buf)[i] = jump->key + (number - jump->number) * KEY_STEP;
        ((uint32_t *)blocks.buf)[i] = ((uint32_t *)table.buf)[slot];
    }
    RELEASE(&slots, &jumps, &table, &numbers, &keys, &blocks);
    return none_or_raise(problem);
}

PyObject *py_live_slots(PyObject *self, PyObject *args) {
    Py_buffer keys, jumps, out;
    long long start, stop, slot_count;
    if (!PyArg_ParseTuple(args, "y*y*LLLw*", &keys, &jumps, &start, &stop, &slot_count, &out)) return NULL;
    int agree = out.len == keys.len && COUNT(jumps) >= 2 && slot_count > 0 && stop - start <= slot_count;
    int64_t live = 0, lap = agree ? start / slot_count * slot_count : 0;
    for (int64_t i = 0; agree && i < COUNT(keys); i++) {
        int64_t key, end = stop, slot = -1;
        memcpy(&key, (uint8_t *)keys.buf + 8 * i, 8);
        const Jump *jump = (Jump *)jumps.buf + COUNT(jumps) / 2 - 1;
        for (; jump > (Jump *)jumps.buf && jump->key > key; jump--) end = jump->number < stop ? jump->number : stop;
        int64_t number = key < jump->key ? -1 : jump->number + (key - jump->key) / KEY_STEP;
        if (number >= start && number < end) live++, slot = number - lap - (number - lap >= slot_count) * slot_count;
        ((int64_t *)out.buf)[i] = slot;
    }
    RELEASE(&keys, &jumps, &out);
    return agree ? PyLong_FromLongLong(live) : raise_problem(WRONG_LENGTHS);
}

PyObject *py_locate(PyObject *self, PyObject *args) {
    Py_buffer rows, blocks, numbers, places, layouts, born_us;
    long long first_block, first_segment;
    if (!PyArg_ParseTuple(args, "y*LLy*y*w*w*w*", &rows, &first_block, &first_segment, &blocks, &numbers, &places,
                          &layouts, &born_us))
        return NULL;
    int64_t count = COUNT(numbers);
    int agree = blocks.len == 4 * count && COUNT(places) == 4 * count && layouts.len == numbers.len && born_us.len == numbers.len;
    Problem problem = agree ? NULL : WRONG_LENGTHS;
    for (int64_t i = 0; i < count && !problem; i++) {
        int64_t at = (uint32_t)(((uint32_t *)blocks.buf)[i] - (uint32_t)first_block);
        if (at >= COUNT(rows) / BLOCK_COLUMNS) {
            problem = "a block is out of range";
            break;
        }
        const int64_t *row = (int64_t *)rows.buf + at * BLOCK_COLUMNS;
        int64_t *place = (int64_t *)places.buf + 4 * i;
        place[SEGMENT] = row[SEGMENT] - first_segment, place[POOL] = row[POOL], place[POOL_BYTES] = row[POOL_BYTES];
        place[RECORD] = row[RECORD] + (((int64_t *)numbers.buf)[i] - row[FIRST]) * row[RECORD_BYTES];
        ((int64_t *)layouts.buf)[i] = row[LAYOUT], ((int64_t *)born_us.buf)[i] = row[BORN_US];
    }
    RELEASE(&rows, &blocks, &numbers, &places, &layouts, &born_us);
    return none_or_raise(problem);
}

PyObject *py_total_age(PyObject *self, PyObject *args) {
    Py_buffer born_us;
    double now_us, total = 0;
    if (!PyArg_ParseTuple(args, "y*d", &born_us, &now_us)) return NULL;
    for (int64_t i = 0; i < COUNT(born_us); i++) total += now_us - (double)((int64_t *)born_us.buf)[i];
    RELEASE(&born_us);
    return PyFloat_FromDouble(total);
}
