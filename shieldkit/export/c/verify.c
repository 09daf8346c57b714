/* ---- Verification. Only `verify` can call an action safe, and a search only proposes. ---- */

typedef struct {
    const double *observation, *memory, *proposal;
} inputs;

/* After the constraints come their tie-breaks, which only rank actions that break them. */
typedef struct {
    double worst[JUDGED];
    double violation[JUDGED]; /* the sum of the positive costs, or 1 for a rule that says no */
} verdict;

static void copy(const double *from, double *to, int count)
{
    for (int i = 0; i < count; i++) to[i] = from[i];
}

static double clip(double x, double low, double high)
{
    return x < low ? low : x > high ? high : x;
}

/* Cast a finite action as it would be executed. Return whether it was in the space. */
static int settle(const double *offered, double *action)
{
    int inside = 1;
    for (int j = 0; j < ACTED; j++) {
        const double x = offered[j], clipped = clip(x, action_low[j], action_high[j]);
        if (action_kind[j] == REAL) {
            action[j] = clipped;
            inside &= clipped == x;
        } else if (action_kind[j] == SINGLE) {
            action[j] = single(clipped);
            inside &= single(x) == action[j];
        } else {
            action[j] = rint(clipped) + 0.0;
            inside &= action[j] == x;
        }
    }
    return inside;
}

static void judge(const inputs *in, const double *action, verdict *found)
{
    double costs[COSTS];
    evaluate(in->observation, in->memory, action, costs);
    for (int k = 0; k < JUDGED; k++) {
        double worst = -INF, sum = 0.0;
        for (int i = first_cost[k]; i < first_cost[k + 1]; i++) {
            worst = larger(worst, costs[i]);
            sum += larger(costs[i], 0.0);
        }
        found->worst[k] = worst;
        found->violation[k] = graded[k] || !(sum > 0.0) ? sum : 1.0;
    }
}

/* Judge an action that is in the space. Safe means that cost <= 0 is true, so NaN is unsafe. */
static int verify(const inputs *in, const double *action, verdict *found)
{
    int status = SHIELD_CORRECTED;
    judge(in, action, found);
    for (int rank = 0; rank < SHIELD_CONSTRAINTS; rank++) {
        const double worst = found->worst[ranked[rank]];
        if (worst <= 0.0) continue;
        if (rank < HARD || isnan(worst)) return SHIELD_REFUSED;
        status = SHIELD_RELAXED;
    }
    return status;
}

/* A number in [0, 1) that depends on the count alone, as the Python shield's draw does. */
static double draw(uint64_t count)
{
    return (double)(scramble(SEED, count) >> 11) * 0x1p-53;
}
