/* The guard, and the functions that users call. For a tracker, its twin is policies/numba_step.py. */

/* Entry i of an observation as the controller counts it: from its origin, and in radians. */
static float centred(int i, const float *value)
{
    return (clamp(*value, -FAR, FAR) - AT(origin, i)) * AT(unit, i);
}

SELDOM void PREFIX_reset(PREFIX_state *state)
{
    EACH(i, (int)sizeof *state) ((unsigned char *)state)[i] = 0;
    EACH(i, ACTIONS) state->action[i] = AT(idle, i);
#if FIRST_SETPOINT
    EACH(i, PREFIX_SETPOINTS) state->setpoint[i] = AT(first_setpoint, i);
    state->aimed = 1;
#endif
}

SELDOM void PREFIX_applied(PREFIX_state *state, const float *action)
{
    EACH(i, ACTIONS) if (!is_number(&action[i])) return;
    EACH(i, ACTIONS) {
        float low = AT(action_low, i), high = AT(action_high, i), value = clamp(action[i], low, high);
#if WATCHING
        check_actuator(state, i, state->action[i], value);
#endif
#if PREFIX_SETPOINTS
        if (fabsf(value - state->action[i]) > 0) state->command[i] = value;
        if (fabsf(value - state->action[i]) > OVERRIDDEN * (high - low)) state->preferred[i] = value;
#endif
        state->action[i] = value;
    }
    state->action_known = 1;
}

/* The safe action if there is one, and else the one in force. */
static void fall_back(PREFIX_state *state)
{
#if SAFE_ACTION
    EACH(i, ACTIONS) state->action[i] = AT(safe_action, i);
#elif OPTIONS
    float in_force[ACTIONS];
    copy(in_force, state->action, ACTIONS);
    nearest_option(in_force, state->action);
#endif
#if WATCHING
    if (state->begun) state->resuming[0] = HORIZON;
#endif
    state->begun = 0;
}

SELDOM int PREFIX_step(PREFIX_state *state, const float *observation, const float *setpoint, float *action)
{
    float seen[OBSERVED];
    unsigned char known[OBSERVED];
    int lost = 0, far = 0, past = 0, refused = 0, status = PREFIX_NO_READING;
#if PREFIX_SETPOINTS
    refused = setpoint && !are_numbers(setpoint, PREFIX_SETPOINTS);
    if (setpoint && !refused) state->profile.count = 0;
    else setpoint = state->profile.count ? state->profile.rows : NULL;
    if (setpoint) {
        EACH(i, PREFIX_SETPOINTS) state->setpoint[i] = centred(INDEX(outputs, i), &setpoint[i]);
        state->aimed = 1;
    }
#endif
    (void)setpoint;
    zero(seen, OBSERVED);
    if (state->begun) expect(state, seen);
    EACH(i, OBSERVED) {
        known[i] = (unsigned char)is_number(&observation[i]);
        if (known[i]) seen[i] = centred(i, &observation[i]);
        lost |= !known[i];
    }
#if WATCHING
    lost |= screen(state, seen, known);
#endif
    state->bridged = lost ? state->bridged + (state->bridged <= BRIDGE) : 0;
    if (lost && (!state->begun || state->bridged > BRIDGE)) {
        fall_back(state);
    } else {
        EACH(i, OBSERVED) {
            past |= known[i] && is_past(i, seen[i]);
            far |= is_far(i, seen[i]);
            seen[i] = clamp(seen[i], AT(observation_low, i), AT(observation_high, i));
        }
        status = act(state, seen, known);
        if (status != PREFIX_NO_RESPONSE) {
            if (status != PREFIX_PLANT_CHANGED) status = far ? PREFIX_OUTSIDE_DATA : refused ? PREFIX_BAD_SETPOINT : status;
            status = past ? PREFIX_PAST_LIMIT : lost ? PREFIX_BRIDGED : status;
        }
        state->begun = 1;
#if WATCHING
        if (state->tripped[0] > 0) fall_back(state);
#endif
    }
#if PREFIX_SETPOINTS
    advance(state);
#endif
    state->action_known = 1;
    EACH(i, ACTIONS) action[i] = state->action[i] = clamp(state->action[i], AT(action_low, i), AT(action_high, i));
    return status;
}

/* Each stored row is an observation, setpoints, the action and the status. The first row's
 * observation is lost. */
#define TEST_ACTION (OBSERVED + PREFIX_SETPOINTS)
#define TEST_ROW (TEST_ACTION + ACTIONS + 1)

SELDOM int PREFIX_selftest(void)
{
    const uint32_t not_a_number = 0x7fc00000UL; /* To some compilers NAN is no constant. */
    PREFIX_state state;
    float row[TEST_ROW], action[ACTIONS];
    PREFIX_reset(&state);
    EACH(test, TESTS) {
        int status, wrong;
        EACH(i, TEST_ROW) row[i] = AT(tests, test * TEST_ROW + i);
        if (!test) memcpy(row, &not_a_number, sizeof *row);
        EACH(i, ACTIONS) action[i] = AT(test_applied, i);
        PREFIX_applied(&state, action);
        status = PREFIX_step(&state, row, row + OBSERVED, action);
        wrong = (status == PREFIX_UNREACHABLE ? PREFIX_SOUND : status) != (int)row[TEST_ROW - 1];
#if PREFIX_SETPOINTS && OPTIONS
        /* When a switch flips depends on rounding, so this checks the mean that it follows. */
        if (test) copy(action, state.command, ACTIONS);
#endif
        EACH(i, ACTIONS)
            wrong |= !is_number(&action[i]) || fabsf(action[i] - row[TEST_ACTION + i]) > AT(test_tolerance, i);
        if (wrong) return test + 1;
    }
    return 0;
}
