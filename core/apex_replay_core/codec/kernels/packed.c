/* Packed frames: each byte less the one a row above it, in as few bits as its group needs. */
#include "frames.h"

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_WIN32)
#define AVX2 __attribute__((target("avx2")))
#include <immintrin.h>
#endif

enum { PAIR = 2 * GROUP, MAX_WIDTH = 8, LINE = 64 };

/* Eight bytes of `width` bits each, moved together into the lowest 8 * width bits. */
static inline uint64_t squeeze(uint64_t v, int width) {
    v = (v & 0x00FF00FF00FF00FFu) | (v >> 8 & 0x00FF00FF00FF00FFu) << width;
    v = (v & 0x0000FFFF0000FFFFu) | (v >> 16 & 0x0000FFFF0000FFFFu) << 2 * width;
    return (v & 0xFFFFFFFFu) | (v >> 32) << 4 * width;
}

int64_t pack(Span frame, int64_t stride, uint8_t *out) {
    int64_t pairs = (frame.size + 2 * GROUP - 1) / (2 * GROUP);
    uint8_t *widths = out + 4, *bits = widths + pairs;
    store32(out, (uint32_t)stride);
    memset(widths, 0, pairs);
    for (int64_t group = 0; group < 2 * pairs; group++) {
        int64_t at = group * GROUP;
        uint8_t values[GROUP];
        if (at >= stride && at + GROUP <= frame.size)
            for (int i = 0; i < GROUP; i++)
                values[i] = frame.data[at + i] - frame.data[at + i - stride];
        else
            for (int64_t i = 0, j = at; i < GROUP; i++, j++)
                values[i] =
                    j < frame.size ? frame.data[j] - (j < stride ? 0 : frame.data[j - stride]) : 0;
        for (int i = 0; i < GROUP; i++) values[i] = (uint8_t)(values[i] << 1 ^ -(values[i] >> 7));
        uint64_t low = load64(values), high = load64(values + 8), any = low | high;
        any |= any >> 32, any |= any >> 16, any |= any >> 8;
        int width = 0;
        for (int bit = 0; bit < 8; bit++) width += (any & 0xFF) >> bit != 0;
        widths[group / 2] |= (uint8_t)(width << 4 * (group % 2));
        store64(bits, squeeze(low, width));
        store64(bits + width, squeeze(high, width));
        bits += 2 * width;
    }
    return bits - out;
}

/* The lowest 8 * width bits, spread over eight bytes. */
static inline uint64_t widen(uint64_t v, int width) {
    uint64_t four = ((uint64_t)1 << 4 * width) - 1;
    uint64_t two = (((uint64_t)1 << 2 * width) - 1) * 0x0000000100000001u;
    uint64_t one = (((uint64_t)1 << width) - 1) * 0x0001000100010001u;
    v = (v & four) | (v >> 4 * width & four) << 32;
    v = (v & two) | (v >> 2 * width & two) << 16;
    return (v & one) | (v >> width & one) << 8;
}

static inline void add_row(uint8_t *restrict row, const uint8_t *restrict above, int64_t size) {
    for (int64_t i = 0; i < size; i++) row[i] += above[i];
}

#ifdef AVX2
/* For each byte of two widths, what brings eight values of each group into 16-bit lanes: the two
 * bytes that hold each of the first eight, and of the last; a factor that moves a value to the top;
 * and one whose high product moves it down. */
#define HALF(f, w) f(w, 0), f(w, 1), f(w, 2), f(w, 3), f(w, 4), f(w, 5), f(w, 6), f(w, 7)
#define FIRST(w, i) ((w) * (i) / 8 * 0x101 + 0x100)
#define LAST(w, i) FIRST(w, 8 + (i))
#define UP(w, i) (uint16_t)(0x10000 >> ((w) + (w) * (i) % 8))
#define DOWN(w, i) (1 << (w))
#define LANES(f, low, high) {HALF(f, low), HALF(f, high)}
#define HOW(l, h) {LANES(FIRST, l, h), LANES(LAST, l, h), LANES(UP, l, h), LANES(DOWN, l, h)}
#define HOWS(h) [(h) << 4] = HOW(0, h), HOW(1, h), HOW(2, h), HOW(3, h), HOW(4, h), HOW(5, h), \
                             HOW(6, h), HOW(7, h), HOW(8, h)
static const _Alignas(32) uint16_t BY_WIDTHS[256][4][GROUP] = {
    HOWS(0), HOWS(1), HOWS(2), HOWS(3), HOWS(4), HOWS(5), HOWS(6), HOWS(7), HOWS(8)};

/* The differences of a pair of groups. It moves *bits past them, and stays within 2 * PAIR bytes. */
AVX2 static inline __m256i read_pair(const uint8_t **bits, unsigned widths) {
    const __m256i *how = (const __m256i *)BY_WIDTHS[widths];
    const uint8_t *second = *bits + 2 * (widths & 15);
    __m256i in = _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((__m128i *)*bits)),
                                         _mm_loadu_si128((__m128i *)second), 1);
    *bits = second + 2 * (widths >> 4);
    __m256i first = _mm256_mullo_epi16(_mm256_shuffle_epi8(in, how[0]), how[2]);
    __m256i last = _mm256_mullo_epi16(_mm256_shuffle_epi8(in, how[1]), how[2]);
    __m256i v = _mm256_packus_epi16(_mm256_mulhi_epu16(first, how[3]), _mm256_mulhi_epu16(last, how[3]));
    /* An odd value v stands for -(v + 1) / 2, and an even one for v / 2. */
    return _mm256_sign_epi8(_mm256_avg_epu8(v, _mm256_setzero_si256()),
                            _mm256_or_si256(_mm256_slli_epi16(v, 7), _mm256_set1_epi8(1)));
}

/* Decodes the first pairs of groups, if they go past the first row, and stops short of either end.
 * Returns the bytes made, and moves *from past the bits read. The stride is at least a pair. */
AVX2 static int64_t decode_pairs(const uint8_t *widths, const uint8_t **from, const uint8_t *end,
                                 int64_t stride, Span out) {
    const uint8_t *bits = *from;
    int64_t at = 0;
    for (; at < stride; at += PAIR) {
        if (at + PAIR > out.size || end - bits < 2 * PAIR) return 0;
        _mm256_storeu_si256((__m256i *)(out.data + at), read_pair(&bits, *widths++));
    }
    add_row(out.data + stride, out.data, at - stride);
    while (at + LINE <= out.size && end - bits >= 2 * LINE) {
        PREFETCH(bits + 1024), PREFETCH(out.data + at + 1024);
        for (int i = 0; i < LINE / PAIR; i++, at += PAIR) {
            __m256i above = _mm256_loadu_si256((__m256i *)(out.data + at - stride));
            _mm256_storeu_si256((__m256i *)(out.data + at),
                                _mm256_add_epi8(read_pair(&bits, *widths++), above));
        }
    }
    return *from = bits, at;
}
#endif

static int has_too_wide(const uint8_t *widths, int64_t pairs) {
    uint8_t found = 0;
    for (int64_t i = 0; i < pairs; i++)
        found |= ((widths[i] & 15) > MAX_WIDTH) | (widths[i] >> 4 > MAX_WIDTH);
    return found;
}

Problem decode_packed(Frame frame, uint8_t *out) {
    Problem malformed = "a packed frame is malformed";
    int64_t size = frame.size, pairs = (size + PAIR - 1) / PAIR, done = 0;
    if (frame.length < 4 + pairs) return malformed;
    int64_t stride = load32(frame.body);
    const uint8_t *widths = frame.body + 4, *bits = widths + pairs, *end = frame.body + frame.length;
    if (stride < GROUP || stride > size || has_too_wide(widths, pairs)) return malformed;
#ifdef AVX2
    if (stride >= PAIR && __builtin_cpu_supports("avx2"))
        done = decode_pairs(widths, &bits, end, stride, (Span){out, size});
#endif
    for (int64_t group = done / GROUP; group < 2 * pairs; group++) {
        int64_t at = group * GROUP, width = widths[group / 2] >> 4 * (group % 2) & 15;
        /* The width is checked again, since a frame in shared memory may have changed. */
        if (width > MAX_WIDTH || 2 * width > end - bits) return malformed;
        uint8_t last[GROUP], values[GROUP], *to = at + GROUP <= size ? out + at : values;
        const uint8_t *from = bits;
        if (end - bits < GROUP) from = memcpy(memset(last, 0, GROUP), bits, 2 * width);
        store64(to, widen(load64(from), (int)width));
        store64(to + 8, widen(load64(from + width), (int)width));
        if (to == values && at < size) memcpy(out + at, values, size - at);
        bits += 2 * width;
    }
    if (bits != end) return malformed;
    for (int64_t i = done; i < size; i++) out[i] = (uint8_t)(out[i] >> 1 ^ -(out[i] & 1));
    for (int64_t at = done > stride ? done : stride; at < size; at += stride)
        add_row(out + at, out + at - stride, size - at < stride ? size - at : stride);
    return NULL;
}
