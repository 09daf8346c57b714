/* ---- Trying each setting of the switches, and ranking the actions that are found. ---- */

/* An action's keys, in the order in which they count. Lower is better. */
enum {
    KEPT = JUDGED, /* after the violations: a discrete proposal that is among the best stands */
    RISK = KEPT + (MIXED ? 2 : 1),
    CHANGES = KEPT + (MIXED ? 1 : 2),
    TURNED = KEPT + 3 /* how far switches move, which counts after the numbers' distance */
};

typedef struct {
    const inputs *in;
    int required; /* how many of the ranked constraints must hold */
    long budget;
    long ties;    /* how many actions are as good as the best: 0 if there is none yet */
    long wanted;  /* which of them is to be kept */
    double action[ACTED], keys[TURNED + 1];
#if NUMBERS
    solver numbers;
#endif
} choice;

/* Return below 0 if an action beats the best so far, and 0 if they tie. */
static double compare(const choice *c, const double *action, const double *keys)
{
    for (int i = 0; i < TURNED; i++) {
        const double near = i >= KEPT ? 1.0 : NUMBERS ? 1 - 1e-6 : 1 - 1e-12;
        if (keys[i] < c->keys[i] * near) return -1.0;
        if (c->keys[i] < keys[i] * near) return 1.0;
    }
#if NUMBERS
    double x[NUMBERS], y[NUMBERS];
    for (int j = 0; j < NUMBERS; j++) x[j] = c->action[number_at[j]], y[j] = action[number_at[j]];
    const double gap = further(c->numbers.target, x, y);
    if (gap != 0.0) return gap;
#endif
    (void)action;
    return MIXED ? keys[TURNED] - c->keys[TURNED] : 0.0;
}

static void consider(choice *c, const double *action, int changes)
{
    verdict found;
    double keys[TURNED + 1] = {0.0};
    judge(c->in, action, &found);
    c->budget--;
    for (int rank = 0; rank < JUDGED; rank++) {
        const int k = ranked[rank];
        if (rank < SHIELD_CONSTRAINTS) keys[rank] = found.violation[k];
        else if (found.worst[k] > 0.0) keys[rank] = found.violation[rank];
        if (isnan(keys[rank]) || (rank < c->required && keys[rank] > 0.0)) return;
    }
    keys[KEPT] = !MIXED && changes, keys[CHANGES] = changes;
    if (SCORED && c->required == HARD) { /* a fallback asks no scorer */
        for (int k = 0; k < SHIELD_CONSTRAINTS; k++) found.worst[k] = smaller(found.worst[k], 0.0);
        evaluate_risk(c->in->observation, found.worst, action, &keys[RISK]);
        if (isnan(keys[RISK])) return;
    }
    for (int j = 0; j < ACTED; j++)
        if (action_kind[j] == SWITCH) keys[TURNED] += fabs(action[j] - c->in->proposal[j]);
    const double order = c->ties ? compare(c, action, keys) : -1.0;
    if (!(order <= 0.0)) return;
    if (order < 0.0) c->ties = 0;
    if (c->ties++ <= c->wanted) copy(action, c->action, ACTED), copy(keys, c->keys, TURNED + 1);
}

static void try_setting(choice *c, const double *setting, int changes)
{
#if NUMBERS
    for (int ways = 0; ways < WAYS; ways++) {
        double action[ACTED];
        for (int k = 0, rest = ways; k < SHIELD_CONSTRAINTS; rest /= way_count[k++])
            c->numbers.way[k] = rest % way_count[k];
        copy(setting, action, ACTED);
        c->numbers.budget = c->budget;
        const int solved = solve(&c->numbers, c->required, action);
        c->budget = c->numbers.budget;
        if (solved && SETTINGS * WAYS > 1) consider(c, action, changes);
        else if (solved) copy(action, c->action, ACTED), c->ties = 1;
    }
#else
    consider(c, setting, changes);
#endif
}

/* Try the settings that change no switch, then one, and so on, until more cannot do better. */
static void try_all(choice *c, const double *proposed)
{
    c->ties = 0, c->budget = SHIELD_BUDGET;
    for (int level = 0; level <= SWITCHES; level++) {
        double setting[ACTED];
        int changes = 0, perfect = MIXED || !SCORED || !level;
        for (int j = 0; j < ACTED; j++) {
            setting[j] = level && action_kind[j] == SWITCH ? action_low[j] : proposed[j];
            changes += setting[j] != proposed[j];
        }
        for (long count = level ? SETTINGS : 1; count && c->budget > 0; count--) {
            if (changes == level) try_setting(c, setting, changes);
            for (int j = ACTED - 1; j >= 0; j--) {
                if (action_kind[j] != SWITCH) continue;
                changes -= setting[j] != proposed[j];
                setting[j] = setting[j] < action_high[j] ? setting[j] + 1 : action_low[j];
                changes += setting[j] != proposed[j];
                if (setting[j] != action_low[j]) break;
            }
        }
        if (!c->ties || level == SWITCHES) continue;
        for (int rank = 0; rank < SHIELD_CONSTRAINTS; rank++) perfect &= c->keys[rank] == 0.0;
        if (perfect) break;
    }
}

/* Find the best action under which the first `required` constraints hold. Among equally good
 * discrete actions, `luck` in [0, 1) picks one. */
static int choose(const inputs *in, int required, double luck, double *action)
{
    choice c;
    double proposed[ACTED];
    c.in = in, c.required = required, c.wanted = 0;
    for (int i = 0; i <= TURNED; i++) c.keys[i] = 0.0;
#if NUMBERS
    aim(&c.numbers, in);
#endif
    (void)settle(in->proposal, proposed);
    copy(proposed, c.action, ACTED);
    try_all(&c, proposed);
    if (!MIXED && !NUMBERS && (c.wanted = (long)(luck * (double)c.ties))) try_all(&c, proposed);
    (void)settle(c.action, action);
    return c.ties > 0;
}
