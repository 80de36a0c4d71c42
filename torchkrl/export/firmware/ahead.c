/* What an output should do at a later step. Its twin is planners/tracking/numba_ahead.py.
 * The tables are the caller's. Until there is one, a band or a price is the one that was declared. */
HELPER float entry_at(const PREFIX_table *table, int width, int step, int column)
{
    step = step < 0 ? 0 : step < table->count ? step : table->count - 1;
    return clamp(table->rows[step * width + column], -FAR, FAR);
}

/* As the controller counts it: from its origin, and in radians. */
HELPER float output_at(float value, int i) { return (value - AT(origin, INDEX(outputs, i))) * AT(unit, INDEX(outputs, i)); }

#if DISTURBANCES
#define FORECAST(state) (&(state)->forecast)
#else
#define FORECAST(state) (&(state)->profile) /* It is never read. */
#endif

/* Of that input. It changes as its forecast does, from what was measured. */
HELPER float disturbance_at(const PREFIX_state *state, int step, int which)
{
    int i = which - EFFECTS, k = READINGS + i;
    float now = state->x[UNCERTAIN + i - (step < 0 ? step : 0) * INPUTS], change;
    if (!DISTURBANCES || step <= 0 || !FORECAST(state)->count) return now;
    change = entry_at(FORECAST(state), DISTURBANCES, step, i) - entry_at(FORECAST(state), DISTURBANCES, 0, i);
    return clamp(now + change * AT(unit, k), AT(observation_low, k), AT(observation_high, k));
}

HELPER int has_band(int i) { return BANDS && INDEX(band_column, i) >= 0; }

#if BANDS
/* Its low end and its high one. An angle's is the short way round from `near`. */
static void band_at(const PREFIX_state *state, float near, int step, int i, float *ends)
{
    int column = INDEX(band_column, i);
    float off;
    EACH(side, 2) {
        const PREFIX_table *table = side ? &state->band_high : &state->band_low;
        ends[side] = output_at(table->count ? entry_at(table, BANDS, step, column) : AT(declared_band, side * BANDS + column), i);
    }
    off = (ends[0] + ends[1]) / 2 - near;
    EACH(side, ANGLES && INDEX(is_angle, INDEX(outputs, i)) ? 2 : 0) ends[side] += wrapped(off) - off;
}
#endif

/* The ends of output i's band, less their margins, or else its setpoint twice.
 * `path` is where the plan has that reading, and `variance` is its variance at rest. */
static void wanted_at(const PREFIX_state *state, float path, float variance, int step, int i, float *ends)
{
    int k = INDEX(outputs, i), moving = state->profile.count > 1;
    float asked = state->setpoint[i], near = moving ? path : state->x[k];
#if BANDS
    if (has_band(i)) {
        float at_rest = BAND_DEVIATIONS * root(variance), swing, widest;
        band_at(state, state->x[k], step, i, ends);
        swing = clamp(AT(ripple, k), 0, (ends[1] - ends[0]) / 2);
        ends[0] += swing;
        ends[1] -= swing;
        widest = WIDEST_MARGIN * (ends[1] - ends[0]);
        ends[0] += clamp(at_rest + AT(doubt, k) * fabsf(ends[0] + at_rest - state->x[k]), 0, widest);
        ends[1] -= clamp(at_rest + AT(doubt, k) * fabsf(ends[1] - at_rest - state->x[k]), 0, widest);
        return;
    }
#endif
    (void)variance;
    if (moving) asked = output_at(entry_at(&state->profile, PREFIX_SETPOINTS, step, i), i);
    ends[0] = ends[1] = ANGLES && INDEX(is_angle, k) ? near + wrapped(asked - near) : asked;
}
