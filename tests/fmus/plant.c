/* A first-order plant for FMI 2 and FMI 3, with faults to order. build.py describes its variables. */

typedef __SIZE_TYPE__ size_t;
void *calloc(size_t, size_t);
void free(void *);
void *memcpy(void *, const void *, size_t);

enum { OK, WARNING, DISCARD, ERROR, FATAL };
enum { U, X, GAIN, LIMIT, FAIL_AT, MASS, COST, GEAR, STATUS, FLAW, BRAKE, IS_HIGH, N, LABEL, V = 16, W = 24 };
/* What is wrong with a saved state. */
enum { COMPLETE, LACKS_LAG, LACKS_COUNT, LOAD_FAILS, LOAD_CRASHES };
#define KICK_EVERY 70

typedef struct { double values[32], lag; int count; } State;
typedef void Log2(void *, const char *, int, const char *, const char *, ...);
typedef void Log3(void *, int, const char *, const char *);
typedef struct { State now; int has_ended; Log2 *log2; Log3 *log3; } Plant;

static int reset(Plant *plant) {
    plant->now = (State){.values = {[GAIN] = 1, [LIMIT] = 1e9, [FAIL_AT] = 1e9, [MASS] = 1, [GEAR] = 1, [N] = 2}};
    plant->has_ended = 0;
    return OK;
}

static int step(Plant *plant, double time, double seconds) {
    State *now = &plant->now;
    double *values = now->values;
    if (time >= values[FAIL_AT]) {
        if (plant->log2) plant->log2(0, "plant", ERROR, "", "the solver gave up at %g s", time);
        if (plant->log3) plant->log3(0, ERROR, "", "the solver gave up");
        return values[STATUS];
    }
    double force = values[BRAKE] ? 0 : values[GAIN] * values[GEAR] * values[U];
    now->lag += 0.5 * (force - now->lag);
    values[X] += seconds * (now->lag - 0.25 * values[X]) / values[MASS];
    now->count += 1;
    if (now->count % KICK_EVERY == 0) values[X] += 1;
    values[COST] = -values[X] * values[X];
    values[IS_HIGH] = values[X] > 1;
    for (int i = 0; i < 8; i++) values[W + i] = 2 * values[V + i];
    plant->has_ended = values[X] > values[LIMIT];
    return OK;
}

static int get_state(Plant *plant, State **state) {
    *state = memcpy(calloc(1, sizeof(State)), &plant->now, sizeof(State));
    return OK;
}

static int set_state(Plant *plant, State *state) {
    State before = plant->now;
    int flaw = state->values[FLAW];
    if (flaw == LOAD_FAILS) return ERROR;
    if (flaw == LOAD_CRASHES) __builtin_trap();
    plant->now = *state;
    if (flaw == LACKS_LAG) plant->now.lag = before.lag;
    if (flaw == LACKS_COUNT) plant->now.count = before.count;
    return OK;
}

#define COMMON(fmi, STATE, DESERIALIZE) \
    void fmi##FreeInstance(Plant *plant) { free(plant); } \
    int fmi##Reset(Plant *plant) { return reset(plant); } \
    int fmi##Get##STATE(Plant *plant, State **state) { return get_state(plant, state); } \
    int fmi##Set##STATE(Plant *plant, State *state) { return set_state(plant, state); } \
    int fmi##Free##STATE(Plant *plant, State **state) { free(*state); return OK; } \
    int fmi##Serialized##STATE##Size(Plant *plant, State *state, size_t *size) { *size = sizeof(State); return OK; } \
    int fmi##Serialize##STATE(Plant *plant, State *state, char *out, size_t size) { memcpy(out, state, size); return OK; } \
    int fmi##DESERIALIZE##STATE(Plant *plant, char *in, size_t size, State **state) { \
        *state = memcpy(calloc(1, size), in, size); \
        return OK; \
    } \
    int fmi##SetString(Plant *plant, unsigned *references, size_t count, char **texts) { \
        plant->now.values[GAIN] *= texts[0][0] == '-' ? -1 : 1; \
        return OK; \
    }
COMMON(fmi2, FMUstate, DeSerialize)
COMMON(fmi3, FMUState, Deserialize)

/* In FMI 3, V and W are arrays of N entries. */
#define ACCESS(fmi, Name, type, HAS_ARRAYS) \
    int fmi##Get##Name(Plant *plant, unsigned *references, size_t count, type *out) { \
        for (size_t i = 0; i < count; i++) \
            for (int k = 0; k < (HAS_ARRAYS && references[i] >= V ? plant->now.values[N] : 1); k++) \
                *out++ = plant->now.values[references[i] + k]; \
        return OK; \
    } \
    int fmi##Set##Name(Plant *plant, unsigned *references, size_t count, type *in) { \
        for (size_t i = 0; i < count; i++) \
            for (int k = 0; k < (HAS_ARRAYS && references[i] >= V ? plant->now.values[N] : 1); k++) \
                plant->now.values[references[i] + k] = *in++; \
        return OK; \
    }
ACCESS(fmi2, Real, double, 0)
ACCESS(fmi2, Integer, int, 0)
ACCESS(fmi2, Boolean, int, 0)
ACCESS(fmi3, Float64, double, 1)
ACCESS(fmi3, Int32, int, 1)
ACCESS(fmi3, UInt64, unsigned long long, 1)
ACCESS(fmi3, Boolean, _Bool, 1)

Plant *fmi2Instantiate(char *name, int kind, char *guid, char *resources, Log2 **callbacks) {
    Plant *plant = calloc(1, sizeof(Plant));
    plant->log2 = callbacks[0];
    reset(plant);
    return plant;
}

int fmi2DoStep(Plant *plant, double time, double seconds) {
    int status = step(plant, time, seconds);
    return plant->has_ended ? DISCARD : status;
}

int fmi2GetBooleanStatus(Plant *plant, int kind, int *value) {
    *value = plant->has_ended;
    return OK;
}

Plant *fmi3InstantiateCoSimulation(char *name, char *token, char *resources, _Bool visible, _Bool logs,
        _Bool events, _Bool early, unsigned *wanted, size_t count, void *environment, Log3 *log) {
    Plant *plant = calloc(1, sizeof(Plant));
    plant->log3 = log;
    reset(plant);
    return plant;
}

int fmi3DoStep(Plant *plant, double time, double seconds, _Bool no_return, _Bool *event, _Bool *has_ended) {
    int status = step(plant, time, seconds);
    *has_ended = plant->has_ended;
    return status;
}
