/* The writer's side: finding equal frames, and making raw and delta frames. */
#include "frames.h"

enum { STRETCH = 32 * WORD };
/* Small frames that lie far apart are asked for this many ahead, so that cache misses overlap. */
enum { AHEAD = 8, LINE = 64, PREFETCH_BYTES = 512 };

static inline void prefetch_frame(Span data, int64_t offset, int64_t size) {
    if (size > PREFETCH_BYTES) size = PREFETCH_BYTES;
    if (holds(data, offset, size))
        for (int64_t at = 0; at < size + LINE - 1; at += LINE)
            PREFETCH(data.data + offset + (at < size ? at : size - 1));
}

static uint64_t hash_bytes(const uint8_t *data, int64_t size) {
    const uint64_t odd = 0x9E3779B97F4A7C15u;
    uint64_t lanes[4] = {1, 2, 3, 4}, hash = 0;
    int64_t at = 0;
    for (; at + 32 <= size; at += 32)
        for (int i = 0; i < 4; i++) {
            uint64_t mixed = (lanes[i] ^ load64(data + at + 8 * i)) * odd;
            lanes[i] = mixed << 29 | mixed >> 35;
        }
    for (; at + 8 <= size; at += 8) hash = (hash ^ hash >> 32 ^ load64(data + at)) * odd;
    for (; at < size; at++) hash = (hash ^ data[at]) * odd;
    for (int i = 0; i < 4; i++) hash = ((hash ^ hash >> 32) ^ lanes[i]) * odd;
    return hash ^ hash >> 32;
}

Problem first_equal(Span data, const int64_t *offsets, int64_t count, int64_t size, int64_t *out) {
    typedef struct { uint32_t tag, first, last; } Entry; /* `first` is the index plus 1, or 0 */
    if (count >= UINT32_MAX) return "there are too many frames";
    uint64_t mask = 15;
    while (mask < 2 * (uint64_t)count) mask = mask << 1 | 1;
    Entry *table = calloc(mask + 1, sizeof(Entry));
    if (!table) return NO_MEMORY;
    int64_t i = 0, back = 0;
    for (; i < count; i++) {
        int64_t offset = offsets[i];
        if (!holds(data, offset, size)) break;
        const uint8_t *frame = data.data + offset;
        if (i + AHEAD < count) prefetch_frame(data, offsets[i + AHEAD], size);
        /* In a row of stacks, most frames repeat at one distance, and comparing beats hashing. */
        if (back && (offsets[i - back] == offset || !memcmp(data.data + offsets[i - back], frame, size))) {
            out[i] = out[i - back];
            continue;
        }
        uint64_t hash = hash_bytes(frame, size), at = hash & mask;
        uint32_t tag = (uint32_t)(hash >> 32);
        while (table[at].first &&
               (table[at].tag != tag || memcmp(data.data + offsets[table[at].first - 1], frame, size)))
            at = (at + 1) & mask;
        if (!table[at].first) table[at] = (Entry){tag, (uint32_t)i + 1, (uint32_t)i};
        if (i - table[at].last > 1 && (!back || i - table[at].last < back)) back = i - table[at].last;
        out[i] = table[at].first - 1, table[at].last = (uint32_t)i;
    }
    free(table);
    return i < count ? "an offset is out of range" : NULL;
}

Problem raw_frames(Span data, const int64_t *offsets, int64_t count, int64_t size, uint8_t *out) {
    for (int64_t i = 0; i < count; i++, out += HEADER + size) {
        if (!holds(data, offsets[i], size)) return "an offset is out of range";
        if (i + AHEAD < count) prefetch_frame(data, offsets[i + AHEAD], size);
        store32(out, (uint32_t)RAW << KIND_SHIFT | (uint32_t)size), store32(out + 4, (uint32_t)size),
            store32(out + 8, 0);
        memcpy(out + HEADER, data.data + offsets[i], size);
    }
    return NULL;
}

static inline void unweave_as(const uint8_t *restrict woven, int64_t outer, int64_t parts,
                              int64_t inner, uint8_t *restrict planes) {
    for (int64_t o = 0; o < outer; o++)
        for (int64_t p = 0; p < parts; p++)
            for (int64_t i = 0; i < inner; i++)
                planes[(p * outer + o) * inner + i] = woven[(o * parts + p) * inner + i];
}

void unweave(const uint8_t *woven, Shape s, uint8_t *planes) {
    /* With constants, the compiler vectorises or unrolls the usual cases. */
    if (s.inner == 1 && s.parts == 4) unweave_as(woven, s.outer, 4, 1, planes);
    else if (s.inner == 1) unweave_as(woven, s.outer, s.parts, 1, planes);
    else if (s.inner == 3) unweave_as(woven, s.outer, s.parts, 3, planes);
    else if (s.inner == 4) unweave_as(woven, s.outer, s.parts, 4, planes);
    else unweave_as(woven, s.outer, s.parts, s.inner, planes);
}

/* Word `index` of a frame that is padded with zeros. */
static inline uint32_t word_at(const uint8_t *frame, int64_t size, int64_t index) {
    int64_t at = index * WORD;
    if (at + WORD <= size) return load32(frame + at);
    uint32_t word = 0;
    memcpy(&word, frame + at, size - at);
    return word;
}

/* Bit i says that word i of these STRETCH bytes has changed. */
static inline uint32_t changed_words(const uint8_t *before, const uint8_t *frame, int64_t size) {
    uint32_t changed = 0;
#ifdef HAS_SSE2
    if (size >= STRETCH) {
        for (int i = 0; i < STRETCH / 16; i++) {
            __m128i same = _mm_cmpeq_epi32(_mm_loadu_si128((const __m128i *)before + i),
                                           _mm_loadu_si128((const __m128i *)frame + i));
            changed |= (uint32_t)_mm_movemask_ps(_mm_castsi128_ps(same)) << 4 * i;
        }
        return ~changed;
    }
#endif
    if (size > STRETCH) size = STRETCH;
    if (!memcmp(before, frame, size)) return 0;
    for (int i = 0; i * WORD < size; i++)
        changed |= (uint32_t)(word_at(before, size, i) != word_at(frame, size, i)) << i;
    return changed;
}

/* Lists the changed words. Returns their number, or -1 if that is above `most`. */
static int64_t find_changes(const uint8_t *before, const uint8_t *frame, int64_t size, int64_t most,
                            uint8_t *gaps, uint8_t *words) {
    int64_t count = 0, next = 0;
    for (int64_t start = 0; start < size; start += STRETCH) {
        uint32_t changed = changed_words(before + start, frame + start, size - start);
        for (; changed; changed &= changed - 1) {
            int64_t word = start / WORD + lowest_bit(changed);
            while (next <= word) {
                if (count == most) return -1;
                int64_t gap = word - next < MAX_GAP ? word - next : MAX_GAP;
                gaps[count] = (uint8_t)gap;
                store32(words + WORD * count++, word_at(frame, size, next + gap));
                next += gap + 1;
            }
        }
    }
    return count;
}

Problem encode_deltas(Span data, const int64_t *offsets, int64_t count, int64_t size,
                      int64_t key_bytes, int64_t most_bytes, uint8_t *out, int64_t *ends,
                      int64_t *encoded) {
    int64_t most = (key_bytes - HEADER - 1) / (1 + WORD), end = key_bytes;
    const uint8_t *before = NULL;
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = offsets[i];
        if (!holds(data, offset, size)) return "an offset is out of range";
        const uint8_t *frame = data.data + offset;
        if (before) {
            uint8_t *gaps = out + HEADER;
            int64_t changes = find_changes(before, frame, size, most, gaps, gaps + most);
            if (changes < 0 || end + HEADER + (1 + WORD) * changes > most_bytes) break;
            memmove(gaps + changes, gaps + most, WORD * changes);
            int64_t length = (1 + WORD) * changes;
            store32(out, (uint32_t)DELTA << KIND_SHIFT | (uint32_t)length);
            store32(out + 4, (uint32_t)size);
            store32(out + 8, (uint32_t)end);
            out += HEADER + length;
            ends[(*encoded)++] = end += HEADER + length;
        }
        before = frame;
    }
    return NULL;
}
