/* An LZ4 encoder for flat images, such as a game's screen. A frame is encoded once and decoded
 * hundreds of times, so it avoids the matches that decode slowly: short ones, and those so near
 * that the decoder would wait for its own stores. */
#include "frames.h"

enum { MIN_LENGTH = 6, MAX_DISTANCE = 65535 };
/* A match from nearer than the first must be longer by the second, to be as good as another. */
enum { NEAR = 32, NEAR_COST = 8 };
/* Each search tries so many earlier places. Of a match, only the start and the tail are listed. */
enum { TRIES = 16, TAIL = 5, HASH_BITS = 12, PLACES = 1 << 13 };
/* The format keeps matches 12 bytes from the end, and ends in 5 literals. */
enum { LAST_MATCH = 12, LAST_LITERALS = 5 };

/* Lists of the places that start with the same hash, newest first. Place 0 ends a list. An entry
 * that has been overwritten only leads to a poor match, since each is compared. */
typedef struct { uint32_t newest[1 << HASH_BITS], before[PLACES]; } Places;
typedef struct { int64_t length, distance; } Match;

static inline uint32_t *newest_like(Places *places, const uint8_t *bytes) {
    uint64_t start = load64(bytes) << 8 * (8 - MIN_LENGTH);
    return &places->newest[start * 0x9E3779B97F4A7C15u >> (64 - HASH_BITS)];
}

static inline void list_place(Places *places, Span frame, int64_t at) {
    uint32_t *newest = newest_like(places, frame.data + at);
    places->before[at % PLACES] = *newest, *newest = (uint32_t)at;
}

static inline int64_t match_length(Span frame, int64_t at, int64_t distance) {
    const uint8_t *own = frame.data + at, *other = own - distance;
    int64_t length = 0, most = frame.size - LAST_LITERALS - at;
#ifdef HAS_SSE2
    for (; length + 16 <= most; length += 16) {
        __m128i same = _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)(own + length)),
                                      _mm_loadu_si128((const __m128i *)(other + length)));
        uint32_t differs = (uint32_t)_mm_movemask_epi8(same) ^ 0xFFFF;
        if (differs) return length + lowest_bit(differs);
    }
#endif
    while (length + 8 <= most && load64(own + length) == load64(other + length)) length += 8;
    while (length < most && own[length] == other[length]) length++;
    return length;
}

static inline int64_t worth(Match match) { return match.length - NEAR_COST * (match.distance < NEAR); }

static inline Match better(Match best, Span frame, int64_t at, int64_t distance) {
    Match match = {match_length(frame, at, distance), distance};
    return worth(match) > worth(best) ? match : best;
}

static inline Match find_match(Places *places, Span frame, int64_t at, int64_t stride) {
    Match best = {0, NEAR};
    if (stride <= at && stride <= MAX_DISTANCE) best = better(best, frame, at, stride);
    int64_t place = *newest_like(places, frame.data + at);
    for (int i = 0; i < TRIES && place && at - place <= MAX_DISTANCE; i++) {
        best = better(best, frame, at, at - place);
        place = places->before[place % PLACES];
    }
    return load32(frame.data + at) == load32(frame.data + at - 1) ? better(best, frame, at, 1) : best;
}

/* What a length has above the 15 that fit its token. */
static inline uint8_t *put_excess(uint8_t *out, int64_t length) {
    if (length < 15) return out;
    for (length -= 15; length >= 255; length -= 255) *out++ = 255;
    return *out++ = (uint8_t)length, out;
}

static inline uint8_t *put_sequence(uint8_t *out, Span literals, Match match) {
    int64_t length = match.length ? match.length - 4 : 0;
    *out++ = (uint8_t)((literals.size < 15 ? literals.size : 15) << 4 | (length < 15 ? length : 15));
    out = put_excess(out, literals.size);
    memcpy(out, literals.data, literals.size), out += literals.size;
    if (!match.length) return out;
    *out++ = (uint8_t)match.distance, *out++ = (uint8_t)(match.distance >> 8);
    return put_excess(out, length);
}

int64_t compress_image(Span frame, int64_t stride, uint8_t *start) {
    Places places;
    memset(places.newest, 0, sizeof places.newest);
    uint8_t *out = start;
    int64_t done = 0, last = frame.size - LAST_MATCH;
    for (int64_t at = 1; at <= last;) {
        Match match = find_match(&places, frame, at, stride);
        list_place(&places, frame, at);
        if (match.length < MIN_LENGTH) {
            at++;
            continue;
        }
        int64_t end = at + match.length;
        while (at > done && at > match.distance && frame.data[at - 1] == frame.data[at - 1 - match.distance])
            at--, match.length++;
        out = put_sequence(out, (Span){frame.data + done, at - done}, match);
        for (at = end - TAIL; at < end && end <= last; at++) list_place(&places, frame, at);
        at = done = end;
    }
    return put_sequence(out, (Span){frame.data + done, frame.size - done}, (Match){0}) - start;
}
