/* The server's side: copying stored items, still encoded, into a new block. */
#include "frames.h"

/* How many items ahead memory is asked for, so that cache misses overlap. */
enum { AHEAD = 16 };
/* Of a long chain, the processor's own prefetching takes over after this much. */
enum { PREFETCH_BYTES = 6 << 10, LINE = 64, HEADER_LINES = 5 };

static int compare(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static void sort(uint64_t *order, int64_t count) {
    if (count > 32) {
        qsort(order, count, sizeof(uint64_t), compare);
        return;
    }
    for (int64_t i = 1, j; i < count; i++) {
        uint64_t value = order[i];
        for (j = i; j > 0 && order[j - 1] > value; j--) order[j] = order[j - 1];
        order[j] = value;
    }
}

void sort_references(const uint8_t *references, int64_t count, uint64_t *order) {
    for (int64_t i = 0; i < count; i++) order[i] = (uint64_t)load32(references + 4 * i) << 32 | i;
    sort(order, count);
}

/* Appends the chains that one record needs to `pool`, and points its references there.
 * Returns the new use of the pool in *used, or -1 if there is no room. */
static Problem move_chains(Span source, uint8_t *references, int64_t count, uint64_t *order,
                           Span pool, int64_t *used) {
    sort_references(references, count, order);
    int64_t key = -1, copied_to = 0, shift = 0;
    for (int64_t j = 0; j < count; j++) {
        int64_t offset = (int64_t)(order[j] >> 32);
        Frame frame;
        Problem problem = read_frame(source, offset, &frame);
        if (problem) return problem;
        if (offset - frame.back != key) key = copied_to = offset - frame.back, shift = *used - key;
        int64_t more = offset + HEADER + frame.length - copied_to;
        if (more > 0) {
            if (!holds(pool, *used, more)) return *used = -1, NULL;
            memcpy(pool.data + *used, source.data + copied_to, more);
            *used += more, copied_to += more;
        }
        store32(references + 4 * (uint32_t)order[j], (uint32_t)(offset + shift));
    }
    return NULL;
}

/* And what follows it, since small frames are decoded too soon for `prefetch_frames`. */
static inline void prefetch_header(Span source, const uint8_t *reference) {
    if (holds(source, load32(reference), HEADER_LINES * LINE))
        for (int i = 0; i < HEADER_LINES; i++) PREFETCH(source.data + load32(reference) + i * LINE);
}

static inline void prefetch_bytes(Span source, int64_t start, int64_t size) {
    if (size > PREFETCH_BYTES) size = PREFETCH_BYTES;
    for (int64_t at = start; at < start + size && at < source.size; at += LINE)
        PREFETCH(source.data + at);
}

/* An item's frames mostly lie in or right after the chain of its first one. Raw ones of the same
 * size lie anywhere, so the last is fetched too. */
static inline void prefetch_frames(Span source, const uint8_t *references, int64_t count) {
    Frame frame;
    int64_t first = load32(references), last = load32(references + 4 * (count - 1));
    if (read_frame(source, first, &frame)) return;
    int64_t size = HEADER + frame.length;
    if (frame.kind == RAW && last >= first && last + size <= first + HEADER_LINES * LINE) return;
    prefetch_bytes(source, first - frame.back, frame.kind == RAW ? size : frame.back + 8 * size);
    if (frame.kind == RAW) prefetch_bytes(source, last, size);
}

void prefetch_after(const Span *pools, const uint8_t *references, int64_t count, int64_t record_bytes,
                    int64_t index, int64_t records) {
    if (index + 8 < records) prefetch_header(pools[index + 8], references + 8 * record_bytes);
    if (index + 2 < records) prefetch_frames(pools[index + 2], references + 2 * record_bytes, count);
}

Problem gather(const Span *from, int64_t *count, int64_t record_bytes, int64_t references,
               uint8_t *records, Span pool, int64_t *used) {
    int64_t wanted = *count;
    for (int64_t i = 0; i < wanted; i++) {
        if (i + AHEAD < wanted) {
            PREFETCH(from[i + AHEAD].data);
            PREFETCH(from[i + AHEAD].data + record_bytes - 1);
        }
        memcpy(records + i * record_bytes, from[i].data, record_bytes);
    }
    if (!references) return NULL;
    uint64_t *order = malloc(references * sizeof(uint64_t));
    Problem problem = order ? NULL : NO_MEMORY;
    const Span *pools = from + wanted;
    for (*count = 0; *count < wanted && !problem; ++*count) {
        int64_t i = *count, now_used = *used;
        uint8_t *own = records + (i + 1) * record_bytes - 4 * references;
        prefetch_after(pools, own, references, record_bytes, i, wanted);
        problem = move_chains(pools[i], own, references, order, pool, &now_used);
        if (now_used < 0) break;
        *used = now_used;
    }
    free(order);
    return problem;
}

void sort_places(const int64_t *places, int64_t count, uint64_t *order) {
    int is_sorted = 1;
    for (int64_t i = 0; i < count; i++) {
        order[i] = (uint64_t)places[i] << 16 | i;
        is_sorted &= !i || order[i - 1] < order[i];
    }
    if (!is_sorted) sort(order, count);
}

void prefetch_places_after(const Span *segments, const int64_t *places, int64_t count, int64_t index,
                           int64_t records) {
    uint8_t ends[8];
    if (index + 8 < records) {
        store32(ends, (uint32_t)places[8 * count]);
        prefetch_header(segments[places[8 * count] >> 32], ends);
    }
    if (index + 2 < records) {
        store32(ends, (uint32_t)places[2 * count]);
        store32(ends + 4, (uint32_t)places[3 * count - 1]);
        prefetch_frames(segments[places[2 * count] >> 32], ends, 2);
    }
}

/* As `move_chains`, for frames that may each lie in another segment. */
static Problem move_frames(const Span *segments, const int64_t *frames, uint8_t *references,
                           int64_t count, uint64_t *order, Span pool, int64_t *used) {
    sort_places(frames, count, order);
    int64_t key = -1, copied_to = 0, shift = 0;
    for (int64_t j = 0; j < count; j++) {
        int64_t place = (int64_t)(order[j] >> 16), offset = (uint32_t)place;
        Span source = segments[place >> 32];
        Frame frame;
        Problem problem = read_frame(source, offset, &frame);
        if (problem) return problem;
        if (place - frame.back != key)
            key = place - frame.back, copied_to = offset - frame.back, shift = *used - copied_to;
        int64_t more = offset + HEADER + frame.length - copied_to;
        if (more > 0) {
            if (!holds(pool, *used, more)) return *used = -1, NULL;
            memcpy(pool.data + *used, source.data + copied_to, more);
            *used += more, copied_to += more;
        }
        store32(references + 4 * (uint16_t)order[j], (uint32_t)(offset + shift));
    }
    return NULL;
}

Problem gather_frames(const Span *segments, const int64_t *frames, int64_t *count, int64_t record_bytes,
                      int64_t references, uint8_t *records, Span pool, int64_t *used) {
    int64_t wanted = *count;
    uint64_t *order = malloc(references * sizeof(uint64_t));
    Problem problem = order ? NULL : NO_MEMORY;
    for (*count = 0; *count < wanted && !problem; ++*count) {
        int64_t i = *count, now_used = *used;
        const int64_t *own = frames + i * references;
        prefetch_places_after(segments, own, references, i, wanted);
        problem = move_frames(segments, own, records + (i + 1) * record_bytes - 4 * references,
                              references, order, pool, &now_used);
        if (now_used < 0) break;
        *used = now_used;
    }
    free(order);
    return problem;
}
