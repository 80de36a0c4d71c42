static int decide(PREFIX_state *state, const float *observation)
{
    float seen[READINGS + DISTURBANCES], effect[EFFECTS], slope;
    (void)slope;
    readings_of(state, observation, seen);
    if (state->begun) correct(state, seen);
    if (!state->begun || is_lost(state)) {
        effects_of(state->action, effect);
        if (!state->told) EACH(i, EFFECTS) effect[i] = AT(typical, i);
        start(state, seen, effect, 1);
    }
    imitate(state->x, state->action);
#if KNOTS
    EACH(i, ACTIONS) state->action[i] = bent(i, state->action[i] - AT(action_low, i), 1, &slope);
#endif
    return PREFIX_SOUND;
}
