/* Each action's gain and the dead time. Its twin is policies/watching/numba_adaptation.py, which
 * gives the method. */
#define GRAM(candidate, i, j) ((candidate) * LOWER(EFFECTS, 0) + packed(i, j))

/* The sensitivity on its way to earlier dead times, and what it adds to the readings at each. */
typedef struct {
    float rolled[BELIEF * EFFECTS], regressors[CANDIDATES][READINGS][EFFECTS];
} fitting;

/* Keep this share of the sums. With none, even those that are no numbers go. */
static APART SELDOM void forget(PREFIX_state *state, float kept)
{
    if (kept > 0) {
        state->energy[0] *= kept;
        EACH(i, CANDIDATES * EFFECTS) state->cross[i] *= kept;
        EACH(i, GRAM(CANDIDATES, 0, 0)) state->gram[i] *= kept;
    } else {
        state->energy[0] = 0;
        zero(state->cross, CANDIDATES * EFFECTS), zero(state->gram, GRAM(CANDIDATES, 0, 0));
    }
}

/* At rest under the pivot. */
static SELDOM void start_fit(PREFIX_state *state)
{
    copy(state->first_model, state->x, UNCERTAIN);
    EACH(k, READINGS) state->first_model[UNCERTAIN + k] = state->load[k], state->recent_setpoint[k] = state->x[k];
    zero(state->sensitivity, BELIEF * EFFECTS);
    forget(state, 0);
}

/* One step of the sensitivity takes it from the candidate before to this one. */
static APART SELDOM void roll(const PREFIX_state *state, int candidate, fitting *t, scratch *s)
{
    float forcing[READINGS * EFFECTS], *rolled = t->rolled;
    copy(forcing, rolled + UNCERTAIN * EFFECTS, READINGS * EFFECTS);
    EACH(tap, TAPS) {
        int i = INDEX(tap_input, tap), row = INDEX(tap_delay, tap) + LATEST - candidate + 1;
        if (!IS_EFFECT(i)) continue;
        s->values[UNCERTAIN + tap] = state->x[UNCERTAIN - EFFECTS + row * INPUTS + i] - state->pivot[i];
        EACH(k, READINGS) forcing[k * EFFECTS + i] += s->slopes[k][UNCERTAIN + tap] * s->values[UNCERTAIN + tap];
    }
    step_directions(rolled, EFFECTS, EFFECTS, forcing, s);
    EACH(i, EFFECTS) {
        if (LAGS) rolled[(MEASURED + i) * EFFECTS + i] += (1 - AT(poles, i)) * s->values[UNCERTAIN + i];
        EACH(k, READINGS) t->regressors[candidate][k][i] = rolled[k * EFFECTS + i];
        EACH(entry, BELIEF) EACH(k, READINGS)
            rolled[entry * EFFECTS + i] -= AT(filter_gain, entry * READINGS + k) * t->regressors[candidate][k][i];
    }
}

/* Half the slope of the squared innovations by gain i, downhill. */
static APART OFTEN float unexplained(const PREFIX_state *state, int candidate, const float *gains, int i)
{
    float left = state->cross[candidate * EFFECTS + i];
    EACH(j, EFFECTS) left -= state->gram[GRAM(candidate, i, j)] * gains[j];
    return left;
}

/* The squared innovations under these gains, and what chance adds. */
static APART SELDOM float misfit(const PREFIX_state *state, int candidate, const float *gains)
{
    float total = state->energy[0];
    EACH(i, EFFECTS) total -= gains[i] * (state->cross[candidate * EFFECTS + i] + unexplained(state, candidate, gains, i));
    /* The last term is what rounding can leave of the others in a float. */
    return total + CHANCE + 1e-5f * state->energy[0];
}

/* The believed gains go into `gains`. */
static APART SELDOM float misfit_believed(const PREFIX_state *state, float *gains)
{
    EACH(i, EFFECTS) gains[i] = 1 + state->surplus[i];
    return misfit(state, LATEST - (int)state->late[0], gains);
}

/* One step of the filter, and of the sums. */
static SELDOM void add_evidence(PREFIX_state *state, const float *seen, const unsigned char *known, fitting *t, scratch *s)
{
    float innovation[READINGS], gains[EFFECTS];
    run_on(state, state->first_model, 0, s);
    EACH(k, READINGS) innovation[k] = known[k] ? apart(k, seen[k], state->first_model[k]) : 0;
    EACH(entry, BELIEF) EACH(k, READINGS) state->first_model[entry] += AT(filter_gain, entry * READINGS + k) * innovation[k];
    keep_angles(state->first_model);
    copy(t->rolled, state->sensitivity, BELIEF * EFFECTS);
    EACH(candidate, CANDIDATES) {
        roll(state, candidate, t, s);
        if (!candidate) copy(state->sensitivity, t->rolled, BELIEF * EFFECTS);
    }
    /* Fortescue's variable forgetting, or one large load would hide the evidence for long. */
    forget(state, 1 - clamp(misfit_believed(state, gains) * (FORGETTING / USUAL_MISFIT), FORGETTING, MOST_FORGETTING));
    EACH(k, READINGS) if (known[k]) {
        float weight = AT(precision, k), target = innovation[k];
        EACH(i, EFFECTS) target += t->regressors[LATEST][k][i]; /* What the actions have to explain. */
        state->energy[0] += weight * target * target;
        EACH(c, CANDIDATES) EACH(i, EFFECTS) {
            float own = weight * t->regressors[c][k][i];
            state->cross[c * EFFECTS + i] += own * target;
            EACH(j, i + 1) state->gram[GRAM(c, i, j)] += own * t->regressors[c][k][j];
        }
    }
}

/* By Gauss-Seidel sweeps. A ridge keeps an action that has not moved at its believed gain. */
static SELDOM void fit_gains(const PREFIX_state *state, int candidate, int calm, float *gains)
{
    EACH(i, EFFECTS) gains[i] = 1 + state->surplus[i];
    EACH(sweep, 4 * EFFECTS - 3) EACH(i, EFFECTS) {
        float pull = unexplained(state, candidate, gains, i) + RIDGE * (1 + state->surplus[i] - gains[i]);
        float step = pull / (state->gram[GRAM(candidate, i, i)] + RIDGE);
        gains[i] = clamp(gains[i] + step, 1 + (calm ? state->surplus[i] : LEAST_SURPLUS), 1 + MOST_SURPLUS);
    }
}

/* Correct the model as far as it may be. Returns whether that changed it. */
static SELDOM int use_belief(PREFIX_state *state)
{
    float late = clamp(state->late[0], EARLIEST_USED, LATEST_USED), change = fabsf(late - state->used_late[0]);
    state->used_late[0] = late;
    EACH(i, EFFECTS) {
        float surplus = clamp(state->surplus[i], LEAST_SURPLUS_USED, MOST_SURPLUS_USED);
        change += fabsf(surplus - state->used_surplus[i]);
        state->used_surplus[i] = surplus;
    }
    return change > 0;
}

/* The tracker's estimate took the model's error for a load. This is one that never had it. */
static SELDOM void estimate_anew(PREFIX_state *state, fitting *t, scratch *s)
{
    copy(t->rolled, state->sensitivity, BELIEF * EFFECTS);
    EACH(candidate, CANDIDATES) {
        if (candidate) roll(state, candidate, t, s);
        EACH(entry, BELIEF) {
            float *value = entry < UNCERTAIN ? &state->x[entry] : &state->load[entry - UNCERTAIN];
            if (!candidate) *value = state->first_model[entry];
            EACH(i, EFFECTS) {
                float used = candidate == LATEST - LATE(state) ? 1 + SURPLUS(state, i) : 0;
                *value += (used - (float)(candidate == LATEST)) * t->rolled[entry * EFFECTS + i];
            }
        }
    }
    keep_angles(state->x);
    EACH(k, READINGS) start_free_run(state, k);
}

/* Believe the best gains and dead time, if they are much better than those believed.
 * If `calm`, only higher gains are tried, and taken at once. Any other belief must stay better for
 * a while, and a gain may fall only after a setpoint has `stepped`. */
static APART SELDOM void revise(PREFIX_state *state, int calm, int stepped)
{
    float gains[EFFECTS], best_gains[EFFECTS] = {0}, before = misfit_believed(state, gains), least = FAR;
    int now = LATEST - (int)state->late[0], best = 0, better;
    for (int candidate = calm ? now : 0; candidate < (calm ? now + 1 : CANDIDATES); candidate++) {
        fit_gains(state, candidate, calm || !stepped, gains);
        float own = misfit(state, candidate, gains);
        EACH(i, EFFECTS) own += RIDGE * (gains[i] - 1 - state->surplus[i]) * (gains[i] - 1 - state->surplus[i]);
        if (own < least) least = own, best = candidate, copy(best_gains, gains, EFFECTS);
    }
    better = least < (calm ? CALMER : BOLDER) * before;
    if (!calm) state->pending[0] = better ? state->pending[0] + 1 : 0;
    if (!(better && (calm || state->pending[0] > WAIT))) return;
    state->late[0] = (float)(LATEST - best), state->pending[0] = 0;
    EACH(i, EFFECTS) state->surplus[i] = best_gains[i] - 1;
}

/* A load that comes with a step of the setpoint looks like a gain, but not for long. */
static SELDOM void weigh_proof(PREFIX_state *state)
{
    float gains[EFFECTS], ones[EFFECTS], believed = misfit_believed(state, gains);
    int far = fabsf(state->late[0]) > CHANGED_LATE, better = state->proof[0] > HORIZON;
    EACH(i, EFFECTS) {
        ones[i] = 1;
        far |= gains[i] * AT(changed_gain, i) <= 1 || gains[i] >= AT(changed_gain, i);
        better |= gains[i] > PLAINLY * AT(changed_gain, i);
    }
    better |= believed < PROVEN * misfit(state, LATEST, ones);
    state->proof[0] = far && better ? state->proof[0] + 1 : 0;
}

/* Nothing is learned while a reading owes an answer. What a failed one showed is dropped. */
static SELDOM void adapt(PREFIX_state *state, fitting *t, scratch *s)
{
    int failed = state->unsettled[0] > 0, owing = 0, stepped = 0;
    EACH(k, READINGS) {
        float expected = apart(k, state->free_run[k], state->anchor[k]), recent = state->recent_setpoint[k];
        /* Only a new setpoint moves the actions whatever the load does. */
        float step = apart(k, goal_of(state, k, recent), recent);
        failed |= is_silent(state, k);
        owing |= (state->repeats[k] > 0 ? fabsf(expected) : state->way[k] * expected) > AT(small_move, k);
        stepped |= fabsf(step) > AT(small_move, k);
        state->recent_setpoint[k] += 2 * FORGETTING * step;
    }
    if (failed || !is_number(state->energy)) forget(state, 0);
    else EACH(bold, owing ? 0 : 2) revise(state, !bold, stepped);
    weigh_proof(state);
    if (ADAPTS && use_belief(state)) estimate_anew(state, t, s);
}
