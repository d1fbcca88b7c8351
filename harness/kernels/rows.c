/* Reads rows of a replay's log from the maps of its files, and checks each. harness/replay/rows.py has the format. */

#include "numbers.h"

typedef unsigned long long word;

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
    unsigned char *are_bad = (unsigned char *)(rows + count * words);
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
