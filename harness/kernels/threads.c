/* Runs a program's steps in order: alone, or with threads that share each step's tasks. */

#include "numbers.h"

/* A step with no kernel ends the program. */
struct step {
    void (*kernel)(const void *, i64);
    const void *arguments;
    i64 tasks;
};

EXPORTED void run(const struct step *step) {
    for (; step->kernel; step++)
        for (i64 task = 0; task < step->tasks; task++) step->kernel(step->arguments, task);
}

/* The counts of tasks only ever grow. A thread looks at a step only once it has claimed one of its tasks, and
   so one that comes late cannot touch a program that has ended. Locks are Python's, which every system has. */
struct pool {
    int (*acquire)(void *lock, i64 microseconds, int interruptible);
    void (*release)(void *lock);
    void *never_free;
    i64 threads;
    _Atomic i64 busy, opened, claimed, finished;
    const struct step *step;
    i64 first;
    struct {
        void *alarm;
        _Atomic i64 asleep;
    } thread[];
};

enum { SPINS = 4000, NAP_MICROSECONDS = 20 };

static void open_step(struct pool *pool, const struct step *step) {
    pool->step = step, pool->first = pool->opened;
    if (step->kernel) pool->opened += step->tasks;
    else pool->busy = 0;
}

/* Takes tasks until the program has ended. */
EXPORTED void finish(struct pool *pool) {
    for (i64 idle = 0; pool->busy; idle++) {
        i64 task = pool->claimed;
        if (task < pool->opened && __c11_atomic_compare_exchange_weak(
                &pool->claimed, &task, task + 1, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
            const struct step *step = pool->step;
            i64 first = pool->first, end = first + step->tasks;
            step->kernel(step->arguments, task - first);
            if (++pool->finished == end) open_step(pool, step + 1);
            idle = 0;
        } else if (idle > SPINS) {
            pool->acquire(pool->never_free, NAP_MICROSECONDS, 0); /* The awaited thread may need this core. */
        } else {
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
    }
}

EXPORTED void begin(struct pool *pool, const struct step *steps) {
    pool->busy = 1;
    open_step(pool, steps);
    for (i64 i = 0; i < pool->threads; i++)
        if (__c11_atomic_exchange(&pool->thread[i].asleep, 0, __ATOMIC_SEQ_CST)) pool->release(pool->thread[i].alarm);
}

/* A thread's whole life. It never needs Python's interpreter lock again. */
EXPORTED void serve(struct pool *pool, i64 i) {
    for (;;) {
        finish(pool);
        pool->thread[i].asleep = 1;
        if (pool->busy && __c11_atomic_exchange(&pool->thread[i].asleep, 0, __ATOMIC_SEQ_CST)) continue;
        pool->acquire(pool->thread[i].alarm, -1, 0);
    }
}
