/* Spikes and impossible jumps in the readings. Its twin is policies/watching/numba_screening.py,
 * and tables.py there says what each name is. */

/* How far reading k's change is from the predicted one. */
static float surprise_of(const PREFIX_state *state, const float *seen, int k)
{
    return fabsf(apart(k, seen[k], state->x[k]) - state->residual[k]);
}

/* One surprise may be a spike, but a second is the plant's doing. */
static APART float allowance(const PREFIX_state *state, int k)
{
    return state->surprise[k] > AT(spike, k) ? 4 * state->surprise[k] : AT(spike, k);
}

static SELDOM int is_impossible(const PREFIX_state *state, const float *seen, int k)
{
    return surprise_of(state, seen, k) > clamp(allowance(state, k), AT(reach, k), FAR);
}

/* Whether a reading is impossible. With no estimate, the doubt from the last jump stands. */
static SELDOM int count_jumps(PREFIX_state *state, const float *seen, const unsigned char *known)
{
    int jumped = !state->begun && state->jumps[0] > 0, agree = 1;
    EACH(k, READINGS) if (known[k]) {
        float move = fabsf(apart(k, seen[k], state->last_reading[k]));
        jumped |= state->begun && is_impossible(state, seen, k);
        agree &= move <= AT(reach, k);
        state->repeats[k] = move > 0 ? 0 : state->repeats[k] + 1;
        state->last_reading[k] = seen[k];
    }
    state->jumps[0] = !jumped ? 0 : agree ? state->jumps[0] + 1 : 1;
    return jumped;
}

/* A spike is no longer `known`. If the move is real, the next reading shows it. A repeat is no spike. */
static SELDOM void drop_spikes(PREFIX_state *state, const float *seen, unsigned char *known)
{
    EACH(k, READINGS) if (known[k]) {
        float surprise = surprise_of(state, seen, k);
        known[k] = surprise <= allowance(state, k) || state->repeats[k] > 0;
        state->surprise[k] = surprise;
    }
}
