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

static inline void prefetch_at(Span source, int64_t offset) {
    if (offset < source.size) PREFETCH(source.data + offset);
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

/* Chains that have their place in a new pool, and are yet to be copied there. Listing them first
 * lets the copy ask for memory a line at a time, well before it needs it. */
enum { CHAINS = 512, LINES_AHEAD = 64, HEADERS_AHEAD = 32 };
typedef struct {
    Span pool, chains[CHAINS];
    int64_t count, copied, used; /* chains that are listed; bytes of the pool */
} Copies;

static inline void prefetch_line(const Span **chain, int64_t *at, const Span *end) {
    if (*chain == end) return;
    PREFETCH((*chain)->data + (*at < (*chain)->size ? *at : (*chain)->size - 1));
    if (*at < (*chain)->size) *at += LINE;
    else ++*chain, *at = 0;
}

static void copy_listed(Copies *copies) {
    const Span *ahead = copies->chains, *end = ahead + copies->count;
    uint8_t *to = copies->pool.data + copies->copied;
    int64_t ahead_at = 0;
    for (int i = 0; i < LINES_AHEAD; i++) prefetch_line(&ahead, &ahead_at, end);
    for (const Span *each = copies->chains; each < end; each++) {
        Span chain = *each;
        int64_t at = 0;
        for (; at + LINE < chain.size; at += LINE) {
            prefetch_line(&ahead, &ahead_at, end);
            memcpy(to + at, chain.data + at, LINE);
        }
        prefetch_line(&ahead, &ahead_at, end), prefetch_line(&ahead, &ahead_at, end);
        memcpy(to + at, chain.data + at, chain.size - at);
        to += chain.size;
    }
    copies->count = 0, copies->copied = to - copies->pool.data;
}

/* Lists a frame's chain up to that frame, and points `reference` to its copy. A record's frames
 * come in rising order. If there is no room, `used` ends up above the size of the pool. */
static inline Problem list_frame(Copies *copies, Span source, int64_t offset, int is_first,
                                 uint8_t *reference) {
    Frame frame;
    Problem problem = read_frame(source, offset, &frame);
    if (problem || copies->used > copies->pool.size) return problem;
    uint8_t *key = source.data + offset - frame.back;
    if (is_first || copies->chains[copies->count - 1].data != key) {
        if (copies->count == CHAINS) copy_listed(copies);
        copies->chains[copies->count++] = (Span){key, 0};
    }
    Span *chain = &copies->chains[copies->count - 1];
    int64_t start = copies->used - chain->size, size = frame.back + HEADER + frame.length;
    store32(reference, (uint32_t)(start + frame.back));
    if (size > chain->size) chain->size = size, copies->used = start + size;
    copies->count -= copies->used > copies->pool.size;
    return NULL;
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
    int64_t ahead = 1 + HEADERS_AHEAD / references;
    Copies copies = {pool};
    for (*count = 0; *count < wanted && !problem; ++*count, *used = copies.used) {
        int64_t i = *count;
        uint8_t *own = records + (i + 1) * record_bytes - 4 * references;
        for (int64_t j = 0; i + ahead < wanted && j < references; j++)
            prefetch_at(pools[i + ahead], load32(own + ahead * record_bytes + 4 * j));
        sort_references(own, references, order);
        for (int64_t j = 0; j < references && !problem; j++)
            problem = list_frame(&copies, pools[i], order[j] >> 32, !j, own + 4 * (uint32_t)order[j]);
        if (copies.used > pool.size) break;
    }
    copy_listed(&copies), free(order);
    return problem;
}

Problem gather_frames(const Span *segments, const int64_t *frames, int64_t *count, int64_t record_bytes,
                      int64_t references, uint8_t *records, Span pool, int64_t *used) {
    uint64_t *order = malloc(references * sizeof(uint64_t));
    Problem problem = order ? NULL : NO_MEMORY;
    int64_t wanted = *count, ahead = 1 + HEADERS_AHEAD / references;
    Copies copies = {pool};
    for (*count = 0; *count < wanted && !problem; ++*count, *used = copies.used) {
        int64_t i = *count;
        const int64_t *places = frames + i * references, *later = places + ahead * references;
        uint8_t *own = records + (i + 1) * record_bytes - 4 * references;
        for (int64_t j = 0; i + ahead < wanted && j < references; j++)
            prefetch_at(segments[later[j] >> 32], (uint32_t)later[j]);
        sort_places(places, references, order);
        for (int64_t j = 0; j < references && !problem; j++)
            problem = list_frame(&copies, segments[order[j] >> 48], (uint32_t)(order[j] >> 16), !j,
                                 own + 4 * (uint16_t)order[j]);
        if (copies.used > pool.size) break;
    }
    copy_listed(&copies), free(order);
    return problem;
}
