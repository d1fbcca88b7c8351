/* A product that skips the zeros of `a`. After a ReLU, half of the activations and of their gradients are zero.

   Adding 0 * b changes no sum but -0, as long as b is finite. So the bits are those of the dense product, and
   only the speed depends on the numbers. Each row of `a` becomes a list of what is not zero, and each entry of
   that adds one row of a panel of b to a strip of c, which is in registers. */

#include "product.h"

#ifdef __AVX2__

/* Eight chains keep the multipliers busy. Each step loads its own piece of b, so that must be in the first cache. */
enum { VECTORS = 8, WIDTH = VECTORS * LANES, DEPTH = 768 / LANES };

/* Each row's list is filled up with zeros to a multiple of four entries. */
struct lists {
    _Alignas(16) float values[BLOCK_ROWS * DEPTH + 8];
    unsigned char places[BLOCK_ROWS * DEPTH + 8]; /* along the inner axis */
    int ends[BLOCK_ROWS];
};

typedef unsigned four_places __attribute__((aligned(1), may_alias));

/* For each mask of eight bits, the places of those that are set, each in n bits of a number. */
#define PLACE(m, i, n) ((m) >> i & 1 ? (u64)i << n * __builtin_popcount((m) & ((1 << i) - 1)) : 0)
#define PLACES_1(m, n) \
    PLACE(m, 1, n) | PLACE(m, 2, n) | PLACE(m, 3, n) | PLACE(m, 4, n) | \
    PLACE(m, 5, n) | PLACE(m, 6, n) | PLACE(m, 7, n),
#define PLACES_4(m, n) PLACES_1(m, n) PLACES_1(m + 1, n) PLACES_1(m + 2, n) PLACES_1(m + 3, n)
#define PLACES_16(m, n) PLACES_4(m, n) PLACES_4(m + 4, n) PLACES_4(m + 8, n) PLACES_4(m + 12, n)
#define PLACES_64(m, n) PLACES_16(m, n) PLACES_16(m + 16, n) PLACES_16(m + 32, n) PLACES_16(m + 48, n)
#define PLACES(n) {PLACES_64(0, n) PLACES_64(64, n) PLACES_64(128, n) PLACES_64(192, n)}
static const u64 SET_BYTES[256] = PLACES(8);
static const int SET_NIBBLES[256] = PLACES(4);

/* Appends those of eight entries that are not zero, the first of which has the place `k`. Returns the new end. */
INLINE i64 append_eight(struct lists *lists, i64 end, eight entries, i64 k) {
    typedef int ints __attribute__((vector_size(32)));
    typedef u64 word __attribute__((aligned(1), may_alias));
    unsigned mask = __builtin_ia32_movmskps256((eight)(entries != 0));
    ints order = (SET_NIBBLES[mask] + (ints){0}) >> (ints){0, 4, 8, 12, 16, 20, 24, 28};
    *(eight *)(lists->values + end) = __builtin_ia32_permvarsf256(entries, order);
    *(word *)(lists->places + end) = SET_BYTES[mask] + k * 0x0101010101010101;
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
        for (i64 at = 0; at < depth; at += 16) __builtin_prefetch(p->a + rows[least(i + 4, count - 1)] + inner[at]);
        for (; p->a_runs == INNER_RUNS && k < whole; k += 8)
            end = append_eight(lists, end, *(const eight *)(row + inner[k]), k);
        lists->ends[i] = end = append_rest(lists, end, row, inner, k, depth);
    }
}

#if LANES == 8
#define FOR_FOURS(places) places(0), places(4)
#else
#define FOR_FOURS(places) places(0), places(4), places(8), places(12)
#endif
#define FIRST_FOUR(_) 0, 1, 2, 3
#define SAME_FOUR(first) first + entry, first + entry, first + entry, first + entry

INLINE void add_one(lanes value, const float *row, lanes *sums) {
    OPAQUE(row); /* Keeps an index out of each address, which costs Intel's CPUs an operation. */
    for (int j = 0; j < VECTORS; j++) sums[j] = multiply_add(value, ((const lanes *)row)[j], sums[j]);
}

/* Loads are what limits the speed, so four entries share two. The compiler must not see through that. */
INLINE void add_four(const struct lists *lists, i64 at, const float *panel, lanes *sums) {
    four entries = *(const four *)(lists->values + at);
    lanes values = __builtin_shufflevector(entries, entries, FOR_FOURS(FIRST_FOUR));
    unsigned places = *(const four_places *)(lists->places + at);
    OPAQUE(places);
#if LANES == 8 || defined(__AVX512F__)
    OPAQUE_VECTOR(values);
#endif
#define ADD(i) {                                                             \
    enum { entry = i };                                                      \
    lanes value = __builtin_shufflevector(values, values, FOR_FOURS(SAME_FOUR)); \
    add_one(value, panel + (places >> 8 * i & 255) * WIDTH, sums);           \
}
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

float sparse_cost(const struct product *p, struct block block, float density) {
    i64 columns = block.right - block.left, whole = columns / WIDTH * WIDTH;
    if (!whole) return 1;
    /* As measured with AVX2. Lists are made once for all strips, and a strip is loaded and stored for each list. */
    float of_strips = 1.15f * density + (0.1f * WIDTH) / whole + 8.0f / least(p->inner, DEPTH);
    return (of_strips * whole + (columns - whole)) / columns;
}

void sparse_block(const struct product *p, struct block block) {
    _Alignas(64) float panel[(DEPTH + 3) * WIDTH];
    struct lists lists;
    struct block piece = block, rest = block;
    rest.left = block.right - (block.right - block.left) % WIDTH;
    for (i64 most = even_share(p->inner, DEPTH); piece.front < p->inner; piece.front = piece.back) {
        piece.back = least(piece.front + most, p->inner);
        make_lists(p, piece, &lists);
        for (piece.left = block.left; piece.left < rest.left; piece.left = piece.right) {
            piece.right = piece.left + WIDTH;
            /* Zero times an infinity is no number, so no zero may be skipped beside one. */
            int is_finite = pack(p, piece, piece.left, panel, WIDTH);
            if (is_finite) strips(p, piece, &lists, panel);
            else dense_block(p, piece);
        }
    }
    dense_block(p, rest);
}

#else

float sparse_cost(const struct product *p, struct block block, float density) { return 1; }
void sparse_block(const struct product *p, struct block block) { dense_block(p, block); }

#endif
