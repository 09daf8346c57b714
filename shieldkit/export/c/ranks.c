/* ---- Whole numbers by branch and bound, and constraints that give way one after another. ---- */

/* The first WHOLES numbers are whole. Each in turn is fixed at its nearest value, and then further
 * out on each side until that does not pay. Where they are FEW, every value is tried. */
static int nearest(solver *s, answer *best)
{
    double x[NUMBERS], centre[NUMBERS] = {0.0}, value[NUMBERS] = {0.0};
    int depth = 0, side[NUMBERS] = {0};
    answer found = {0, {0.0}};
    for (int j = 0; j < NUMBERS; j++) {
        s->low[j] = action_low[number_at[j]], s->high[j] = action_high[number_at[j]];
        x[j] = clip(s->target[j], s->low[j], s->high[j]);
    }
    while (s->budget > 0) {
        int pays = (FEW && depth < WHOLES) || nearest_real(s, x);
        if (pays && found.found && !FEW) pays = further(s->target, found.x, x) < 0.0;
        if (pays && depth < WHOLES) {
            value[depth] = clip(rint(x[depth]), s->low[depth], s->high[depth]);
            s->low[depth] = s->high[depth] = centre[depth] = value[depth];
            side[depth++] = 0;
            continue;
        }
        if (pays) keep(s, x, &found);
        for (; WHOLES && depth; depth--, pays = 1) {
            const int j = depth - 1;
            const double low = action_low[number_at[j]], high = action_high[number_at[j]];
            int goes_on = pays || FEW || !side[j];
            side[j] += !side[j];
            if (side[j] > 0 && !(goes_on && value[j] < high))
                side[j] = -1, value[j] = centre[j], goes_on = 1;
            value[j] += side[j];
            s->low[j] = s->high[j] = value[j];
            if (goes_on && value[j] >= low) break;
            s->low[j] = low, s->high[j] = high;
        }
        if (!depth) break;
    }
    if (WHOLES) s->needed = 0.0; /* a proof holds only in its own branch */
    if (found.found) *best = found;
    return found.found;
}

static double violation_at(solver *s, int k, const answer *point)
{
    verdict found;
    place(s, point->x);
    judge(s->in, s->action, &found);
    return found.violation[k];
}

/* Find the lowest level at which a constraint still leaves an action. A failed projection proves
 * how much higher it must be, and where there is no proof, it is bisected. */
static void lower(solver *s, int k, answer *best)
{
    double low = 0.0, high = violation_at(s, k, best);
    s->raised = k, s->level[k] = 0.0;
    for (int round = 0, proved = 1; round < 48 && high > 0.0; round++) {
        if (nearest(s, best)) {
            high = violation_at(s, k, best);
            if (proved) break;
        } else {
            proved = s->needed > s->level[k] && s->needed < INF;
            const double nudge = 0x1p-50 * (double)((1L << round / 2) - 1); /* past rounding */
            low = proved ? s->needed * (1 + nudge) : s->level[k];
        }
        if (!graded[k] || high - low <= 1e-7 * high) break;
        s->level[k] = proved ? low : high < INF ? (low + high) / 2 : 16 * low + 1;
    }
    s->level[k] = graded[k] || high == 0.0 ? high : INF;
}

/* Set the numbers of `action` to the best at its switches. The first `required` constraints must
 * hold, and the others' violations are minimised in turn. */
static int solve(solver *s, int required, double *action)
{
    answer best;
    copy(action, s->action, ACTED);
    s->raised = 0;
    for (int k = 0; k < SHIELD_CONSTRAINTS; k++) s->level[k] = 0.0;
    if (!nearest(s, &best)) {
        for (int rank = required; rank < SHIELD_CONSTRAINTS; rank++) s->level[ranked[rank]] = INF;
        if (required == SHIELD_CONSTRAINTS || !nearest(s, &best)) return 0;
        for (int rank = required; rank < SHIELD_CONSTRAINTS; rank++) lower(s, ranked[rank], &best);
    }
    for (int j = 0; j < NUMBERS; j++) action[number_at[j]] = best.x[j];
    return 1;
}

/* A proposal that is very far outside the bounds is brought nearer along the same line. */
static void aim(solver *s, const inputs *in)
{
    double shrink = 1.0, near[NUMBERS];
    s->in = in;
    for (int j = 0; j < NUMBERS; j++) {
        const int at = number_at[j];
        s->target[j] = in->proposal[at];
        near[j] = clip(clip(s->target[j], -1e100, 1e100), action_low[at], action_high[at]);
        const double most = (LINEAR ? 1e12 : 1e5) * (typical[j] + fabs(near[j]));
        const double beyond = fabs(s->target[j] - near[j]);
        if (beyond * shrink > most) shrink = most / beyond;
    }
    for (int j = 0; j < NUMBERS && shrink < 1.0; j++)
        s->target[j] = near[j] + shrink * (s->target[j] - near[j]);
}
