/* apex_replay_core/nstep.py in C, term by term, for the actor's kernels and the table's. */
#include "buffers.h"

/* One number for each step of a window, each `stride` bytes after the last. */
typedef struct { const double *first; int64_t stride; } PerStep;

static inline double at_step(PerStep values, int64_t step) {
    return *(const double *)((const char *)values.first + step * values.stride);
}

static inline double n_step_reward(PerStep rewards, PerStep discounts, double gamma, int64_t length) {
    double total = at_step(rewards, 0), discount = 1;
    for (int64_t step = 1; step < length; step++) {
        discount *= gamma * at_step(discounts, step - 1);
        total += discount * at_step(rewards, step);
    }
    return total;
}

static inline double n_step_discount(PerStep discounts, double gamma, int64_t length, int terminated) {
    double discount = 1;
    for (int64_t step = 0; step < length; step++) discount *= gamma * at_step(discounts, step);
    return terminated ? 0 : discount;
}
