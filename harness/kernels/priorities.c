/* The sum tree of prioritized replay. harness/replay/samplers.py describes it. */

#include "numbers.h"

enum { WIDTH = 32 };

/* The leaves are floats, and the nodes above them doubles. Each level has a multiple of WIDTH. */
struct tree {
    double *ends; /* room for the running sums of the top level */
    i64 top_nodes, levels;
    void *level[]; /* from the leaves up */
};

INLINE double node(const struct tree *t, i64 level, i64 i) {
    return level ? ((double *)t->level[level])[i] : ((float *)t->level[0])[i];
}

/* Sums each node above these leaves afresh: in eight lanes, and then those in pairs. */
EXPORTED void sum_up(const struct tree *t, const i64 *leaves, i64 count) {
    for (i64 level = 1, span = WIDTH; level < t->levels; level++, span *= WIDTH)
        for (i64 i = 0, last = -1; i < count; i++) {
            i64 parent = leaves[i] / span;
            if (parent == last) continue;
            double s[8] = {0};
            for (int child = 0; child < WIDTH; child += 8)
                for (int j = 0; j < 8; j++) s[j] += node(t, level - 1, parent * WIDTH + child + j);
            ((double *)t->level[level])[parent] = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
            last = parent;
        }
}

/* Returns the first of these nodes whose running sum passes the mass, and leaves the mass that is inside it. */
INLINE i64 descend(const struct tree *t, i64 level, i64 first, const double *ends, i64 count, double *mass) {
    i64 low = 0;
    for (; count > 1; count -= count / 2) low += ends[low + count / 2 - 1] <= *mass ? count / 2 : 0;
    *mass += node(t, level, first + low) - ends[low];
    return first + low;
}

INLINE double running_sums(const struct tree *t, i64 level, i64 first, i64 count, double *ends) {
    double sum = 0;
    for (i64 i = 0; i < count; i++) ends[i] = sum += node(t, level, first + i);
    return sum;
}

EXPORTED void find_leaves(const struct tree *t, const double *shares, i64 count, i64 *leaves) {
    const double almost_all = 1 - 1e-12; /* Rounding must not step outside a node. */
    i64 top = t->levels - 1;
    double total = running_sums(t, top, 0, t->top_nodes, t->ends), ends[WIDTH];
    for (i64 i = 0; i < count; i++) {
        double mass = (shares[i] < almost_all ? shares[i] : almost_all) * total;
        i64 found = descend(t, top, 0, t->ends, t->top_nodes, &mass);
        for (i64 level = top - 1; level >= 0; level--) {
            double most = running_sums(t, level, found * WIDTH, WIDTH, ends) * almost_all;
            mass = mass < 0 ? 0 : mass > most ? most : mass;
            found = descend(t, level, found * WIDTH, ends, WIDTH, &mass);
        }
        leaves[i] = found;
    }
}
