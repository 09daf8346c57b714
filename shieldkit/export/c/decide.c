/* ---- One decision: validate, verify, correct, verify, fall back, commit. ---- */

/* Parts of -ffast-math, such as clang's -fno-honor-nans, set no macro. They fold these away. */
static int miscompiled(void)
{
    const volatile double unknown = UNKNOWN, infinite = INF, huge = 0x1p53, tenth = 0.1;
    const double x = unknown, y = infinite, z = huge, small = tenth, sum = z + small;
    return !isnan(x) || isfinite(y) || sum - z != 0.0 || single(small) == small;
}

/* A table may be read only at an observation that has no fault. */
static int observation_fault(const double *observation)
{
    int fault = SHIELD_NO_FAULT;
    for (int i = 0; i < OBSERVED; i++) {
        const double x = observation[i], low = observation_low[i], high = observation_high[i];
        if (isnan(x)) fault = SHIELD_NOT_A_NUMBER;
        else if (low > -INF && clip(rint(x), low, high) != x) return SHIELD_INVALID_INPUT;
    }
    return fault;
}

static int action_fault(const double *action)
{
    int fault = SHIELD_NO_FAULT;
    for (int j = 0; j < ACTED; j++) {
        const double x = action[j];
        if (!isfinite(x)) fault = SHIELD_NOT_A_NUMBER;
        else if (action_kind[j] == SWITCH && clip(rint(x), action_low[j], action_high[j]) != x)
            return SHIELD_INVALID_INPUT;
    }
    return fault;
}

/* Hold an observation against what the models made of the last step. */
static void observe(shield_state *state, const double *observation)
{
    if (state->awaiting && state->wrong_model < 0)
        state->wrong_model = contradicted(state->last, observation);
    state->awaiting = 0;
}

static void commit(shield_state *state, const double *observation, const double *action, int seen)
{
    double following[STATES + 1] = {0.0};
    if ((state->awaiting = WATCHED && seen)) {
        copy(observation, state->last, OBSERVED);
        copy(action, state->last + OBSERVED, ACTED);
        copy(state->memory, state->last + OBSERVED + ACTED, RECALLED);
    }
    evaluate_following(observation, state->memory, action, following);
    copy(following, state->memory, STATES);
    slide_windows(state->windows, state->memory);
    state->steps++;
}

/* Return the status of a verified action, or SHIELD_REFUSED with the fault in the state. */
static int decide(shield_state *state, const inputs *in, double *action, verdict *found)
{
    state->out_of_bounds = !settle(in->proposal, action);
    int status = verify(in, action, found);
    for (int k = 0; k < SHIELD_CONSTRAINTS; k++) {
        state->costs[k] = found->worst[k];
        state->blocked[k] = !(found->worst[k] <= 0.0);
        if (isnan(found->worst[k])) state->fault = SHIELD_NOT_A_NUMBER;
    }
    if (state->fault) return SHIELD_REFUSED;
    if (status == SHIELD_CORRECTED && !state->out_of_bounds) return SHIELD_PASSED;
    const int offered = choose(in, HARD, draw(state->steps), action) && !action_fault(action);
    status = offered ? verify(in, action, found) : SHIELD_REFUSED;
    if (status == SHIELD_REFUSED) state->fault = SHIELD_NO_SAFE_ACTION;
    return status;
}

/* The fallback is not verified. It is checked only to be finite and in the space. */
static int fall_back(const inputs *given, int seen, double *action)
{
    double offered[ACTED];
    if (FALLBACK == DECLARED) {
        evaluate_fallback(given->observation, offered);
        return !action_fault(offered) && settle(offered, action);
    }
    const inputs in = {given->observation, given->memory, offered};
    const int finite = !action_fault(given->proposal);
    for (int j = 0; j < ACTED; j++)
        offered[j] = finite ? given->proposal[j] : clip(0.0, action_low[j], action_high[j]);
    return FALLBACK == LEAST_UNSAFE && (seen || !TABLED) && choose(&in, 0, 0.0, action) &&
           !action_fault(action);
}

static void clear_report(shield_state *state)
{
    state->fault = SHIELD_NO_FAULT, state->out_of_bounds = 0;
    for (int k = 0; k < SHIELD_CONSTRAINTS; k++)
        state->blocked[k] = 0, state->costs[k] = UNKNOWN, state->broken[k] = 0.0;
}

int shield_filter(shield_state *state, const double *observation, const double *proposal,
                  double *action)
{
    const inputs in = {observation, state->memory, proposal};
    const int unseen = observation_fault(observation), unusable = action_fault(proposal);
    double chosen[ACTED];
    verdict found;
    int status = SHIELD_REFUSED;

    clear_report(state);
    if (state->mark != SHIELD_MARK) state->fault = SHIELD_NOT_RESET;
    if (miscompiled()) state->fault = SHIELD_MISCOMPILED;
    if (state->fault) return SHIELD_REFUSED;
    state->fault = unseen > unusable ? unseen : unusable;
    if (unseen) state->awaiting = 0;
    observe(state, observation);
    if (state->fault == SHIELD_INVALID_INPUT) return SHIELD_REFUSED;
    if (state->wrong_model >= 0) state->fault = SHIELD_WRONG_MODEL;
    if (!state->fault) status = decide(state, &in, chosen, &found);
    if (status == SHIELD_REFUSED) {
        if (!fall_back(&in, !unseen, chosen)) return SHIELD_REFUSED;
        status = SHIELD_FALLBACK;
        if (!unseen) judge(&in, chosen, &found);
    }
    for (int k = 0; k < SHIELD_CONSTRAINTS; k++)
        state->broken[k] = unseen ? UNKNOWN : found.violation[k];
    commit(state, observation, chosen, !unseen);
    copy(chosen, action, ACTED);
    return status;
}

int shield_override(shield_state *state, const double *observation, const double *action)
{
    const int unseen = observation_fault(observation);
    double executed[ACTED];
    if (state->mark != SHIELD_MARK || unseen == SHIELD_INVALID_INPUT) return 0;
    if (action_fault(action) || !settle(action, executed)) return 0;
    if (!unseen) observe(state, observation);
    commit(state, observation, executed, !unseen);
    return 1;
}

static void begin_episode(shield_state *state, int kept)
{
    clear_report(state);
    state->mark = SHIELD_MARK, state->wrong_model = -1, state->awaiting = 0;
    copy(initial_memory, state->memory, MEMORY - kept);
    for (long i = 0; i < (long)(sizeof state->windows / sizeof(double)); i++)
        state->windows[i] = 0.0;
    for (int i = 0; i < (int)(sizeof state->last / sizeof(double)); i++) state->last[i] = 0.0;
}

void shield_reset(shield_state *state)
{
    state->memory[0] = 0.0, state->steps = 0;
    begin_episode(state, 0);
}

void shield_restart(shield_state *state)
{
    if (state->mark == SHIELD_MARK) begin_episode(state, PARAMETERS);
    else shield_reset(state);
}

int shield_set_parameter(shield_state *state, const char *name, const double *values, int count)
{
    const char *known;
    int place, size;
    if (state->mark != SHIELD_MARK) return 0;
    for (int which = 0; (known = parameter(which, &place, &size)); which++) {
        int same = 0;
        while (known[same] && known[same] == name[same]) same++;
        if (known[same] != name[same] || size != count) continue;
        for (int i = 0; i < count; i++)
            if (isnan(values[i])) return 0;
        copy(values, state->memory + place, count);
        return 1;
    }
    return 0;
}

long shield_state_size(void)
{
    return (long)sizeof(shield_state);
}
