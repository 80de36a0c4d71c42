static int decide(PREFIX_state *state, const float *observation, int far)
{
    float seen[READINGS + DISTURBANCES], effect[EFFECTS], slope;
    (void)far, (void)slope;
    readings_of(state, observation, seen);
    if (state->stage) correct(state, seen);
    if (!state->stage || is_lost(state)) {
        effects_of(state->action, effect);
        if (!state->told) EACH(i, EFFECTS) effect[i] = AT(typical, i);
        start(state, seen, effect, 1);
    }
    imitate(state->x, state->action);
    EACH(i, ACTIONS) state->action[i] = bent(i, state->action[i], 1, &slope);
    return PREFIX_SOUND;
}
