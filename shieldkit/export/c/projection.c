/* ---- The nearest point under linear limits, by Goldfarb and Idnani's dual active-set method. ----
 *
 * The action's numbers move from `at` by a step. Its limits are numbered: each row of the
 * linearised costs, each constraint's violation, and each number's upper and lower bound.
 * Tolerances are relative to the terms that were summed, so scaling a constraint changes nothing.
 */

enum {
    FIRST_SUM = ROWS,
    FIRST_BOUND = ROWS + SHIELD_CONSTRAINTS,
    LIMITS = FIRST_BOUND + 2 * NUMBERS
};

typedef struct {
    int limit;
    double normal[NUMBERS], bound, scale; /* normal . step <= bound: the limit times scale */
    double basis[NUMBERS], direction[NUMBERS], square; /* its part across the earlier slots */
    double along[NUMBERS + 1];                         /* and how much it has of each of them */
    double dual;
} slot;

typedef struct {
    const inputs *in;
    long budget;
    double action[ACTED]; /* its switches are given, and its numbers are those last tried */
    double target[NUMBERS], low[NUMBERS], high[NUMBERS];
    double level[SHIELD_CONSTRAINTS]; /* the violation that each may have: 0, more, or INF */
    int way[SHIELD_CONSTRAINTS];      /* which of its ways of being safe is tried */
    double at[NUMBERS], linear[ROWS * (1 + NUMBERS) + 1]; /* the rows' costs there, then slopes */
    double margin[ROWS + 1];          /* how far inside each row is to be */
    double demand;                    /* the share of a curved row's excess that is to go */
    int mending;                      /* only the limits that allow no violation count */
    double inverse[NUMBERS][NUMBERS]; /* of the metric, with any curvature that was learnt */
    slot slots[NUMBERS + 1];
    int active;
    int raised;    /* the constraint whose level is being sought */
    double needed; /* after a failure, a level below which that one is proved to fail, or INF */
} solver;

static double inner(const double *x, const double *y)
{
    return dot(x, y, NUMBERS);
}

static double largest(const double *x)
{
    double size = 0.0;
    for (int j = 0; j < NUMBERS; j++) size = larger(size, fabs(x[j]));
    return size;
}

static void add(double *x, double factor, const double *y)
{
    for (int j = 0; j < NUMBERS; j++) x[j] += factor * y[j];
}

static void apply_inverse(const solver *s, const double *x, double *product)
{
    for (int j = 0; j < NUMBERS; j++) product[j] = inner(s->inverse[j], x);
}

static const double *slope(const solver *s, int row)
{
    return s->linear + ROWS + row * NUMBERS;
}

static int in_play(const solver *s, int row)
{
    return row_way[row] == s->way[row_owner[row]];
}

/* A violation is the largest sum of any of the costs, so the positive ones make its limit. */
static double sum_limit(const solver *s, int k, const double *step, double *normal)
{
    double total = 0.0, highest = 0.0;
    int piece = -1;
    for (int row = first_row[k]; row < first_row[k + 1]; row++) {
        const double cost = s->linear[row] + inner(slope(s, row), step);
        if (in_play(s, row) && cost > highest) highest = cost, piece = row;
        if (row_ends_cost[row] && piece >= 0) {
            add(normal, 1.0, slope(s, piece));
            total += s->linear[piece];
            highest = 0.0, piece = -1;
        }
    }
    total -= s->level[k];
    return total > 0.0 ? -total * s->demand : -total;
}

/* Write a limit's normal, and return its bound, which is INF if the limit is off. */
static double read_limit(const solver *s, int limit, const double *step, double *normal)
{
    for (int j = 0; j < NUMBERS; j++) normal[j] = 0.0;
    if (limit >= FIRST_BOUND) {
        const int j = (limit - FIRST_BOUND) / 2, upper = (limit - FIRST_BOUND) % 2;
        normal[j] = upper ? 1.0 : -1.0;
        return upper ? s->high[j] - s->at[j] : s->at[j] - s->low[j];
    }
    if (limit >= FIRST_SUM) {
        const double level = s->level[limit - FIRST_SUM];
        if (s->mending || level == 0.0 || level == INF) return INF;
        return sum_limit(s, limit - FIRST_SUM, step, normal);
    }
    if (s->level[row_owner[limit]] != 0.0 || !in_play(s, limit)) return INF;
    if (s->demand == 0.0 && !row_linear[limit]) return INF; /* a tangent proves nothing */
    const double cost = s->linear[limit] + s->margin[limit], steepest = largest(slope(s, limit));
    if (!(steepest < INF) || isnan(cost) || (steepest == 0.0 && !row_linear[limit])) return INF;
    copy(slope(s, limit), normal, NUMBERS);
    return cost > 0.0 && !row_linear[limit] ? -cost * s->demand : -cost;
}

static int owner(int limit)
{
    return limit < FIRST_SUM ? row_owner[limit] : limit < FIRST_BOUND ? limit - FIRST_SUM : -1;
}

/* Put the limit that the step is furthest past in the next slot. Return 0 if there is none. */
static int enter(solver *s, const double *step, double excused)
{
    slot *next = &s->slots[s->active];
    double furthest = excused, normal[NUMBERS];
    for (int limit = 0; limit < LIMITS; limit++) {
        const double bound = read_limit(s, limit, step, normal);
        const double excess = inner(normal, step) - bound;
        if (!(excess > 0.0)) continue;
        double terms = 0.0, steepest = largest(normal);
        for (int j = 0; j < NUMBERS; j++) terms += fabs(normal[j] * step[j]);
        if (excess <= 8 * DBL_EPSILON * terms || !(excess > furthest * steepest)) continue;
        furthest = steepest > 0.0 ? excess / steepest : INF;
        steepest = steepest > 0.0 ? steepest : 1.0;
        next->limit = limit, next->bound = bound / steepest, next->scale = 1.0 / steepest;
        for (int j = 0; j < NUMBERS; j++) next->normal[j] = normal[j] / steepest;
        if (furthest == INF) break;
    }
    next->dual = 0.0;
    return furthest > excused;
}

/* Gram-Schmidt in the inverse metric, twice over, since once loses digits. */
static void orthogonalise(solver *s, int k)
{
    slot *own = &s->slots[k];
    copy(own->normal, own->basis, NUMBERS);
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < k; i++) {
            const double part = inner(own->basis, s->slots[i].direction) / s->slots[i].square;
            own->along[i] = pass ? own->along[i] + part : part;
            add(own->basis, -part, s->slots[i].basis);
        }
    apply_inverse(s, own->basis, own->direction);
    own->square = inner(own->basis, own->direction);
}

/* Put the step back on the active limits. Each pass regains 16 of the digits that a far target
 * costs, and a limit on one number alone is then met exactly. */
static void meet(const solver *s, double *step, double reach)
{
    for (int pass = 0; pass < 24; pass++) {
        for (const slot *own = s->slots; own < s->slots + s->active; own++)
            add(step, (own->bound - inner(own->normal, step)) / own->square, own->direction);
        if (!(16 * largest(step) < reach)) break;
        reach = largest(step);
    }
    for (const slot *own = s->slots; own < s->slots + s->active; own++) {
        int count = 0, only = 0;
        for (int j = 0; j < NUMBERS; j++)
            if (own->normal[j] != 0.0) count++, only = j;
        if (count == 1) step[only] = own->bound * own->normal[only];
    }
}

/* Replace a step by the nearest that is within the limits. Return 0 if none is found. */
static int project(solver *s, double *step)
{
    double excused = 0.0, share[NUMBERS + 1];
    int entering = 0;
    s->active = 0, s->needed = 0.0;
    for (int round = 0; round < 8 * LIMITS + 32; round++) {
        if (!entering && !enter(s, step, excused)) return isfinite(largest(step));
        slot *next = &s->slots[s->active];
        const double excess = inner(next->normal, step) - next->bound, reach = largest(step);
        double spread = 1.0, length = INF, whole[NUMBERS];
        int leaving = -1;

        /* Its normal is a mix of the active ones, by `share`, and a part that none of them has. */
        orthogonalise(s, s->active);
        for (int i = s->active - 1; i >= 0; i--) {
            share[i] = next->along[i];
            for (int k = i + 1; k < s->active; k++) share[i] -= s->slots[k].along[i] * share[k];
            spread += fabs(share[i]);
        }
        const double noise = 64 * DBL_EPSILON * spread;
        apply_inverse(s, next->normal, whole);
        const int moves =
            s->active < NUMBERS && next->square > noise * noise * inner(next->normal, whole);
        if (!moves && next->dual == 0.0 && s->active && excess <= noise * reach) {
            excused = 2 * larger(excess, excused), entering = 0; /* rounding at a crowded corner */
            continue;
        }
        for (int i = 0; i < s->active; i++)
            if (share[i] > (moves ? 0.0 : noise) && s->slots[i].dual / share[i] < length)
                length = s->slots[i].dual / share[i], leaving = i;

        if (!moves && leaving < 0) {
            /* The shares add the limits up to 0 <= -excess, which only a higher level can mend. */
            double weight = owner(next->limit) == s->raised ? next->scale : 0.0;
            for (int i = 0; i < s->active; i++)
                if (owner(s->slots[i].limit) == s->raised && share[i] < -noise)
                    weight -= share[i] * s->slots[i].scale;
            s->needed = weight > 0.0 ? s->level[s->raised] + excess / weight : INF;
            return 0;
        }
        if (moves && !(excess / next->square > length))
            length = excess / next->square, leaving = -1;
        length = larger(length, 0.0);
        for (int i = 0; i < s->active; i++) s->slots[i].dual -= length * share[i];
        next->dual += length;
        if (moves) add(step, -length, next->direction);
        if ((entering = leaving >= 0)) {
            for (int i = leaving; i < s->active; i++) s->slots[i] = s->slots[i + 1];
            s->active--;
            for (int i = leaving; i < s->active; i++) orthogonalise(s, i);
        } else {
            s->active++;
            meet(s, step, reach);
        }
    }
    return 0;
}
