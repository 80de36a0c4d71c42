/* A distilled policy of the filter's state. */
static int act(PREFIX_state *state, const float *observation, const unsigned char *given)
{
    float seen[READINGS + DISTURBANCES], slope;
    unsigned char known[READINGS];
    readings_of(observation, seen);
    EACH(k, READINGS) known[k] = given[INDEX(first_source, k)] && (!PAIRS || INDEX(sine_source, k) < 0 || given[INDEX(sine_source, k)]);
    if (state->begun) correct(state, seen, known);
    if (!state->begun || is_lost(state)) {
        scratch s;
        effects_of(state->action, s.effect);
        if (!state->action_known) EACH(i, EFFECTS) s.effect[i] = AT(typical, i);
        start(state, seen, &s);
    }
    imitate(state->x, state->action);
    EACH(i, KNOTS > 2 ? ACTIONS : 0) state->action[i] = through_curve(i, state->action[i] - AT(action_low, i), 1, &slope);
    return PREFIX_SOUND;
}
