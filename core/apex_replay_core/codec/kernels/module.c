/* Python's way into the block kernels, with the signatures of twin.py. */
#include "held.h"

/* No field is larger, so no product of a shape overflows. */
#define MAX_FIELD_BYTES ((int64_t)1 << KIND_SHIFT)

static int is_sound(Shape s) {
    int64_t sides[] = {s.rows, s.outer, s.parts, s.inner}, size = 1;
    for (int i = 0; i < 4; i++)
        if (sides[i] < 1 || sides[i] > MAX_FIELD_BYTES || (size *= sides[i]) > MAX_FIELD_BYTES)
            return 0;
    return 1;
}

static Problem read_records(Py_buffer data, int64_t size, const Py_buffer *shapes, Records *records) {
    if (size < 1 || data.len % size) return WRONG_LENGTHS;
    *records = (Records){data.buf, data.len / size, size, 0, 0, NULL};
    if (shapes) records->fields = COUNT(*shapes) / 4, records->shapes = shapes->buf;
    for (int64_t f = 0; f < records->fields; f++) {
        if (!is_sound(records->shapes[f])) return "a shape is out of range";
        records->references += records->shapes[f].rows * records->shapes[f].parts;
    }
    return 4 * records->references > size ? WRONG_LENGTHS : NULL;
}

static PyObject *py_first_equal(PyObject *self, PyObject *args) {
    Py_buffer data, offsets, out;
    long long size;
    if (!PyArg_ParseTuple(args, "y*y*Lw*", &data, &offsets, &size, &out)) return NULL;
    Problem problem = out.len == offsets.len ? NULL : WRONG_LENGTHS;
    if (!problem)
        RUN((double)COUNT(offsets) * size > LONG_WORK_BYTES,
            problem = first_equal(span(data), offsets.buf, COUNT(offsets), size, out.buf));
    RELEASE(&data, &offsets, &out);
    return none_or_raise(problem);
}

static Problem rank_distinct(const int64_t *values, int64_t *count, int64_t *distinct, int64_t *ranks) {
    int64_t low = *count ? values[0] : 0, high = low, found = 0;
    for (int64_t i = 0; i < *count; i++)
        low = values[i] < low ? values[i] : low, high = values[i] > high ? values[i] : high;
    if (low < 0 || high > INT32_MAX) return "a value is out of range";
    int32_t *rank_of = calloc(high - low + 1, sizeof(int32_t));
    if (!rank_of) return NO_MEMORY;
    for (int64_t i = 0; i < *count; i++) rank_of[values[i] - low] = 1;
    for (int64_t value = low; value <= high; value++)
        if (rank_of[value - low]) rank_of[value - low] = (int32_t)found, distinct[found++] = value;
    for (int64_t i = 0; i < *count; i++) ranks[i] = rank_of[values[i] - low];
    return free(rank_of), *count = found, NULL;
}

static PyObject *py_rank_distinct(PyObject *self, PyObject *args) {
    Py_buffer values, distinct, ranks;
    if (!PyArg_ParseTuple(args, "y*w*w*", &values, &distinct, &ranks)) return NULL;
    int64_t count = COUNT(values);
    Problem problem = distinct.len == values.len && ranks.len == values.len ? NULL : WRONG_LENGTHS;
    if (!problem) problem = rank_distinct(values.buf, &count, distinct.buf, ranks.buf);
    RELEASE(&values, &distinct, &ranks);
    return problem ? raise_problem(problem) : PyLong_FromLongLong(count);
}

static PyObject *py_raw_frames(PyObject *self, PyObject *args) {
    Py_buffer data, offsets;
    long long size;
    if (!PyArg_ParseTuple(args, "y*y*L", &data, &offsets, &size)) return NULL;
    int is_sound = size >= 0 && size < MAX_FIELD_BYTES && COUNT(offsets) < MAX_FIELD_BYTES;
    int64_t length = is_sound ? COUNT(offsets) * (HEADER + size) : 0;
    PyObject *frames = is_sound ? PyBytes_FromStringAndSize(NULL, length) : NULL;
    Problem problem = frames ? NULL : WRONG_LENGTHS;
    uint8_t *out = frames ? (uint8_t *)PyBytes_AsString(frames) : NULL;
    if (!problem)
        RUN(length > LONG_WORK_BYTES,
            problem = raw_frames(span(data), offsets.buf, COUNT(offsets), size, out));
    RELEASE(&data, &offsets);
    if (problem) Py_XDECREF(frames);
    return problem ? raise_problem(problem) : frames;
}

static Problem unweave_all(Span data, const int64_t *offsets, int64_t count, Shape s, Span out) {
    if (!is_sound(s)) return "a shape is out of range";
    int64_t size = s.outer * s.parts * s.inner;
    if (out.size / size != count) return WRONG_LENGTHS;
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = offsets[i];
        if (!holds(data, offset, size)) return "an offset is out of range";
        unweave(data.data + offset, s, out.data + i * size);
    }
    return NULL;
}

static PyObject *py_unweave(PyObject *self, PyObject *args) {
    Py_buffer data, offsets, out;
    long long outer, parts, inner;
    if (!PyArg_ParseTuple(args, "y*y*LLLw*", &data, &offsets, &outer, &parts, &inner, &out))
        return NULL;
    Shape shape = {1, outer, parts, inner};
    Problem problem;
    RUN(out.len > LONG_WORK_BYTES,
        problem = unweave_all(span(data), offsets.buf, COUNT(offsets), shape, span(out)));
    RELEASE(&data, &offsets, &out);
    return none_or_raise(problem);
}

static PyObject *py_encode_deltas(PyObject *self, PyObject *args) {
    Py_buffer data, offsets, ends;
    long long size, key_bytes, most_bytes;
    if (!PyArg_ParseTuple(args, "y*y*LLLw*", &data, &offsets, &size, &key_bytes, &most_bytes, &ends))
        return NULL;
    int64_t count = COUNT(offsets), encoded = 0;
    int sound = count <= MAX_CHAIN && COUNT(ends) >= count - 1 && key_bytes > HEADER &&
                key_bytes < MAX_FIELD_BYTES;
    uint8_t *out = sound ? malloc(count * key_bytes + 1) : NULL;
    Problem problem = !sound ? WRONG_LENGTHS : out ? NULL : NO_MEMORY;
    if (!problem)
        RUN((double)count * size > LONG_WORK_BYTES,
            problem = encode_deltas(span(data), offsets.buf, count, size, key_bytes, most_bytes, out,
                                    ends.buf, &encoded));
    Py_ssize_t length = encoded ? ((int64_t *)ends.buf)[encoded - 1] - key_bytes : 0;
    PyObject *result =
        problem ? raise_problem(problem) : Py_BuildValue("y#L", out, length, (long long)encoded);
    free(out);
    RELEASE(&data, &offsets, &ends);
    return result;
}

static PyObject *py_pack(PyObject *self, PyObject *args) {
    Py_buffer frame;
    long long stride;
    if (!PyArg_ParseTuple(args, "y*L", &frame, &stride)) return NULL;
    uint8_t *out = malloc(PACKED_BOUND(frame.len));
    Problem problem = stride < GROUP || stride > frame.len ? "the stride is out of range"
                      : out                                ? NULL
                                                           : NO_MEMORY;
    int64_t length = 0;
    if (!problem) RUN(frame.len > LONG_WORK_BYTES, length = pack(span(frame), stride, out));
    PyObject *result =
        problem ? raise_problem(problem) : PyBytes_FromStringAndSize((char *)out, length);
    free(out);
    RELEASE(&frame);
    return result;
}

static PyObject *py_check_frames(PyObject *self, PyObject *args) {
    Py_buffer pool, data, shapes;
    long long record_bytes, values, given;
    if (!PyArg_ParseTuple(args, "y*y*LLy*L", &pool, &data, &record_bytes, &values, &shapes, &given))
        return NULL;
    Records records;
    int64_t budget = given;
    Problem problem = read_records(data, record_bytes, &shapes, &records);
    if (!problem && (values < 0 || values > record_bytes / 4 - records.references))
        problem = WRONG_LENGTHS;
    if (!problem)
        RUN(pool.len > LONG_WORK_BYTES, problem = check_frames(span(pool), records, values, &budget));
    RELEASE(&pool, &data, &shapes);
    return problem ? none_or_raise(problem) : PyLong_FromLongLong(budget);
}

/* `objects` are the columns. */
static Problem decode_into(Sources sources, Records records, PyObject *objects, Py_buffer rows) {
    Held held;
    Span *columns = NULL;
    Problem problem = hold(&held, objects, PyBUF_WRITABLE);
    if (!problem && COUNT(rows) != records.count) problem = "there must be one row for each record";
    if (!problem && held.count != records.fields) problem = WRONG_LENGTHS;
    if (!problem && !(columns = calloc(held.count + 1, sizeof(Span)))) problem = NO_MEMORY;
    double work = 0;
    for (int64_t f = 0; f < held.count && !problem; f++) {
        Shape s = records.shapes[f];
        work += (double)records.count * s.rows * s.outer * s.parts * s.inner;
        problem = take(&held, f, &columns[f]);
    }
    if (!problem)
        RUN(work > LONG_WORK_BYTES, problem = decode_frames(sources, records, columns, rows.buf));
    free(columns), let_go(&held);
    return problem;
}

static PyObject *py_decode_frames(PyObject *self, PyObject *args) {
    Py_buffer pool, data, shapes, rows;
    long long record_bytes;
    PyObject *objects;
    if (!PyArg_ParseTuple(args, "y*y*Ly*Oy*", &pool, &data, &record_bytes, &shapes, &objects, &rows))
        return NULL;
    Records records;
    Span only = span(pool);
    Problem problem = read_records(data, record_bytes, &shapes, &records);
    if (!problem) problem = decode_into((Sources){&only}, records, objects, rows);
    RELEASE(&pool, &data, &shapes, &rows);
    return none_or_raise(problem);
}

/* Sets *spans to a new array with each segment that a place names. There are `references` places
 * for each of `count` records. */
static Problem find_segments(Held *segments, Py_buffer frames, int64_t count, int64_t references,
                             Span **spans) {
    if (references < 1 || references > MAX_REFERENCES || references * count != COUNT(frames) ||
        segments->count > MAX_SEGMENTS)
        return WRONG_LENGTHS;
    if (!(*spans = malloc((segments->count + 1) * sizeof(Span)))) return NO_MEMORY;
    const int64_t *places = frames.buf;
    for (int64_t i = 0; i < COUNT(frames); i++) {
        Span found;
        Problem problem = take(segments, places[i] < 0 ? -1 : places[i] >> 32, &found);
        if (problem) return problem;
        (*spans)[places[i] >> 32] = found;
    }
    return NULL;
}

static PyObject *py_decode_places(PyObject *self, PyObject *args) {
    PyObject *segments, *columns;
    Py_buffer frames, shapes, rows;
    if (!PyArg_ParseTuple(args, "Oy*y*Oy*", &segments, &frames, &shapes, &columns, &rows)) return NULL;
    Held held;
    Records records;
    Span *spans = NULL;
    Problem problem = hold(&held, segments, PyBUF_SIMPLE);
    if (!problem) problem = read_records((Py_buffer){0}, 4 * MAX_REFERENCES, &shapes, &records);
    records.count = COUNT(rows);
    if (!problem) problem = find_segments(&held, frames, records.count, records.references, &spans);
    if (!problem) problem = decode_into((Sources){spans, 0, frames.buf}, records, columns, rows);
    free(spans), let_go(&held);
    RELEASE(&frames, &shapes, &rows);
    return none_or_raise(problem);
}

static Problem spread_pair(Records records, PyObject *pair, const int64_t *rows) {
    long long offset;
    PyObject *object;
    Py_buffer column;
    if (!pair || !PyArg_ParseTuple(pair, "LO", &offset, &object) ||
        PyObject_GetBuffer(object, &column, PyBUF_WRITABLE | PyBUF_ND) < 0)
        return WRONG_LENGTHS;
    Problem problem = column.ndim == 2 && column.itemsize == 1 ? NULL : WRONG_LENGTHS;
    if (!problem)
        RUN((double)records.count * column.shape[1] > LONG_WORK_BYTES,
            problem = spread(records, offset, column.shape[1], span(column), column.shape[0], rows));
    RELEASE(&column);
    return problem;
}

static PyObject *py_spread(PyObject *self, PyObject *args) {
    Py_buffer data, rows;
    long long record_bytes;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "y*LOy*", &data, &record_bytes, &pairs, &rows)) return NULL;
    Records records;
    Py_ssize_t count = PySequence_Size(pairs);
    Problem problem = count < 0 ? WRONG_LENGTHS : read_records(data, record_bytes, NULL, &records);
    if (!problem && COUNT(rows) != records.count) problem = "there must be one row for each record";
    for (Py_ssize_t i = 0; i < count && !problem; i++) {
        PyObject *pair = PySequence_GetItem(pairs, i);
        problem = spread_pair(records, pair, rows.buf);
        Py_XDECREF(pair);
    }
    RELEASE(&data, &rows);
    return none_or_raise(problem);
}

/* Fills `from` with the record of each item, and if they have references, then the pool of each. */
static Problem find_places(Held *segments, const Place *places, int64_t count, int64_t record_bytes,
                           int64_t references, Span *from) {
    for (int64_t i = 0; i < count; i++) {
        Place place = places[i];
        Span segment;
        Problem problem = take(segments, place.segment, &segment);
        if (problem) return problem;
        if (!holds(segment, place.record, record_bytes) ||
            (references && !holds(segment, place.pool, place.pool_size)))
            return "an offset is out of range";
        from[i] = (Span){segment.data + place.record, record_bytes};
        if (references) from[count + i] = (Span){segment.data + place.pool, place.pool_size};
    }
    return NULL;
}

static PyObject *py_gather(PyObject *self, PyObject *args) {
    PyObject *segments;
    Py_buffer places, records, pool;
    long long record_bytes, references;
    if (!PyArg_ParseTuple(args, "Oy*LLw*w*", &segments, &places, &record_bytes, &references,
                          &records, &pool))
        return NULL;
    Held held;
    int64_t count = COUNT(places) / 4, used = 0;
    Problem problem = hold(&held, segments, PyBUF_SIMPLE);
    if (record_bytes < 1 || references < 0 || references > record_bytes / 4 || pool.len > UINT32_MAX)
        problem = WRONG_LENGTHS;
    else if (count > records.len / record_bytes) count = records.len / record_bytes;
    Span *from = problem ? NULL : malloc((2 * count + 1) * sizeof(Span));
    if (!problem && !from) problem = NO_MEMORY;
    if (!problem) problem = find_places(&held, places.buf, count, record_bytes, references, from);
    if (!problem)
        RUN(references || count * record_bytes > LONG_WORK_BYTES,
            problem = gather(from, &count, record_bytes, references, records.buf, span(pool), &used));
    free(from), let_go(&held);
    RELEASE(&places, &records, &pool);
    return problem ? raise_problem(problem) : Py_BuildValue("LL", (long long)count, (long long)used);
}

static PyObject *py_gather_frames(PyObject *self, PyObject *args) {
    PyObject *segments;
    Py_buffer frames, records, pool;
    long long record_bytes;
    if (!PyArg_ParseTuple(args, "Oy*Lw*w*", &segments, &frames, &record_bytes, &records, &pool))
        return NULL;
    Held held;
    int64_t count = record_bytes > 0 ? records.len / record_bytes : 0, used = 0;
    int64_t references = count ? COUNT(frames) / count : 0;
    Span *spans = NULL;
    Problem problem = hold(&held, segments, PyBUF_SIMPLE);
    if (references > record_bytes / 4 || pool.len > UINT32_MAX) problem = WRONG_LENGTHS;
    if (!problem) problem = find_segments(&held, frames, count, references, &spans);
    if (!problem)
        RUN(1, problem = gather_frames(spans, frames.buf, &count, record_bytes, references,
                                       records.buf, span(pool), &used));
    free(spans), let_go(&held);
    RELEASE(&frames, &records, &pool);
    return problem ? raise_problem(problem) : Py_BuildValue("LL", (long long)count, (long long)used);
}

static PyObject *py_store_bytes(PyObject *self, PyObject *args) {
    Py_buffer segment, data;
    long long at;
    if (!PyArg_ParseTuple(args, "w*Ly*", &segment, &at, &data)) return NULL;
    int fits = holds(span(segment), at, data.len);
    if (fits)
        RUN(data.len > LONG_WORK_BYTES,
            (copy_out((uint8_t *)segment.buf + at, data.buf, data.len, data.len > LONG_WORK_BYTES / 8),
             finish_copies()));
    RELEASE(&segment, &data);
    return none_or_raise(fits ? NULL : "an offset is out of range");
}

typedef struct { int64_t offset, size; } FieldPlace;

/* `copy` is the memory of `records`. The pooled ones of `columns` are moved to its start. */
static Problem decode_stored(const Span *from, Records records, uint8_t *copy, const FieldPlace *fields,
                             Span *columns, int64_t column_count, const int64_t *rows) {
    int64_t count = records.count, used = 0, pooled = 0;
    Problem problem = gather(from, &count, records.size, 0, copy, (Span){0}, &used);
    for (int64_t f = 0; f < column_count && !problem; f++) {
        FieldPlace field = fields[f];
        if (field.offset < 0) columns[pooled++] = columns[f];
        else if (field.size > 0)
            problem = spread(records, field.offset, field.size, columns[f],
                             columns[f].size / field.size, rows);
    }
    if (problem || pooled != records.fields) return problem ? problem : WRONG_LENGTHS;
    return pooled ? decode_frames((Sources){from + count, 1}, records, columns, rows) : NULL;
}

static PyObject *py_decode_stored(PyObject *self, PyObject *args) {
    PyObject *segment_objects, *column_objects;
    Py_buffer places, fields, shapes, positions;
    long long record_bytes;
    if (!PyArg_ParseTuple(args, "Oy*Ly*y*Oy*", &segment_objects, &places, &record_bytes, &fields,
                          &shapes, &column_objects, &positions))
        return NULL;
    Held segments, held = {0};
    Records records;
    int64_t count = COUNT(places) / 4;
    Problem problem = hold(&segments, segment_objects, PyBUF_SIMPLE);
    if (!problem) problem = hold(&held, column_objects, PyBUF_WRITABLE);
    if (!problem) problem = read_records((Py_buffer){0}, record_bytes, &shapes, &records);
    if (!problem && (held.count != COUNT(fields) / 2 || record_bytes > MAX_FIELD_BYTES))
        problem = WRONG_LENGTHS;
    if (!problem && positions.len && positions.len != 4 * count)
        problem = "there must be one row for each record";
    Span *from = problem
                     ? NULL
                     : malloc((2 * count + held.count + 1) * sizeof(Span) + count * (8 + record_bytes));
    if (!problem && !from) problem = NO_MEMORY;
    if (!problem) {
        Span *columns = from + 2 * count;
        int64_t *rows = (int64_t *)(columns + held.count), work = 0;
        uint8_t *copy = (uint8_t *)(rows + count);
        records.data = copy, records.count = count;
        for (int64_t i = 0; i < count; i++)
            rows[i] = positions.len ? load32((uint8_t *)positions.buf + 4 * i) : i;
        for (int64_t f = 0; f < held.count && !problem; f++)
            if (!(problem = take(&held, f, &columns[f]))) work += columns[f].size;
        if (!problem)
            problem = find_places(&segments, places.buf, count, record_bytes, records.references, from);
        if (!problem)
            RUN(work > LONG_WORK_BYTES,
                problem = decode_stored(from, records, copy, fields.buf, columns, held.count, rows));
    }
    free(from), let_go(&segments), let_go(&held);
    RELEASE(&places, &fields, &shapes, &positions);
    return none_or_raise(problem);
}

static PyObject *py_first_outside(PyObject *self, PyObject *args) {
    Py_buffer values;
    double limit, value;
    if (!PyArg_ParseTuple(args, "y*d", &values, &limit)) return NULL;
    int64_t count = COUNT(values), at = 0;
    for (; at < count; at++) {
        memcpy(&value, (uint8_t *)values.buf + 8 * at, 8);
        if (!(fabs(value) <= limit)) break;
    }
    RELEASE(&values);
    return PyLong_FromLongLong(at < count ? at : -1);
}

static PyObject *py_first_foreign(PyObject *self, PyObject *args) {
    Py_buffer keys;
    long long lowest, first_byte, bytes;
    if (!PyArg_ParseTuple(args, "y*LLL", &keys, &lowest, &first_byte, &bytes)) return NULL;
    int64_t count = COUNT(keys), at = 0;
    for (; at < count; at++) {
        uint64_t key = load64((uint8_t *)keys.buf + 8 * at);
        if ((int64_t)key < lowest || (uint8_t)(key - first_byte) >= bytes) break;
    }
    RELEASE(&keys);
    return PyLong_FromLongLong(at < count ? at : -1);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(first_equal),   METHOD(rank_distinct), METHOD(raw_frames),    METHOD(unweave),
    METHOD(encode_deltas), METHOD(pack),          METHOD(check_frames),  METHOD(decode_frames),
    METHOD(spread),        METHOD(value_sizes),   METHOD(join_values),   METHOD(gather),
    METHOD(gather_frames), METHOD(decode_places), METHOD(decode_stored), METHOD(store_bytes),
    METHOD(first_outside), METHOD(first_foreign),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return named_c(PyModule_Create(&definition)); }
