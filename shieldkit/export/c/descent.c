/* ---- The nearest numbers that the constraints admit, at one setting of the switches. ----
 *
 * Linear costs need one projection. Curved ones are linearised again and again, and where that
 * fails, a search sets out from other points. That may end at a local best.
 */

typedef struct {
    int found;
    double x[NUMBERS];
} answer;

static void place(solver *s, const double *x)
{
    for (int j = 0; j < NUMBERS; j++) s->action[number_at[j]] = x[j];
    s->budget--;
}

static void linearise(solver *s, const double *x)
{
    place(s, x);
    copy(x, s->at, NUMBERS);
    evaluate_slopes(s->in->observation, s->in->memory, s->action, s->linear);
}

/* Forget the margins and the curvature. */
static void begin(solver *s, const double *x)
{
    for (int row = 0; row < ROWS; row++) s->margin[row] = 0.0;
    for (int j = 0; j < NUMBERS; j++) copy(inverse_metric + j * NUMBERS, s->inverse[j], NUMBERS);
    s->demand = 1.0, s->mending = 0;
    linearise(s, x);
}

static void take(const solver *s, const double *step, double *x)
{
    for (int j = 0; j < NUMBERS; j++)
        x[j] = step[j] >= s->high[j] - s->at[j]  ? s->high[j]
               : step[j] <= s->low[j] - s->at[j] ? s->low[j]
                                                 : clip(s->at[j] + step[j], s->low[j], s->high[j]);
}

/* How much further y is from the target than x, squared. A huge target cannot round that away. */
static double further(const double *target, const double *x, const double *y)
{
    double move[NUMBERS], total = 0.0;
    for (int j = 0; j < NUMBERS; j++) move[j] = y[j] - x[j];
    for (int j = 0; j < NUMBERS; j++)
        total += inner(metric + j * NUMBERS, move) * ((x[j] - target[j]) + (y[j] - target[j]));
    return total;
}

static void keep(const solver *s, const double *x, answer *best)
{
    if (best->found && !(further(s->target, best->x, x) < 0.0)) return;
    copy(x, best->x, NUMBERS);
    best->found = 1;
}

/* Cast the real numbers, and return whether each constraint is within its level there. A
 * projection meets a level above 0 but for rounding, which is let pass. */
static int admits(solver *s, double *x)
{
    verdict found;
    for (int j = 0; j < NUMBERS; j++)
        if (action_kind[number_at[j]] == SINGLE) x[j] = single(x[j]);
    place(s, x);
    judge(s->in, s->action, &found);
    for (int k = 0; k < SHIELD_CONSTRAINTS; k++) {
        const double allowed = LINEAR && s->level[k] > 0.0 ? INF : s->level[k] * (1 + 1e-6);
        if (!(found.violation[k] <= allowed)) return 0;
    }
    return 1;
}

/* Move a point that is nearly admitted until it is, by a growing margin on the rows that fail. */
static int mend(solver *s, double *x)
{
    double first[NUMBERS];
    copy(x, first, NUMBERS);
    s->demand = 1.0, s->mending = 1;
    for (int round = 0; round < 16 && s->budget > 0; round++) {
        double step[NUMBERS] = {0.0};
        int failing = 0;
        if (admits(s, x)) return 1;
        linearise(s, x);
        for (int row = 0; row < ROWS; row++) {
            if (!(s->linear[row] > 0.0) || s->level[row_owner[row]] > 0.0) continue;
            double rounding = round ? s->linear[row] * (LINEAR ? 0.5 : 1e-3) : 0.0;
            for (int j = 0; j < NUMBERS; j++) {
                const int coarse = action_kind[number_at[j]] == SINGLE;
                int exponent;
                (void)frexp(x[j] != 0.0 ? x[j] : 1e-20 * typical[j], &exponent);
                if (coarse || round) /* half the way to the next number of its type */
                    rounding += fabs(slope(s, row)[j]) * ldexp(0.5, exponent - (coarse ? 24 : 53));
            }
            s->margin[row] = 4 * s->margin[row] + rounding;
            failing = 1;
        }
        /* A cost may have a reserve that its rows do not show. */
        for (int row = 0; row < ROWS && !failing && !LINEAR; row++)
            s->margin[row] = 16 * s->margin[row] + 1e-14 * largest(slope(s, row));
        if (!project(s, step) || (!failing && largest(step) == 0.0 && round > 3)) break;
        take(s, step, x);
    }
    /* Where the limits leave no room for a margin, what they do leave is often a round number. */
    const double size = largest(first) + 1e-200;
    const double grain = ldexp(0x1p-36, ilogb(size < INF ? size : 1));
    for (int j = 0; j < NUMBERS; j++)
        x[j] = clip(rint(first[j] / grain) * grain, s->low[j], s->high[j]);
    s->needed = 0.0;
    return admits(s, x);
}

/* The furthest that `at` is past any limit, each by its weight. With `weigh`, by its slope. */
static double infeasibility(solver *s, double *weights, int weigh)
{
    double worst = 0.0, none[NUMBERS] = {0.0}, normal[NUMBERS];
    s->demand = 1.0;
    for (int limit = 0; limit < FIRST_BOUND; limit++) {
        const double excess = -read_limit(s, limit, none, normal);
        if (weigh) weights[limit] = largest(normal) > 0.0 ? 1.0 / largest(normal) : 0.0;
        if (limit < ROWS && isnan(s->linear[limit])) return INF;
        if (excess > 0.0 && weights[limit] > 0.0) worst = larger(worst, excess * weights[limit]);
    }
    return worst;
}

/* Learn curvature from a step, and the change in the Lagrangian's slope, by inverse BFGS. */
static void learn(solver *s, double *moved)
{
    double change[NUMBERS], normal[NUMBERS], expected[NUMBERS], none[NUMBERS] = {0.0};
    for (int j = 0; j < NUMBERS; j++) change[j] = inner(metric + j * NUMBERS, moved);
    for (const slot *own = s->slots; own < s->slots + s->active; own++) {
        (void)read_limit(s, own->limit, none, normal);
        if (largest(normal) == 0.0) continue;
        add(change, own->dual * own->scale, normal);
        add(change, -own->dual, own->normal);
    }
    apply_inverse(s, change, expected);
    const double foreseen = inner(change, expected);
    const double seen = inner(change, moved);
    if (!(seen > 0.0 && foreseen > 0.0 && foreseen < INF)) return;
    if (seen < 1e-9 * foreseen) return; /* a kink, and no curve */
    for (int i = 0; i < NUMBERS; i++)
        for (int j = 0; j < NUMBERS; j++)
            s->inverse[i][j] += ((1 + foreseen / seen) * moved[i] * moved[j] -
                                 moved[i] * expected[j] - expected[i] * moved[j]) / seen;
}

/* Sequential quadratic programming, with a line search. Return whether it converged. */
static int descend(solver *s, double *x)
{
    double weights[FIRST_BOUND], penalty = 0.0;
    begin(s, x);
    for (int round = 0; round < 40 && s->budget > 0; round++) {
        double pull[NUMBERS], step[NUMBERS], trial[NUMBERS], size = 0.0, duals = 0.0;
        const double before = infeasibility(s, weights, 1);
        for (int i = 0; i < NUMBERS; i++) step[i] = s->target[i] - x[i];
        for (int i = 0; i < NUMBERS; i++) pull[i] = inner(metric + i * NUMBERS, step);
        for (;; s->demand /= 4) { /* where the tangents leave no room, ask for less */
            apply_inverse(s, pull, step);
            if (project(s, step)) break;
            if (s->demand < 1e-3) return 0;
        }
        for (int j = 0; j < NUMBERS; j++)
            size = larger(size, fabs(step[j]) / (typical[j] + fabs(x[j])));
        if (size < 1e-8) {
            take(s, step, x);
            return s->demand == 1.0;
        }
        for (int i = 0; i < s->active; i++) duals += s->slots[i].dual;
        penalty = larger(2 * duals, penalty / 2 + duals);
        take(s, step, trial);
        for (int halvings = 0;; halvings++) {
            linearise(s, trial);
            const double gain = penalty * (before - infeasibility(s, weights, 0));
            if (further(s->target, x, trial) / 2 < gain || size < 1e-5) break;
            if (halvings == 10) return 0;
            for (int j = 0; j < NUMBERS; j++) trial[j] = (x[j] + trial[j]) / 2;
        }
        for (int j = 0; j < NUMBERS; j++) step[j] = trial[j] - x[j], x[j] = trial[j];
        learn(s, step);
    }
    return 0;
}

/* Descend from a point, and keep where that ends if it can be mended. Return if it converged. */
static int improve(solver *s, double *x, answer *best)
{
    const int converged = descend(s, x);
    if (!mend(s, x)) return 0;
    keep(s, x, best);
    return converged;
}

/* Move an admitted point toward a goal for as long as it is admitted: all of it, or one number. */
static void bisect(solver *s, double *x, const double *goal, int only)
{
    double outside[NUMBERS], middle[NUMBERS];
    for (int j = 0; j < NUMBERS; j++)
        middle[j] = outside[j] = only < 0 || j == only ? goal[j] : x[j];
    for (int round = 0; round < 36 && s->budget > 0; round++) {
        const int admitted = admits(s, middle);
        copy(middle, admitted ? x : outside, NUMBERS);
        if (admitted && !round) break;
        for (int j = 0; j < NUMBERS; j++) middle[j] = x[j] + (outside[j] - x[j]) / 2;
    }
}

/* Other points to set out from: the constraints' own safe actions, the action nearest to zero,
 * the ends of each axis, and then scattered ones. */
enum { FIRST_END = REFUGES + 1, STARTS = FIRST_END + 2 * NUMBERS, SAMPLES = STARTS + 64 * NUMBERS };

static void start(const solver *s, int which, double *x)
{
    double refuges[REFUGES * ACTED + 1] = {0.0};
    if (which < REFUGES) evaluate_refuges(s->in->observation, s->in->memory, refuges);
    for (int j = 0; j < NUMBERS; j++) {
        const double near = clip(s->target[j], s->low[j], s->high[j]);
        const double reach = s->high[j] - s->low[j] < 1e7 ? INF : 2 * (fabs(near) + typical[j]);
        const double low = larger(s->low[j], near - reach);
        const double high = smaller(s->high[j], near + reach);
        double value = 0.0;
        if (which < REFUGES) value = refuges[which * ACTED + number_at[j]];
        else if (which >= STARTS)
            value = low + (high - low) * draw((uint64_t)(which * NUMBERS + j));
        else if (which >= FIRST_END)
            value = (which - FIRST_END) / 2 != j ? near : which % 2 ? low : high;
        x[j] = clip(isnan(value) ? 0.0 : value, s->low[j], s->high[j]);
    }
}

static void search(solver *s, const double *goal, answer *best)
{
    double x[NUMBERS];
    for (int which = 0, left = 4; which < SAMPLES && left && s->budget > 0; which++) {
        start(s, which, x);
        if (!admits(s, x)) continue;
        bisect(s, x, goal, -1);
        keep(s, x, best);
        left--;
    }
    for (int which = 0; which < STARTS && !best->found; which++) {
        start(s, which, x);
        (void)improve(s, x, best);
    }
    if (!best->found) return;
    copy(best->x, x, NUMBERS);
    if (improve(s, x, best)) return;
    for (int only = -1; only < NUMBERS; only++) { /* slide along what has no slope to follow */
        double slid[NUMBERS];
        copy(best->x, slid, NUMBERS);
        bisect(s, slid, only < 0 ? x : goal, only);
        keep(s, slid, best);
    }
}

/* Find the nearest admitted point, counting whole numbers that are not yet fixed as real. */
static int nearest_real(solver *s, double *x)
{
    answer best = {0, {0.0}};
    double step[NUMBERS];
    int fixed = 1;
    s->needed = 0.0;
    if (s->budget <= 0) return 0;
    for (int j = 0; j < NUMBERS; j++) {
        x[j] = clip(LINEAR ? 0.0 : s->target[j], s->low[j], s->high[j]);
        step[j] = s->target[j] - x[j];
        fixed &= s->low[j] == s->high[j];
    }
    if (!LINEAR && fixed) return admits(s, x);
    if (!LINEAR && !WEIGHTED && admits(s, x)) return 1;
    if (LINEAR) {
        begin(s, x);
        if (!project(s, step)) return 0;
        take(s, step, x);
        return mend(s, x);
    }
    if (!improve(s, x, &best)) {
        double none[NUMBERS] = {0.0};
        s->demand = 0.0, s->mending = 1; /* so only the linear rows can leave no room */
        for (int row = 0; row < ROWS; row++) s->margin[row] = 0.0;
        if (best.found || project(s, none) || s->needed == 0.0) search(s, x, &best);
    }
    s->needed = 0.0;
    copy(best.x, x, NUMBERS);
    return best.found;
}
