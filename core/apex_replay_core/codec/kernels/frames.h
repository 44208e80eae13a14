/* The block kernels. twin.py specifies each of them; every index and length is checked. */
#ifndef APEX_REPLAY_FRAMES_H
#define APEX_REPLAY_FRAMES_H

#include "buffers.h"

enum { RAW, LZ4, PACKED, DELTA, VALUE };
enum { HEADER = 12, KIND_SHIFT = 29, MAX_CHAIN = 64, WORD = 4, MAX_GAP = 255, GROUP = 16 };

typedef struct { uint8_t *data; int64_t size; } Span;
typedef struct { int64_t rows, outer, parts, inner; } Shape;
typedef struct { int64_t segment, record, pool, pool_size; } Place;
typedef struct { int64_t kind, length, size, back; const uint8_t *body; } Frame;

/* A block's records, each ending in `references` references to the frames of `fields` fields. */
typedef struct {
    const uint8_t *data;
    int64_t count, size, references, fields;
    const Shape *shapes;
} Records;

static inline uint32_t load32(const uint8_t *at) { uint32_t v; memcpy(&v, at, 4); return v; }
static inline uint64_t load64(const uint8_t *at) { uint64_t v; memcpy(&v, at, 8); return v; }
static inline void store32(uint8_t *at, uint32_t v) { memcpy(at, &v, 4); }
static inline void store64(uint8_t *at, uint64_t v) { memcpy(at, &v, 8); }

static inline int lowest_bit(uint32_t bits) {
#ifdef __GNUC__
    return __builtin_ctz(bits);
#else
    int bit = 0;
    while (!(bits >> bit & 1)) bit++;
    return bit;
#endif
}

static inline int holds(Span span, int64_t offset, int64_t size) {
    return size >= 0 && offset >= 0 && offset <= span.size - size;
}

static inline Problem read_frame(Span pool, int64_t offset, Frame *frame) {
    if (!holds(pool, offset, HEADER)) return "a frame runs past the end of the pool";
    const uint8_t *at = pool.data + offset;
    uint32_t word = load32(at);
    *frame = (Frame){word >> KIND_SHIFT, word % (1u << KIND_SHIFT), load32(at + 4), load32(at + 8),
                     at + HEADER};
    if (!holds(pool, offset + HEADER, frame->length)) return "a frame runs past the end of the pool";
    if (frame->kind > VALUE) return "a frame is of an unknown kind";
    if (frame->back > offset || (frame->back > 0) != (frame->kind == DELTA))
        return "a frame has a wrong key frame";
    return NULL;
}

/* Writing past the cache saves reading every line first. End it with `finish_copies`. */
static inline void copy_out(uint8_t *to, const uint8_t *from, int64_t size, int is_uncached) {
    int64_t at = 0;
#ifdef HAS_SSE2
    if (is_uncached && size >= 1024) {
        /* The two ends are parts of lines. A store that missed the cache would hold up all later ones. */
        int64_t head = (int64_t)((0 - (uintptr_t)to) % 64);
        PREFETCH(to), PREFETCH(to + size - 1);
        for (at = head; at + 64 <= size; at += 64)
            for (int i = 0; i < 64; i += 16)
                _mm_stream_si128((__m128i *)(to + at + i), _mm_loadu_si128((__m128i *)(from + at + i)));
        memcpy(to, from, head);
    }
#endif
    memcpy(to + at, from + at, size - at);
}

static inline void finish_copies(void) {
#ifdef HAS_SSE2
    _mm_sfence(); /* Other threads must see the streamed stores. */
#endif
}

/* Fills order[i] with offset << 32 | index of each of a record's references, in rising order. */
void sort_references(const uint8_t *references, int64_t count, uint64_t *order);

Problem first_equal(Span data, const int64_t *offsets, int64_t count, int64_t size, int64_t *out);
Problem raw_frames(Span data, const int64_t *offsets, int64_t count, int64_t size, uint8_t *out);
void unweave(const uint8_t *woven, Shape shape, uint8_t *planes);
/* `out` has room for count * key_bytes. */
Problem encode_deltas(Span data, const int64_t *offsets, int64_t count, int64_t size,
                      int64_t key_bytes, int64_t most_bytes, uint8_t *out, int64_t *ends,
                      int64_t *encoded);
/* The room that `out` needs for a packed frame. */
#define PACKED_BOUND(size) ((size) + (size) / (2 * GROUP) + 4 * GROUP)
int64_t pack(Span frame, int64_t stride, uint8_t *out);
Problem decode_packed(Frame frame, uint8_t *out);

/* Before its `references`, a record has so many to `values`. */
Problem check_frames(Span pool, Records records, int64_t values, int64_t *budget);
/* Where frames lie. The records' references lead into `spans[0]`, or with `has_own_pools` into one
 * span for each record. With `places`, the spans are segments, and the records are not read. */
typedef struct { const Span *spans; int has_own_pools; const int64_t *places; } Sources;
Problem decode_frames(Sources sources, Records records, const Span *columns, const int64_t *rows);
Problem spread(Records records, int64_t offset, int64_t width, Span column, int64_t column_rows,
               const int64_t *rows);

static inline Problem read_value(Span pool, int64_t offset, Frame *frame) {
    Problem problem = read_frame(pool, offset, frame);
    if (problem) return problem;
    return frame->kind == VALUE && frame->size == frame->length ? NULL : "a reference leads to no value";
}

/* For a loop over records with a pool each: asks for the memory of those that follow `index`. */
void prefetch_after(const Span *pools, const uint8_t *references, int64_t count, int64_t record_bytes,
                    int64_t index, int64_t records);

/* Reads `from`: the record of each item, then the pool of each. Updates *count to what fitted. */
Problem gather(const Span *from, int64_t *count, int64_t record_bytes, int64_t references,
               uint8_t *records, Span pool, int64_t *used);

/* A frame's place is its segment << 32 | its offset. Beside it, a uint64 has room for an index. */
enum { MAX_SEGMENTS = 1 << 16, MAX_REFERENCES = 1 << 16 };
/* Fills order[i] with place << 16 | index of each of a record's frames, in rising order. */
void sort_places(const int64_t *places, int64_t count, uint64_t *order);
/* As `prefetch_after`, given the places of the frames of record `index` and of those that follow. */
void prefetch_places_after(const Span *segments, const int64_t *places, int64_t count, int64_t index,
                           int64_t records);
/* `frames` name only segments that `segments` has. Updates *count to what fitted. */
Problem gather_frames(const Span *segments, const int64_t *frames, int64_t *count, int64_t record_bytes,
                      int64_t references, uint8_t *records, Span pool, int64_t *used);

#endif
