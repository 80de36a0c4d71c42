/* Following a plan through the model, and tightening its limits.
 * Its twin is planners/tracking/numba_prediction.py, and tables.py there says what each name is. */
typedef struct {
    float load[READINGS], path[UNCERTAIN], about[VALUES], pace[READINGS], earlier_pace[READINGS];
    float driven[READINGS]; /* The change at `about`, and what the taps add to it. */
    float last[EFFECTS], gain[EFFECTS], shares[EFFECTS], variance[SOME(LIMIT_ROWS)], rest_variance[READINGS];
    float reference[BANDS ? SAMPLES * PREFIX_SETPOINTS : 1];
    int entry[TABULATED ? 1 : TAPS];
} work;

/* Of the readings that follow this step. */
HELPER int stage_of(int time) { return time + 1 < STAGES ? time + 1 : STAGES - 1; }

/* From the values, by the law's linearisation. The taps among them count only if they are `fresh`. */
HELPER void step_path(int fresh, const scratch *s, work *w)
{
    float change[READINGS];
    if (fresh) EACH(k, READINGS) {
        float sum = s->change[k] + w->load[k];
        for (int i = UNCERTAIN; i < VALUES; i++) sum += s->slopes[k][i] * (s->values[i] - w->about[i]);
        w->driven[k] = sum;
    }
    EACH(k, READINGS) change[k] = w->driven[k];
    EACH(i, UNCERTAIN) EACH(k, READINGS) change[k] += s->slopes[k][i] * (w->path[i] - w->about[i]);
    EACH(k, READINGS) w->earlier_pace[k] = w->pace[k], w->pace[k] = change[k];
    step_uncertain(w->path, w->pace, s);
}

/* The path's derivatives by `size` shares, of which only the first `known` have acted. */
HELPER void step_sensitivities(float *directions, int size, int known, float *forcing, const int *entry, const scratch *s)
{
    zero(forcing, READINGS * size);
    EACH(tap, TAPS) if (entry[tap] >= 0) {
        float span = action_range(INDEX(tap_input, tap));
        EACH(k, READINGS) forcing[k * size + entry[tap]] += s->slopes[k][UNCERTAIN + tap] * span;
    }
    step_directions(directions, size, known, forcing, s);
    EACH(i, LAGS) if (entry[i] >= 0) directions[(MEASURED + i) * size + entry[i]] += (1 - AT(poles, i)) * action_range(i);
}

/* Move the path from this step to the next. Between linearisations, the law is straight.
 * An added dead time comes before step 0, so that the plan's responses keep their steps. */
static OFTEN void follow(const PREFIX_state *state, int scenario, int time, scratch *s, work *w)
{
    int first = time == -LATE(state), oldest = time - LONGEST_DELAY - 1 + (LATE(state) < 0 ? LATE(state) : 0);
    int linearising = first || (!LINEAR && time >= 0 && INDEX(relinearised, time));
    /* Once a block has filled the taps, they stay until the next begins, but for a forecast. */
    int moving = (DISTURBANCES && FORECAST(state)->count) || oldest < 0 || INDEX(block_of, oldest) != INDEX(block_of, time);
    if (first) copy(w->path, state->x, UNCERTAIN);
    if (moving) EACH(tap, TAPS) {
        int which = INDEX(tap_input, tap), when = time - INDEX(tap_delay, tap);
        int planned = when >= 0 && IS_EFFECT(which), entry = planned ? INDEX(block_of, when) * EFFECTS + which : -1;
        if (!TABULATED) w->entry[tap] = entry;
        s->values[UNCERTAIN + tap] = !IS_EFFECT(which) ? disturbance_at(state, when + LATE(state), which)
            : felt(state, which, planned ? action_range(which) * state->plan[entry] : state->x[UNCERTAIN - EFFECTS + which - when * INPUTS]);
    }
    if (linearising) {
        copy(s->values, w->path, UNCERTAIN);
        law(scenario, s);
        copy(w->about, s->values, VALUES);
    }
    step_path(linearising || moving, s, w);
}

/* The variance of each limited reading along the last plan, over the posterior's scenarios.
 * To that comes the model's discrepancy, which is a share of the predicted change.
 * Each scenario has the load with which it agrees with the mean at rest here, as its filter would. */
static APART void propagate_variance(const PREFIX_state *state, work *w, programme *q)
{
    float *means = q->below;
    scratch s;
    effects_of(state->action, s.effect);
    EACH(scenario, SCENARIOS) {
        int sample = 0;
        law_at_rest(state, 0, state->x, state->x + UNCERTAIN, &s);
        EACH(k, READINGS) w->load[k] = state->load[k] + s.change[k];
        law_at_rest(state, scenario, state->x, state->x + UNCERTAIN, &s);
        EACH(k, READINGS) w->load[k] -= s.change[k];
        for (int time = -LATE(state); time < HORIZON; time++) {
            follow(state, scenario, time, &s, w);
            if (time != INDEX(sample_times, sample)) continue;
            EACH(j, LIMITED) {
                int r = sample * LIMITED + j;
                float y = w->path[INDEX(limited, j)], missed = DISCREPANCY * (y - state->x[INDEX(limited, j)]);
                if (scenario) w->variance[r] += (y - means[r]) * (y - means[r]);
                else means[r] = y, w->variance[r] = missed * missed;
            }
            sample++;
        }
    }
}

/* The bounds of reading k. The model's variance can stop an approach, but not reverse it. */
static void tightened(const work *w, int stage, int k, float now, float variance, float *bounds)
{
    float low = AT(limit_low, stage * READINGS + k), high = AT(limit_high, stage * READINGS + k);
    float at_rest = clamp(DEVIATIONS * root(w->rest_variance[k]), 0, WIDEST_MARGIN * (high - low));
    float margin = DEVIATIONS * root(w->rest_variance[k] + variance);
    now = clamp(now, low + at_rest, high - at_rest);
    bounds[0] = clamp(low + margin, low, now), bounds[1] = clamp(high - margin, now, high);
}
