/* Reads rows of a replay's log from the maps of its files, and checks each. harness/replay/rows.py has the format. */

#include "numbers.h"

typedef unsigned long long word;
typedef unsigned char byte;

struct log {
    const word *const *files; /* by segment and lane, from the oldest segment on; null without a map */
    const word *tail, *factors;
    word salt;
    i64 words, lanes, block, per_segment, oldest, written, count;
};

enum { AHEAD = 8 };

INLINE const word *find(const struct log *log, i64 number) {
    if (number < log->oldest || number >= log->count) return 0;
    if (number >= log->written) return log->tail + (number - log->written) * log->words;
    i64 segment = (number - log->oldest) / log->per_segment, within = number % log->per_segment;
    const word *file = log->files[segment * log->lanes + within / log->block % log->lanes];
    return file ? file + (within / (log->lanes * log->block) * log->block + within % log->block) * log->words : 0;
}

/* After the rows comes a byte for each, which says whether it is bad. One without a map is, and reads as zeros.
   Returns how many are bad, or -1 if the log lacks one. */
EXPORTED i64 gather(const struct log *log, const i64 *numbers, i64 count, word *rows) {
    i64 bad = 0, words = log->words;
    byte *are_bad = (byte *)(rows + count * words);
    for (i64 i = 0; i < count; i++, rows += words) {
        i64 number = numbers[i];
        if (number < log->oldest || number >= log->count) return -1;
        if (i + AHEAD < count) __builtin_prefetch(find(log, numbers[i + AHEAD]));
        const word *row = find(log, number);
        word sum = 0;
        for (i64 j = 0; j < words; j++) sum += (rows[j] = row ? row[j] : 0) * log->factors[j];
        bad += are_bad[i] = !row || (number < log->written && sum != (number + 1) * log->salt);
    }
    return bad;
}

/* Returns a row, or null if the log lacks it, or if it has no map or is bad. */
INLINE const word *checked(const struct log *log, i64 number) {
    const word *row = find(log, number);
    if (!row || number >= log->written) return row;
    word sum = 0;
    for (i64 j = 0; j < log->words; j++) sum += row[j] * log->factors[j];
    return sum == (number + 1) * log->salt ? row : 0;
}

/* How each record of the steps begins. */
struct step_record {
    i64 episode;
    float reward;
    byte age, terminated;
};

/* A part of a record that goes to an array of its own. An array's `start` is in bytes for each row of room. */
struct field {
    i64 offset, bytes, start;
};

struct reading {
    const struct log *steps, *seen, *firsts;
    i64 envs, n_step, depth, frames;
    i64 rewards, n_steps, terminated, begins, sources; /* the arrays' starts; -1 for no sources */
    i64 step_fields, parts;
    struct field fields[]; /* the step's, the observation's, and then the next observation's */
};

INLINE void copy_fields(const struct field *f, i64 count, const void *row, byte *block, i64 room, i64 place) {
    typedef word loose __attribute__((aligned(1)));
    for (; count--; f++) {
        const byte *from = (const byte *)row + f->offset;
        byte *to = block + f->start * room + place * f->bytes;
        i64 j = 0;
        for (; j + 8 <= f->bytes; j += 8) *(loose *)(to + j) = *(const loose *)(from + j);
#pragma clang loop vectorize(disable)
        for (; j < f->bytes; j++) to[j] = from[j];
    }
}

INLINE int is_lost(const i64 *lost, i64 spans, i64 number) {
    for (i64 i = 0; i < spans; i++)
        if (lost[2 * i] <= number && number < lost[2 * i + 1]) return 1;
    return 0;
}

/* Writes the arrays of these transitions into the block. harness/replay/transitions.py says what they are.
   Returns 0, or for a record that it cannot read, four times its number and then its log's place, from 1. */
EXPORTED i64 transitions(const struct reading *r, const i64 *numbers, i64 count, const i64 *lost, i64 spans,
                         byte *block) {
    i64 room = (count / 16 + 1) * 16, depth = r->depth;
    const struct field *before = r->fields + r->step_fields, *after = before + r->parts;
    for (i64 i = 0; i < count; i++) {
        i64 number = numbers[i];
        if (i + AHEAD < count) {
            __builtin_prefetch(find(r->steps, numbers[i + AHEAD]));
            if (r->seen) __builtin_prefetch(find(r->seen, numbers[i + AHEAD]));
        }
        const struct step_record *first = (const void *)checked(r->steps, number);
        if (!first) return 4 * number + 1;
        copy_fields(r->fields, r->step_fields, first, block, room, i);

        float *rewards = (float *)(block + r->rewards * room) + i * r->n_step;
        rewards[0] = first->reward;
        byte terminated = first->terminated;
        i64 steps = 1;
        for (; steps < r->n_step; steps++) {
            i64 later = number + steps * r->envs;
            if (later >= r->steps->count || is_lost(lost, spans, later)) break;
            const struct step_record *next = (const void *)checked(r->steps, later);
            if (!next) return 4 * later + 1;
            if (next->episode != first->episode) break;
            rewards[steps] = next->reward;
            terminated |= next->terminated;
        }
        for (i64 k = steps; k < r->n_step; k++) rewards[k] = 0;
        ((i64 *)(block + r->n_steps * room))[i] = steps;
        block[r->terminated * room + i] = terminated;
        block[r->begins * room + i] = first->age == 0;

        /* A frame's `time` counts from the one that was acted on. The next stack is the last `depth` of them. */
        for (i64 frame = 0, next_from = r->frames - depth; frame < r->frames; frame++) {
            i64 time = (frame < depth ? frame : frame - next_from + steps) + 1 - depth;
            i64 is_first = time <= -first->age, source = is_first ? first->episode : number + (time - 1) * r->envs;
            if (r->sources >= 0) ((i64 *)(block + r->sources * room))[i * r->frames + frame] = is_first ? ~source : source;
            if (!r->seen) continue;
            const word *row = checked(is_first ? r->firsts : r->seen, source);
            if (!row) return 4 * source + 2 + is_first;
            if (frame < depth) copy_fields(before, r->parts, row, block, room, i * depth + frame);
            if (frame >= next_from) copy_fields(after, r->parts, row, block, room, i * depth + frame - next_from);
        }
    }
    return 0;
}
