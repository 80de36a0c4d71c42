/* The next observation, by a polynomial in the last one and the action. */
static void expect(PREFIX_state *state, float *next)
{
#if BRIDGE
    float z[1 + OBSERVED + ACTIONS] = {1};
    int term = 0;
    EACH(i, OBSERVED + ACTIONS) {
        float value = i < OBSERVED ? state->seen[i] : state->action[i - OBSERVED];
        z[1 + i] = clamp((value - AT(z_shift, i)) * AT(z_factor, i), -4, 4);
    }
    EACH(k, OBSERVED) {
        next[k] = state->seen[k];
        EACH(i, PRODUCTS) for (int j = i; j <= OBSERVED + ACTIONS; j++, term++)
            next[k] += AT(polynomial, term) * z[i] * z[j];
    }
#else
    (void)state, (void)next;
#endif
}

static int act(PREFIX_state *state, const float *seen, const unsigned char *known)
{
    (void)known;
    copy(state->seen, seen, OBSERVED);
    imitate(seen, state->action);
    return PREFIX_SOUND;
}
