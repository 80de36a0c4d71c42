void PREFIX_reset(PREFIX_state *state)
{
    memset(state, 0, sizeof *state);
    EACH(i, ACTIONS) state->action[i] = AT(idle, i);
#if FIRST_SETPOINT
    EACH(i, PREFIX_SETPOINTS) state->setpoint[i] = AT(first_setpoint, i);
    state->aimed = 1;
#endif
}

void PREFIX_applied(PREFIX_state *state, const float *action)
{
    EACH(i, ACTIONS) if (!is_number(action[i])) return;
#if PREFIX_SETPOINTS
    EACH(i, ACTIONS) if (fabsf(action[i] - state->action[i]) > 0) state->wish[i] = action[i];
#endif
    memcpy(state->action, action, sizeof state->action);
    state->told = 1;
}

int PREFIX_step(PREFIX_state *state, const float *observation, const float *setpoint, float *action)
{
    float seen[OBSERVED] = {0};
    int lost = 0, far = 0, refused = 0, status = PREFIX_NO_READING;
#if PREFIX_SETPOINTS
    if (setpoint) {
        EACH(i, PREFIX_SETPOINTS) refused |= !is_number(setpoint[i]);
        if (!refused) memcpy(state->setpoint, setpoint, sizeof state->setpoint), state->aimed = 1;
    }
#endif
    (void)setpoint;
    EACH(i, OBSERVED) lost |= !is_number(observation[i]);
    state->bridged = lost ? state->bridged + (state->bridged <= BRIDGE) : 0;
    if (lost && (!state->stage || state->bridged > BRIDGE)) {
        state->stage = 0;
#if SAFE_ACTION
        EACH(i, ACTIONS) state->action[i] = AT(safe_action, i);
#endif
    } else {
        if (state->stage) expect(state, seen);
        EACH(i, OBSERVED) {
            float value = is_number(observation[i]) ? observation[i] : seen[i];
            far |= value < AT(known_low, i) || value > AT(known_high, i);
            seen[i] = clamp(value, AT(known_low, i), AT(known_high, i));
        }
        status = decide(state, seen, far);
        status = lost ? PREFIX_BRIDGED : far ? PREFIX_OUTSIDE_DATA : refused ? PREFIX_BAD_SETPOINT : status;
        state->stage = (unsigned char)(1 + far);
    }
    state->told = 1;
    memcpy(action, state->action, sizeof state->action);
    return status;
}

/* Each stored row is an observation, the action in force, the action expected, and its status. */
int PREFIX_selftest(void)
{
    PREFIX_state state;
    float row[OBSERVED + 2 * ACTIONS + 1], action[ACTIONS];
    PREFIX_reset(&state);
#if PREFIX_SETPOINTS
    EACH(i, PREFIX_SETPOINTS) state.setpoint[i] = AT(test_setpoint, i);
    state.aimed = 1;
#endif
    EACH(test, TESTS) {
        int wrong;
        EACH(i, OBSERVED + 2 * ACTIONS + 1) row[i] = AT(tests, test * (OBSERVED + 2 * ACTIONS + 1) + i);
        PREFIX_applied(&state, row + OBSERVED);
        wrong = PREFIX_step(&state, row, NULL, action) != (int)row[OBSERVED + 2 * ACTIONS];
        EACH(i, ACTIONS) {
            float allowed = TEST_TOLERANCE * (AT(action_high, i) - AT(action_low, i));
            wrong |= !is_number(action[i]) || fabsf(action[i] - row[OBSERVED + ACTIONS + i]) > allowed;
        }
        if (wrong) return test + 1;
    }
    return 0;
}
