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
/* For each width, what brings each value of a group into a 16-bit lane of its own: the two bytes
 * that hold it, a factor that moves it to the top, and one whose high product moves it down. */
#define LANES(f, w) {f(w, 0), f(w, 1), f(w, 2), f(w, 3), f(w, 4), f(w, 5), f(w, 6), f(w, 7), \
                     f(w, 8), f(w, 9), f(w, 10), f(w, 11), f(w, 12), f(w, 13), f(w, 14), f(w, 15)}
#define BYTES(w, i) ((w) * (i) / 8 * 0x101 + 0x100)
#define UP(w, i) (uint16_t)(0x10000 >> ((w) + (w) * (i) % 8))
#define DOWN(w, i) (1 << (w))
#define WIDTH(w) {LANES(BYTES, w), LANES(UP, w), LANES(DOWN, w)}
static const _Alignas(32) uint16_t BY_WIDTH[MAX_WIDTH + 1][4][GROUP] = {
    WIDTH(0), WIDTH(1), WIDTH(2), WIDTH(3), WIDTH(4), WIDTH(5), WIDTH(6), WIDTH(7), WIDTH(8)};

AVX2 static inline __m256i widen_group(const uint8_t *bits, int width) {
    const __m256i *how = (const __m256i *)BY_WIDTH[width];
    __m256i lanes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)bits));
    lanes = _mm256_mullo_epi16(_mm256_shuffle_epi8(lanes, how[0]), how[1]);
    return _mm256_mulhi_epu16(lanes, how[2]);
}

/* How far a frame is decoded: the next byte to read, the bytes made, and those of them copied. */
typedef struct { const uint8_t *bits; int64_t done, copied; } Progress;

/* Decodes the first pairs of groups. It stops short of anything malformed, and of the end. The
 * stride is at least a pair. */
AVX2 static Progress decode_pairs(Frame frame, const uint8_t *widths, const uint8_t *bits,
                                  int64_t stride, uint8_t *out, uint8_t *copy) {
    const __m256i one = _mm256_set1_epi8(1), zero = _mm256_setzero_si256();
    const uint8_t *end = frame.body + frame.length;
    int64_t at = 0, copied = (int64_t)((0 - (uintptr_t)copy) % LINE);
    for (; at + PAIR <= frame.size && end - bits >= PAIR; at += PAIR, widths++) {
        int low = *widths & 15, high = *widths >> 4;
        if (low > MAX_WIDTH || high > MAX_WIDTH) break;
        PREFETCH(bits + 1024);
        __m256i v = _mm256_packus_epi16(widen_group(bits, low), widen_group(bits + 2 * low, high));
        bits += 2 * (low + high);
        v = _mm256_permute4x64_epi64(v, 0xD8);
        /* An odd value v stands for -(v + 1) / 2, and an even one for v / 2. */
        v = _mm256_sign_epi8(_mm256_avg_epu8(v, zero), _mm256_or_si256(_mm256_slli_epi16(v, 7), one));
        if (__builtin_expect(at >= stride, 1)) {
            v = _mm256_add_epi8(v, _mm256_loadu_si256((__m256i *)(out + at - stride)));
            _mm256_storeu_si256((__m256i *)(out + at), v);
        } else {
            _mm256_storeu_si256((__m256i *)(out + at), v);
            add_row(out + stride, out, at + PAIR - stride);
        }
        /* Whole lines, since other stores in between would send a line to memory in parts. */
        if (copy && copied + 2 * LINE <= at)
            for (int64_t stop = copied + 2 * LINE; copied < stop; copied += PAIR)
                _mm256_stream_si256((__m256i *)(copy + copied),
                                    _mm256_loadu_si256((__m256i *)(out + copied)));
    }
    if (copied < LINE) return (Progress){bits, at, 0};
    memcpy(copy, out, copied % LINE);
    return (Progress){bits, at, copied};
}
#endif

Problem decode_packed(Frame frame, uint8_t *out, uint8_t *copy) {
    Problem malformed = "a packed frame is malformed";
    int64_t size = frame.size, pairs = (size + PAIR - 1) / PAIR, done = 0, copied = 0;
    if (frame.length < 4 + pairs) return malformed;
    int64_t stride = load32(frame.body);
    if (stride < GROUP || stride > size) return malformed;
    const uint8_t *widths = frame.body + 4, *bits = widths + pairs, *end = frame.body + frame.length;
#ifdef AVX2
    if (stride >= PAIR && __builtin_cpu_supports("avx2")) {
        Progress progress = decode_pairs(frame, widths, bits, stride, out, copy);
        bits = progress.bits, done = progress.done, copied = progress.copied;
    }
#endif
    for (int64_t group = done / GROUP; group < 2 * pairs; group++) {
        int width = widths[group / 2] >> 4 * (group % 2) & 15;
        if (width > MAX_WIDTH || 2 * width > end - bits) return malformed;
        uint8_t last[GROUP];
        const uint8_t *from = bits;
        if (end - bits < GROUP) from = memcpy(memset(last, 0, GROUP), bits, 2 * width);
        store64(out + group * GROUP, widen(load64(from), width));
        store64(out + group * GROUP + 8, widen(load64(from + width), width));
        bits += 2 * width;
    }
    if (bits != end) return malformed;
    for (int64_t i = done; i < size; i++) out[i] = (uint8_t)(out[i] >> 1 ^ -(out[i] & 1));
    for (int64_t at = done > stride ? done : stride; at < size; at += stride)
        add_row(out + at, out + at - stride, size - at < stride ? size - at : stride);
    if (copy) copy_out(copy + copied, out + copied, size - copied, 1);
    return NULL;
}
