/* The reader's side: checking a block, and decoding its items into columns. */
#include "frames.h"

/* Frames are decoded into a buffer with this much to spare, so that copies can be of fixed size. */
enum { SLACK = 64 };
enum { UNCACHED_BYTES = 4 << 20, AHEAD = 16 };

#define WRONG_SIZE "a reference leads to no frame of its field's size"
#define WRONG_KEY "a frame has a wrong key frame"
#define LONG_CHAIN "a chain of frames is too long"

/* Adds the bytes that extend an LZ4 length of 15. Returns -1 if the input ends first. */
static inline int64_t lz4_length(int64_t length, const uint8_t **in, const uint8_t *end) {
    if (*in < end && **in != 255) { /* Nearly always, and with no branch on the length. */
        int64_t is_extended = length == 15, extension = **in;
        *in += is_extended;
        return length + (extension & -is_extended);
    }
    for (int more = length == 15; more; more = *(*in)++ == 255) {
        if (*in == end) return -1;
        length += **in;
    }
    return length;
}

/* Loads before it stores, so the two may overlap. */
static inline void move16(uint8_t *to, const uint8_t *from) {
    uint8_t bytes[16];
    memcpy(bytes, from, 16);
    memcpy(to, bytes, 16);
}

/* Repeats the `distance` bytes before `out`. It may write up to 32 bytes too many. */
static inline void copy_match(uint8_t *out, int64_t distance, int64_t length) {
    const uint8_t *from = out - distance;
    uint8_t *end = out + length;
    if ((distance < 16) & (distance < length)) {
        if (distance == 1) {
            for (uint8_t value = *from; out < end; out += 32) memset(out, value, 32);
        } else if (distance == 3) { /* One colour. To read back what was just stored would stall. */
            for (uint64_t rgb = (load32(from) & 0xFFFFFF) * 0x1000001000001u; out < end; out += 24)
                for (int at = 0; at < 24; at += 6) store64(out + at, rgb);
        } else for (; out - from < 16 && out < end; out += out - from) move16(out, from);
        if (out >= end) return;
    }
    do {
        move16(out, from), move16(out + 16, from + 16);
        out += 32, from += 32;
    } while (out < end);
}

static Problem decode_lz4(Frame frame, uint8_t *start) {
    const uint8_t *in = frame.body, *in_end = in + frame.length;
    uint8_t *out = start, *out_end = start + frame.size;
    while (in < in_end) {
        unsigned token = *in++;
        int64_t literals = token >> 4;
        /* The format keeps matches 12 bytes from the end, and ends in 5 literals. */
        if (literals < 15 && in_end - in >= 16 && out_end - out >= literals + 12) {
            move16(out, in);
            in += literals, out += literals;
        } else {
            literals = lz4_length(literals, &in, in_end);
            if (literals < 0 || literals > in_end - in || literals > out_end - out) break;
            memcpy(out, in, literals);
            in += literals, out += literals;
            if (in == in_end && out == out_end) return NULL;
            if (in_end - in < 2 || out_end - out < 12) break;
        }
        int64_t distance = in[0] | in[1] << 8;
        in += 2;
        int64_t length = lz4_length(token & 15, &in, in_end) + 4;
        if (length < 4 || !distance || distance > out - start || length > out_end - out - 5) break;
        copy_match(out, distance, length);
        out += length;
    }
    return "an LZ4 frame is malformed";
}

static Problem apply_delta(Frame frame, uint8_t *out) {
    int64_t count = frame.length / (1 + WORD), words = (frame.size + WORD - 1) / WORD, at = -1;
    if (frame.length % (1 + WORD)) return "a delta frame is malformed";
    const uint8_t *gaps = frame.body, *changed = gaps + count;
    for (int64_t i = 0; i < count; i++) {
        at += gaps[i] + 1;
        if (at >= words) return "a delta frame is malformed";
        memcpy(out + at * WORD, changed + i * WORD, WORD);
    }
    return NULL;
}

/* The frame decoded last. It is in `buffer`; or if raw, where it lies; or if packed, in a column. */
typedef struct {
    uint8_t *buffer;
    const uint8_t *frame;
    int64_t offset, next, key, size, chain;
} Cursor;

/* Decodes the frame at cursor->next, which must fit the buffer. A packed one goes to `out`. */
static Problem advance(Cursor *cursor, Frame frame, uint8_t *out) {
    int64_t offset = cursor->next;
    const uint8_t *before = cursor->frame;
    if (frame.kind != DELTA) cursor->key = offset, cursor->size = frame.size, cursor->chain = 0;
    else if (!before || frame.back != offset - cursor->key || frame.size != cursor->size)
        return WRONG_KEY;
    if (++cursor->chain > MAX_CHAIN) return LONG_CHAIN;
    cursor->offset = offset, cursor->next = offset + HEADER + frame.length;
    cursor->frame = frame.kind == RAW ? frame.body : frame.kind == PACKED ? out : cursor->buffer;
    switch (frame.kind) {
    case RAW: return frame.length == frame.size ? NULL : "a raw frame has a wrong length";
    case LZ4: return decode_lz4(frame, cursor->buffer);
    case PACKED: return decode_packed(frame, out);
    case VALUE: return WRONG_SIZE;
    default:
        if (before != cursor->buffer) memcpy(cursor->buffer, before, frame.size);
        return apply_delta(frame, cursor->buffer);
    }
}

/* Only a column keeps what is written to it, so that the cursor can read it again. */
typedef enum { SCRATCH, COLUMN, LARGE_COLUMN } Memory;

/* Decodes the frame at `target` into `to`, going on from the last one if that is earlier in its chain. */
static Problem decode_to(Span to, Memory memory, Cursor *cursor, Span pool, int64_t target) {
    Frame frame;
    int is_uncached = memory == LARGE_COLUMN;
    int64_t size = to.size;
    Problem problem = read_frame(pool, target, &frame);
    if (problem) return problem;
    if (frame.size != size) return WRONG_SIZE;
    if (frame.kind == RAW && frame.length == size)
        return copy_out(to.data, frame.body, size, is_uncached), NULL;
    int64_t key = target - frame.back;
    if (!cursor->frame || cursor->key != key || cursor->offset > target)
        *cursor = (Cursor){.buffer = cursor->buffer, .offset = -1, .next = key};
    while (cursor->offset != target) {
        if ((problem = read_frame(pool, cursor->next, &frame))) return problem;
        if (frame.back != cursor->next - key) return WRONG_KEY;
        if (frame.size != size) return WRONG_SIZE;
        uint8_t *out = memory != SCRATCH && cursor->next == target ? to.data : cursor->buffer;
        if ((problem = advance(cursor, frame, out))) return problem;
    }
    if (cursor->frame != to.data) copy_out(to.data, cursor->frame, size, is_uncached);
    return NULL;
}

static inline int64_t frame_bytes(Shape s) { return s.outer * s.inner; }
static inline int64_t stack_bytes(Shape s) { return s.parts * frame_bytes(s); }
static inline int is_woven(Shape s) { return s.outer > 1 && s.parts > 1; }

static inline const uint8_t *references_of(Records records, int64_t index) {
    return records.data + (index + 1) * records.size - 4 * records.references;
}

static uint8_t *frame_buffer(Records records) {
    int64_t largest = 0;
    for (int64_t f = 0; f < records.fields; f++)
        if (frame_bytes(records.shapes[f]) > largest) largest = frame_bytes(records.shapes[f]);
    return malloc(largest + SLACK);
}

/* Decodes every frame, and marks where each starts. */
static Problem check_pool(Span pool, Records records, int64_t values, Cursor *cursor, uint8_t *starts,
                          int64_t *budget) {
    while (cursor->next < pool.size) {
        Frame frame;
        Problem problem = read_frame(pool, cursor->next, &frame);
        if (problem) return problem;
        if (values && frame.kind == VALUE) {
            if ((problem = read_value(pool, cursor->next, &frame))) return problem;
            starts[cursor->next / 8] |= 1 << cursor->next % 8;
            cursor->frame = NULL, cursor->next += HEADER + frame.length;
            continue;
        }
        int64_t f = 0;
        while (f < records.fields && frame_bytes(records.shapes[f]) != frame.size) f++;
        if (f == records.fields) return "a frame has the size of no field";
        if (frame.kind != DELTA && (*budget -= frame.size) < 0)
            return "its key frames decode to more than the limit";
        starts[cursor->next / 8] |= 1 << cursor->next % 8;
        if ((problem = advance(cursor, frame, cursor->buffer))) return problem;
        /* Raw frames come in long runs with equal headers, whose reads need not wait for each other. */
        const uint8_t *header = frame.body - HEADER;
        for (int64_t size = HEADER + frame.length; frame.kind == RAW && *budget >= frame.size &&
             holds(pool, cursor->next, size) && !memcmp(pool.data + cursor->next, header, HEADER);) {
            if (holds(pool, cursor->next, AHEAD * size + 1))
                PREFETCH(pool.data + cursor->next + AHEAD * size);
            starts[cursor->next / 8] |= 1 << cursor->next % 8, *budget -= frame.size;
            cursor->key = cursor->offset = cursor->next, cursor->next += size;
            cursor->frame = pool.data + cursor->offset + HEADER;
        }
    }
    return NULL;
}

static inline int is_start(Span pool, const uint8_t *starts, int64_t at) {
    return at < pool.size && starts[at / 8] >> at % 8 & 1;
}

static inline int is_value(Span pool, int64_t at) { return load32(pool.data + at) >> KIND_SHIFT == VALUE; }

static Problem check_references(Span pool, Records records, int64_t values, const uint8_t *starts) {
    int has_one_size = !values; /* which check_pool has then seen in every frame */
    for (int64_t f = 1; f < records.fields; f++)
        has_one_size &= frame_bytes(records.shapes[f]) == frame_bytes(records.shapes[0]);
    for (int64_t i = 0; i < records.count; i++) {
        const uint8_t *reference = references_of(records, i) - 4 * values;
        for (int64_t j = 0; j < values; j++, reference += 4)
            if (!is_start(pool, starts, load32(reference)) || !is_value(pool, load32(reference)))
                return "a reference leads to no value";
        for (const Shape *s = records.shapes; s < records.shapes + records.fields; s++)
            for (int64_t j = 0; j < s->rows * s->parts; j++, reference += 4) {
                int64_t at = load32(reference);
                if (!is_start(pool, starts, at)) return WRONG_SIZE;
                if (!has_one_size && (is_value(pool, at) || load32(pool.data + at + 4) != frame_bytes(*s)))
                    return WRONG_SIZE;
            }
    }
    return NULL;
}

Problem check_frames(Span pool, Records records, int64_t values, int64_t *budget) {
    Cursor cursor = {.buffer = frame_buffer(records)};
    uint8_t *starts = calloc(pool.size / 8 + 1, 1);
    Problem problem = cursor.buffer && starts ? NULL : NO_MEMORY;
    if (!problem) problem = check_pool(pool, records, values, &cursor, starts, budget);
    if (!problem) problem = check_references(pool, records, values, starts);
    free(cursor.buffer), free(starts);
    return problem;
}

static inline void weave_as(const uint8_t *restrict planes, int64_t outer, int64_t parts,
                            int64_t inner, uint8_t *restrict woven) {
    for (int64_t o = 0; o < outer; o++)
        for (int64_t p = 0; p < parts; p++)
            for (int64_t i = 0; i < inner; i++)
                woven[(o * parts + p) * inner + i] = planes[(p * outer + o) * inner + i];
}

static void weave(const uint8_t *planes, Shape s, uint8_t *woven) {
    /* With constants, the compiler vectorises or unrolls the usual cases. */
    if (s.inner == 1 && s.parts == 4) weave_as(planes, s.outer, 4, 1, woven);
    else if (s.inner == 1) weave_as(planes, s.outer, s.parts, 1, woven);
    else if (s.inner == 3) weave_as(planes, s.outer, s.parts, 3, woven);
    else if (s.inner == 4) weave_as(planes, s.outer, s.parts, 4, woven);
    else weave_as(planes, s.outer, s.parts, s.inner, woven);
}

/* Where a reference's frame goes: to base + row * row_bytes. */
typedef struct { uint8_t *base; int64_t row_bytes, size; } Target;

/* Frames go straight to their column, but those of woven fields to `planes` first. */
static void aim(Records records, const Span *columns, uint8_t *planes, Target *target) {
    for (int64_t f = 0; f < records.fields; f++) {
        Shape s = records.shapes[f];
        int64_t size = frame_bytes(s), field_bytes = s.rows * stack_bytes(s);
        for (int64_t at = 0; at < field_bytes; at += size)
            *target++ = is_woven(s) ? (Target){planes + at, 0, size}
                                    : (Target){columns[f].data + at, field_bytes, size};
        if (is_woven(s)) planes += field_bytes;
    }
}

static void weave_item(Records records, const uint8_t *planes, const Span *columns, int64_t row) {
    for (int64_t f = 0; f < records.fields; f++) {
        Shape s = records.shapes[f];
        for (int64_t r = 0; is_woven(s) && r < s.rows; r++, planes += stack_bytes(s))
            weave(planes, s, columns[f].data + (row * s.rows + r) * stack_bytes(s));
    }
}

/* Sorts a record's frames, so that each chain is decoded once for all the fields that share it.
 * Returns the number of low bits in which `order` has a frame's index. */
static int order_frames(Sources sources, Records records, int64_t index, uint64_t *order) {
    int64_t count = records.references;
    if (sources.places) {
        const int64_t *own = sources.places + index * count;
        prefetch_places_after(sources.spans, own, count, index, records.count);
        return sort_places(own, count, order), 16;
    }
    const uint8_t *own = references_of(records, index);
    if (sources.has_own_pools)
        prefetch_after(sources.spans, own, count, records.size, index, records.count);
    return sort_references(own, count, order), 32;
}

Problem decode_frames(Sources sources, Records records, const Span *columns, const int64_t *rows) {
    int64_t woven_bytes = 0, row_count = INT64_MAX;
    int is_large = 0;
    for (int64_t f = 0; f < records.fields; f++) {
        int64_t field_bytes = records.shapes[f].rows * stack_bytes(records.shapes[f]);
        is_large |= columns[f].size >= UNCACHED_BYTES;
        if (is_woven(records.shapes[f])) woven_bytes += field_bytes;
        if (columns[f].size / field_bytes < row_count) row_count = columns[f].size / field_bytes;
    }
    Cursor cursor = {.buffer = frame_buffer(records)};
    uint8_t *planes = malloc(woven_bytes + 1);
    uint64_t *order = malloc((records.references + 1) * sizeof(uint64_t));
    Target *targets = malloc((records.references + 1) * sizeof(Target));
    Problem problem = cursor.buffer && planes && order && targets ? NULL : NO_MEMORY;
    if (!problem) aim(records, columns, planes, targets);
    for (int64_t i = 0, last_span = 0; i < records.count && !problem; i++) {
        int64_t row = rows[i];
        if (row < 0 || row >= row_count) problem = "a row is out of range";
        int index_bits = order_frames(sources, records, i, order);
        for (int64_t j = 0; j < records.references && !problem; j++) {
            Target to = targets[order[j] & (((uint64_t)1 << index_bits) - 1)];
            int64_t place = (int64_t)(order[j] >> index_bits);
            int64_t span = sources.has_own_pools ? i : place >> 32;
            if (span != last_span) cursor.frame = NULL, last_span = span;
            Memory memory = !to.row_bytes ? SCRATCH : is_large ? LARGE_COLUMN : COLUMN;
            problem = decode_to((Span){to.base + row * to.row_bytes, to.size}, memory, &cursor,
                                sources.spans[span], (uint32_t)place);
        }
        if (woven_bytes && !problem) weave_item(records, planes, columns, row);
    }
    finish_copies();
    free(cursor.buffer), free(planes), free(order), free(targets);
    return problem;
}

static inline Problem spread_as(Records records, int64_t offset, int64_t width, uint8_t *column,
                                int64_t column_rows, const int64_t *rows) {
    for (int64_t i = 0; i < records.count; i++) {
        int64_t row = rows[i];
        if (row < 0 || row >= column_rows) return "a row is out of range";
        memcpy(column + row * width, records.data + i * records.size + offset, width);
    }
    return NULL;
}

Problem spread(Records records, int64_t offset, int64_t width, Span column, int64_t column_rows,
               const int64_t *rows) {
    if (offset < 0 || offset > records.size - width) return "a field is outside the record";
    switch (width) { /* A copy of constant size is a single move. */
    case 1: return spread_as(records, offset, 1, column.data, column_rows, rows);
    case 4: return spread_as(records, offset, 4, column.data, column_rows, rows);
    case 8: return spread_as(records, offset, 8, column.data, column_rows, rows);
    case 16: return spread_as(records, offset, 16, column.data, column_rows, rows);
    default: return spread_as(records, offset, width, column.data, column_rows, rows);
    }
}
