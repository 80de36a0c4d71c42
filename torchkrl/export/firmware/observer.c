/* From the observation, in which an angle may be a cosine and a sine, to what the model reads. */
static void readings_of(const float *observation, float *seen)
{
    EACH(i, READINGS + DISTURBANCES) {
        seen[i] = observation[INDEX(first_source, i)];
#if PAIRS
        if (INDEX(sine_source, i) >= 0) seen[i] = atan2f(observation[INDEX(sine_source, i)], seen[i]);
#endif
    }
    keep_angles(seen);
}

/* Move the filter on, and give the observation that it expects. */
static void expect(PREFIX_state *state, float *next)
{
    predict(state);
    EACH(i, READINGS + DISTURBANCES) {
        float value = state->x[i < READINGS ? i : UNCERTAIN + i - READINGS];
        next[INDEX(first_source, i)] = value;
#if PAIRS
        if (INDEX(sine_source, i) >= 0)
            next[INDEX(first_source, i)] = sine(value, 1), next[INDEX(sine_source, i)] = sine(value, 0);
#endif
    }
}
