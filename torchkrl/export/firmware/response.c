/* Whether the readings answer the actions. Its twin is policies/watching/numba_response.py.
 *
 * A free run of the model starts anew whenever a reading moves towards its setpoint or crosses it.
 * While the reading does neither, that run is what the plant does if the sensor has failed. */

/* One step of an uncertain state and a load, under the inputs that the state has just taken in. */
static APART SELDOM void run_on(const PREFIX_state *state, float *run, int corrected, scratch *s)
{
    copy(s->values, run, UNCERTAIN);
    read_taps(state, 1, corrected, s);
    law(0, s);
    add_load(run, run + UNCERTAIN, s);
    step_uncertain(run, s->change, s);
    keep_angles(run);
}

/* Move reading k's part of the free run by these shares of the way to the estimate. */
static APART SELDOM void draw_towards(PREFIX_state *state, int k, float share, float of_load)
{
    float *run = state->free_run, *x = state->x;
    EACH(i, UNCERTAIN) if (i >= MEASURED || i % READINGS == k)
        run[i] = x[i] + (share < 1 ? (1 - share) * (i == k ? apart(k, run[i], x[i]) : run[i] - x[i]) : 0);
    state->anchor[k] = x[k] + (share < 1 ? (1 - share) * apart(k, state->anchor[k], x[k]) : 0);
    run[UNCERTAIN + k] = state->load[k] + (of_load < 1 ? (1 - of_load) * (run[UNCERTAIN + k] - state->load[k]) : 0);
}

/* A filter that resumes takes the plant to be at rest, so for a while its load is false. */
static APART SELDOM void start_free_run(PREFIX_state *state, int k)
{
    draw_towards(state, k, 1, state->resuming[0] > 0 ? 0 : 1);
    state->worst[k] = state->last_reading[k], state->overdue[k] = 0;
}

HELPER int is_silent(const PREFIX_state *state, int k) { return state->overdue[k] > AT(patience, k); }

/* Reading k's setpoint, within its limits. */
static APART SELDOM float goal_of(const PREFIX_state *state, int k, float otherwise)
{
    EACH(i, state->aimed ? PREFIX_SETPOINTS : 0)
        if (INDEX(outputs, i) == k) return clamp(state->setpoint[i], AT(limit_low, k), AT(limit_high, k));
    return otherwise;
}

static SELDOM void check_reading(PREFIX_state *state, int k, float seen, float goal)
{
    float error = apart(k, goal, seen), expected = apart(k, state->free_run[k], state->anchor[k]);
    float way = (float)((error > 0) - (error < 0)), advance = way * apart(k, seen, state->worst[k]), large = AT(large_move, k);
    int silent = is_silent(state, k), turned = fabsf(way - state->way[k]) > 0;
    /* While a reading is silent its run goes on, and a mended one could never catch up with it. */
    float least = ANSWERED * clamp(fabsf(expected), 0, silent ? large : FAR);
    int answered = advance > clamp(least, (silent ? 2 : 1) * AT(least_answer, k), FAR);
    int arrived = turned || fabsf(error) < AT(least_answer, k) / 2;
    if (state->repeats[k] < 1 && (answered || arrived)) {
        start_free_run(state, k);
    } else if (!silent) {
        float side = fabsf(way) > 0 ? way : expected < 0 ? -1.0f : 1.0f, gap = side * apart(k, state->free_run[k], seen), fading;
        int repeating = state->repeats[k] > AT(patience, k), wide = gap > (repeating ? large : WIDER * large);
        int missed = wide && side * expected > large;
        missed |= fabsf(error) > large && -way * state->load[k] > AT(far_load, k);
        missed |= state->repeats[k] > AT(frozen, k) && fabsf(expected) > AT(small_move, k);
        state->overdue[k] = missed ? state->overdue[k] + 1 : 0;
        /* The plant may be far past its setpoint, so there is no waiting. */
        if (wide && way * expected > large && gap - fabsf(error) > large) state->overdue[k] = FAR;
        /* A load that ramps slowly also keeps a reading where it is, but for its noise. */
        fading = repeating ? 0 : FORGETTING / clamp(fabsf(gap) / large, 1, FAR);
        draw_towards(state, k, fading + GROWTH, fading);
    }
    if (advance < 0 || turned) state->worst[k] = seen;
    state->way[k] = way;
}

static SELDOM void check_readings(PREFIX_state *state, const float *seen, const unsigned char *known, scratch *s)
{
    run_on(state, state->free_run, 1, s);
    EACH(k, READINGS) if (known[k]) check_reading(state, k, seen[k], goal_of(state, k, seen[k]));
}

/* One that moves is only slow, or in someone else's hands. */
static void check_actuator(PREFIX_state *state, int i, float asked, float applied)
{
    state->told[0] = 1, state->unheeded[i] += 1;
    if (fabsf(applied - asked) <= AT(heeded, i) || fabsf(applied - state->stuck_at[i]) > AT(heeded, i))
        state->stuck_at[i] = applied, state->unheeded[i] = 0;
}

/* An actuator of which nothing is said is taken to follow. */
static SELDOM int has_no_response(PREFIX_state *state)
{
    int found = 0;
    EACH(k, READINGS) found |= is_silent(state, k);
    EACH(i, EFFECTS) found |= (state->unheeded[i] *= state->told[0]) > HORIZON;
    state->told[0] = 0;
    return found;
}
