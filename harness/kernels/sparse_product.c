/* A product that skips the zeros of `a`. After a ReLU, half of the activations and of their gradients are zero.

   Adding 0 * b changes no sum but -0, as long as b is finite. So the bits are those of the dense product, and
   only the speed depends on the numbers. Each row of `a` becomes a list of what is not zero, and each entry of
   that adds one row of a panel of b to a strip of c, which is in registers. */

#include "product.h"

#ifdef __AVX2__

/* Eight chains keep the multipliers busy. Each step loads its own piece of b, so that must be in the first cache. */
enum { VECTORS = 8, WIDTH = VECTORS * LANES, DEPTH = 768 / LANES, MOST_ROWS = 256 };
enum { LEAST_ROWS = 8, LEAST_DEPTH = 24, SAMPLES = 128 };

/* Each row's list is filled up with zeros to a multiple of four entries. */
struct lists {
    _Alignas(16) float values[MOST_ROWS * DEPTH + 8];
    unsigned char places[MOST_ROWS * DEPTH + 8]; /* along the inner axis */
    int ends[MOST_ROWS];
};

typedef unsigned four_places __attribute__((aligned(1), may_alias));

/* For each mask of eight bits, the places of those that are set, one to a byte. */
#define PLACE(mask, bit) ((mask) >> bit & 1 ? (u64)bit << 8 * __builtin_popcount((mask) & ((1 << bit) - 1)) : 0)
#define PLACES_1(m) PLACE(m, 1) | PLACE(m, 2) | PLACE(m, 3) | PLACE(m, 4) | PLACE(m, 5) | PLACE(m, 6) | PLACE(m, 7),
#define PLACES_4(m) PLACES_1(m) PLACES_1(m + 1) PLACES_1(m + 2) PLACES_1(m + 3)
#define PLACES_16(m) PLACES_4(m) PLACES_4(m + 4) PLACES_4(m + 8) PLACES_4(m + 12)
#define PLACES_64(m) PLACES_16(m) PLACES_16(m + 16) PLACES_16(m + 32) PLACES_16(m + 48)
static const u64 SET_PLACES[256] = {PLACES_64(0) PLACES_64(64) PLACES_64(128) PLACES_64(192)};

/* Appends those of eight entries that are not zero, the first of which has the place `k`. Returns the new end. */
INLINE i64 append_eight(struct lists *lists, i64 end, eight entries, i64 k) {
    typedef unsigned char bytes __attribute__((vector_size(8)));
    typedef int ints __attribute__((vector_size(32)));
    typedef u64 word __attribute__((aligned(1), may_alias));
    unsigned mask = __builtin_ia32_movmskps256((eight)(entries != 0));
    ints order = __builtin_convertvector(((const bytes *)SET_PLACES)[mask], ints);
    *(eight *)(lists->values + end) = __builtin_ia32_permvarsf256(entries, order);
    u64 places = SET_PLACES[mask];
    *(word *)(lists->places + end) = places + k * 0x0101010101010101;
    return end + __builtin_popcount(mask);
}

/* Appends a row's entries from the place `k` on, and ends its list. */
INLINE i64 append_rest(struct lists *lists, i64 end, const float *row, const i64 *inner, i64 k, i64 depth) {
#pragma clang loop unroll(disable)
    for (; k < depth; k++) {
        lists->values[end] = row[inner[k]];
        lists->places[end] = k;
        end += row[inner[k]] != 0;
    }
    *(four *)(lists->values + end) = (four){0};
    *(four_places *)(lists->places + end) = 0;
    return (end + 3) & -4;
}

static void make_lists(const struct product *p, struct block block, struct lists *restrict lists) {
    const i64 *inner = p->a_inner + block.front, *rows = p->a_rows + block.top;
    i64 depth = block.back - block.front, count = block.bottom - block.top, whole = depth / 8 * 8, end = 0, i = 0;
    for (; p->a_runs == ROW_RUNS && block.top % 8 == 0 && i + 8 <= count; i += 8) {
        eight turned[DEPTH / 8][8];
        for (i64 k = 0; k < whole; k += 8) {
            const float *from[8];
            for (int j = 0; j < 8; j++) from[j] = p->a + rows[i] + inner[k + j];
            turn_rows(from, 0, turned[k / 8]);
            turn_rows(from, 4, turned[k / 8] + 4);
        }
        for (int j = 0; j < 8; j++) {
            for (i64 k = 0; k < whole; k += 8) end = append_eight(lists, end, turned[k / 8][j], k);
            lists->ends[i + j] = end = append_rest(lists, end, p->a + rows[i + j], inner, whole, depth);
        }
    }
    for (; i < count; i++) {
        const float *row = p->a + rows[i];
        i64 k = 0;
        for (; p->a_runs == INNER_RUNS && k < whole; k += 8)
            end = append_eight(lists, end, *(const eight *)(row + inner[k]), k);
        lists->ends[i] = end = append_rest(lists, end, row, inner, k, depth);
    }
}

#if LANES == 8
#define IN_EACH_FOUR(i) i, i, i, i, i + 4, i + 4, i + 4, i + 4
#define REPEATED 0, 1, 2, 3, 0, 1, 2, 3
#else
#define IN_EACH_FOUR(i) i, i, i, i, i + 4, i + 4, i + 4, i + 4, i + 8, i + 8, i + 8, i + 8, i + 12, i + 12, i + 12, i + 12
#define REPEATED 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3
#endif

INLINE void add_one(lanes value, const float *row, lanes *sums) {
    OPAQUE(row); /* Keeps an index out of each address, which costs Intel's CPUs an operation. */
    for (int j = 0; j < VECTORS; j++) sums[j] = multiply_add(value, ((const lanes *)row)[j], sums[j]);
}

/* Loads are what limits the speed, so four entries share two. The compiler must not see through that. */
INLINE void add_four(const struct lists *lists, i64 at, const float *panel, lanes *sums) {
    four entries = *(const four *)(lists->values + at);
    lanes values = __builtin_shufflevector(entries, entries, REPEATED);
    unsigned places = *(const four_places *)(lists->places + at);
    OPAQUE(places);
#if LANES == 8 || defined(__AVX512F__)
    __asm__("" : "+v"(values));
#endif
#define ADD(i) add_one(__builtin_shufflevector(values, values, IN_EACH_FOUR(i)), panel + (places >> 8 * i & 255) * WIDTH, sums);
    ADD(0) ADD(1) ADD(2) ADD(3)
}

/* Adds the product of the lists and a panel to the rows of a block that is one strip wide. */
__attribute__((noinline)) static void strips(
    const struct product *p, struct block block, const struct lists *lists, const float *panel
) {
    static const float zeros[WIDTH];
    int starts = !block.front && !p->adds;
    const float *start = p->bias ? p->bias + block.left : zeros;
    const float *outputs = (p->outputs ? p->outputs : p->c) + block.left;
    const i64 *c_rows = p->c_rows + block.top;
    i64 activation = block.back == p->inner ? p->activation : NO_ACTIVATION;
    float *first = p->c + block.left;
    for (i64 i = 0, at = 0, count = block.bottom - block.top; i < count; i++) {
        i64 offset = c_rows[i];
        float *c = first + offset;
        lanes sums[VECTORS];
        for (int j = 0; j < VECTORS; j++) sums[j] = ((const lanes *)(starts ? start : c))[j];
#pragma clang loop unroll(disable)
        for (i64 end = lists->ends[i]; at < end; at += 4) add_four(lists, at, panel, sums);
        WITH_KNOWN(activation, for (int j = 0; j < VECTORS; j++)
            store(known, sums[j], c + j * LANES, outputs + offset + j * LANES));
    }
    for (i64 i = block.top; activation == TANH && i < block.bottom; i++) activate(TANH, first + p->c_rows[i], 0, WIDTH);
}

/* Says whether a sample of the block's part of `a` has enough zeros to pay for the lists. */
static int has_many_zeros(const struct product *p, struct block block) {
    unsigned across = 0, along = 0, zeros = 0;
#pragma clang loop vectorize(disable)
    for (int i = 0; i < SAMPLES; i++) {
        across += 0xc13fa9a9; /* Two fractions of 2^32, whose multiples cover a square evenly. */
        along += 0x91e10da6;
        i64 row = block.top + (across * (block.bottom - block.top) >> 32);
        zeros += p->a[p->a_rows[row] + p->a_inner[along * p->inner >> 32]] == 0;
    }
    int is_small = block.right - block.left < 2 * WIDTH || p->inner < DEPTH / 2;
    return 100 * zeros >= (is_small ? 35 : 25) * SAMPLES;
}

__attribute__((noinline)) static void skip_zeros(const struct product *p, struct block block) {
    _Alignas(64) float panel[(DEPTH + 3) * WIDTH];
    struct lists lists;
    struct block piece = block;
    for (i64 most = even_share(p->inner, DEPTH); piece.front < p->inner; piece.front = piece.back) {
        piece.back = least(piece.front + most, p->inner);
        i64 depth = piece.back - piece.front;
        make_lists(p, piece, &lists);
        for (piece.left = block.left; piece.left < block.right; piece.left = piece.right) {
            piece.right = piece.left + WIDTH;
            /* Zero times an infinity is no number, so no zero may be skipped beside one. */
            int is_finite = pack(p, piece.front, depth, piece.left, WIDTH, panel, WIDTH);
            if (is_finite) strips(p, piece, &lists, panel);
            else dense_block(p, piece);
        }
    }
}

i64 sparse_block(const struct product *p, struct block block) {
    block.right -= (block.right - block.left) % WIDTH;
    int suits = p->a_runs && block.left < block.right && block.bottom - block.top >= LEAST_ROWS;
    if (!suits || p->inner < LEAST_DEPTH || !has_many_zeros(p, block)) return block.left;
    skip_zeros(p, block);
    return block.right;
}

#else

i64 sparse_block(const struct product *p, struct block block) { return block.left; }

#endif
