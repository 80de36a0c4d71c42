/* A tracker's step between the shell's checks, as in policies/numba_step.py. */
#if WATCHING
/* Impossible readings are not `known` until they are believed. Returns whether there are any.
 * One that is far from the data is believed only if it is past a limit and no action is safe. */
static APART SELDOM int screen(PREFIX_state *state, float *seen, unsigned char *known)
{
    int jumped, believed;
    EACH(k, READINGS) seen[k] = clamp(seen[k], AT(observation_low, k), AT(observation_high, k));
    jumped = count_jumps(state, seen, known), believed = jumped && state->jumps[0] > BRIDGE;
    EACH(k, READINGS) believed &= !known[k] || !is_far(k, seen[k]) || (!SAFE_ACTION && is_past(k, seen[k]));
    if (believed) state->jumps[0] = 0;
    EACH(k, state->begun && jumped ? READINGS : 0) {
        if (believed) state->unsettled[0] = HORIZON, state->residual[k] = known[k] ? apart(k, seen[k], state->x[k]) : 0;
        known[k] = known[k] && !is_impossible(state, seen, k);
    }
    return jumped && !believed;
}

/* Take the readings in. One that does not answer shows no load, but a limit comes first. */
static APART SELDOM void update(PREFIX_state *state, const float *seen, unsigned char *known)
{
    float load[READINGS];
    scratch s;
#if FITS
    fitting t;
    add_evidence(state, seen, known, &t, &s); /* First, since a spike may be the start of a sharp response. */
#endif
    drop_spikes(state, seen, known);
    check_readings(state, seen, known, &s);
    rebase(state, seen, known, state->unsettled[0] > 0 ? reach : jump);
    EACH(k, READINGS) load[k] = state->load[k];
    correct(state, seen, known);
    EACH(k, READINGS) {
        /* After a jump past a limit, no load may be trusted to bring the reading back. */
        int relents = state->unsettled[0] > 0 && state->way[k] * (state->load[k] - load[k]) > 0;
        if (is_past(k, state->last_reading[k]) ? relents : is_silent(state, k)) state->load[k] = load[k];
    }
#if FITS
    adapt(state, &t, &s);
#endif
    EACH(k, READINGS) if (known[k]) state->residual[k] = apart(k, seen[k], state->x[k]);
    state->unsettled[0] = clamp(state->unsettled[0] - 1, 0, FAR);
    state->resuming[0] = clamp(state->resuming[0] - 1, 0, FAR);
}

SELDOM void PREFIX_acknowledge(PREFIX_state *state)
{
    state->tripped[0] = 0;
    EACH(i, ACTIONS) state->unheeded[i] = 0;
}

SELDOM void PREFIX_health(const PREFIX_state *state, PREFIX_belief *belief)
{
    belief->dead_time_steps = (int)state->late[0];
    EACH(i, ACTIONS) belief->gain[i] = 1 + state->surplus[i], belief->following[i] = state->unheeded[i] <= HORIZON;
    EACH(k, READINGS) belief->load[k] = state->load[k] / AT(unit, k), belief->answering[k] = !is_silent(state, k);
}
#endif

static APART SELDOM void begin(PREFIX_state *state, const float *seen)
{
    scratch s;
    take_over(state, seen, &s);
    effects_of(state->action, s.effect);
#if WATCHING
    EACH(i, EFFECTS) state->pivot[i] = s.effect[i];
#endif
    start(state, seen, &s);
    EACH(k, state->action_known ? 0 : LOADS) state->load[k] = 0; /* A guess shows no load. */
#if FITS
    start_fit(state);
#endif
#if WATCHING
    if (state->begun) state->resuming[0] = 0; /* The filter was lost, and may have spoiled the free runs' loads. */
    EACH(k, READINGS) start_free_run(state, k), state->residual[k] = state->surprise[k] = 0;
#endif
}

static int act(PREFIX_state *state, const float *observation, unsigned char *known)
{
    float seen[READINGS + DISTURBANCES];
    int status = PREFIX_SOUND;
    readings_of(observation, seen);
#if BANDS
    EACH(i, PREFIX_SETPOINTS) if (has_band(i) && known[INDEX(outputs, i)]) {
        float ends[2], reading = seen[INDEX(outputs, i)];
        band_at(state, reading, 0, i, ends);
        state->setpoint[i] = clamp(reading, ends[0], ends[1]);
    }
#endif
#if WATCHING
    if (state->tripped[0] > 0) return PREFIX_NO_RESPONSE;
    if (state->begun) update(state, seen, known);
#else
    if (state->begun) rebase(state, seen, known, jump), correct(state, seen, known);
#endif
    if (!state->begun || is_lost(state)) begin(state, seen);
#if WATCHING
    if (state->unsettled[0] > 0 || state->proof[0] > HORIZON) status = PREFIX_PLANT_CHANGED;
    if (has_no_response(state)) status = PREFIX_NO_RESPONSE, state->tripped[0] = TRIPS;
    if (state->tripped[0] > 0) return status;
#endif
    return decide(state) && !status ? PREFIX_UNREACHABLE : status;
}
