/* What the two halves of the fast path share: arguments.c reads a step, and add.c logs it. */
#include "steps.h"

enum { NO_AUTORESET, NEXT_STEP, SAME_STEP, DISABLED };
enum { TRUSTED, DECLARED, UNTRUSTED };
enum { NO_STEP = -1, MAX_CARRIED = 4, STACK_VALUES = 32, AHEAD = 16 };
/* The entries of StepLog's counts. */
enum { STEPS, OBSERVATIONS, FRESH, LONGEST, COUNTS };
/* StepLog.tables(), then Autoreset.flags, and then the cells of a Permit. */
enum { TABLE_STEPS, TABLE_OBS, LAST_STEP, LAST_OBS, TIME, FRESH_OF, TABLE_COUNTS, HAS_ENDED, HAS_ROW,
       PERMIT, BUFFERS };
enum { PERMITTED_THREAD, PERMITTED_STEPS, PERMIT_CELLS };
/* fast_path.ARGUMENTS */
enum { OBS, ACTION, REWARD, NEXT_OBS, TERMINATED, TRUNCATED, Q_VALUES, NEXT_Q_VALUES, PRIORITY,
       DISCOUNT, EXTRAS, STATE, INFO, ARGUMENTS };
/* fast_path.INFO_KEYS. The names of an episode's last observation follow. */
enum { ENV_ID, ENV_ID_MASK, TIMED_OUT, FIRST_FINAL_NAME };

typedef struct { int argument; Nest nest; Py_buffer table; } Carried;

typedef struct {
    Py_buffer buffers[BUFFERS];
    Nest obs;
    Carried carried[MAX_CARRIED]; /* the action is the first */
    int carried_count, takes[ARGUMENTS]; /* if it takes REWARD, that is the last, in float64 */
    Reader reader; /* with no values */
    PyObject *info_keys, *last_next_obs; /* the second is a list of one */
    int64_t envs, most_values, obs_row_bytes;
    long long mode, is_vector, trust, obs_rows, max_env_steps; /* obs_rows as in StepLog */
    double reward_limit, priority_limit;
} Log;

/* A step's arguments, once read. Those that were not given are NULL. */
typedef struct {
    int64_t rows, q_width, next_q_width;
    const Value *env_ids, *obs, *next_obs, *carried[MAX_CARRIED];
    const Value *reward, *terminated, *truncated, *q_values, *next_q_values, *priority, *discount;
    uint8_t *final_obs; /* in same_step mode, the last observation of each row that ends */
} Given;

/* Fills in `given`, and counts its rows that end an episode. False if the step needs the Python path.
 * It may run Python code. The caller releases the reader's values and frees given->final_obs. */
int read_arguments(const Log *log, Reader *reader, PyObject *const *args, Given *given,
                   int64_t *endings);
