/* The tracking algorithm. Its twin is planners/tracking/numba_tracker.py.
 * The plan holds each block's effects as shares of their ranges. */
static float share(int i, float action)
{
    float slope;
    return through_curve(i, action, 0, &slope) / action_range(i);
}

/* The weight of a square that has the pseudo-Huber loss's slope at this size. */
HELPER float softened(float size) { return inverse_root(1 + size * size); }

/* A setpoint within the tightened limits. */
static float target(const float *x, const work *w, int sample, int k, float asked)
{
    float bounds[2];
    asked = clamp(asked, AT(setpoint_low, k), AT(setpoint_high, k));
    EACH(j, LIMITED) if (INDEX(limited, j) == k) {
        tightened(w, stage_of(INDEX(sample_times, sample)), k, x[k], w->variance[sample * LIMITED + j], bounds);
        asked = clamp(asked, bounds[0], bounds[1]);
    }
    return asked;
}

/* The cost of the errors, and the limits' rows. Only the first `known` unknowns have acted. */
static void add_sample(const PREFIX_state *state, int sample, const float *directions, int known, const work *w, programme *q)
{
    int stage = stage_of(INDEX(sample_times, sample));
    EACH(i, PREFIX_SETPOINTS) {
        int k = INDEX(outputs, i);
        float ends[2];
        wanted_at(state, w->path[k], w->rest_variance[k], INDEX(sample_times, sample) + 1 + LATE(state), i, ends);
        float asked = has_band(i) ? clamp(w->reference[sample * PREFIX_SETPOINTS + i], ends[0], ends[1]) : ends[0];
        float error = w->path[k] - target(state->x, w, sample, k, asked);
        float scale = 1 / AT(spread, k), price = AT(error_weights, stage * READINGS + k);
        const float *row = TABULATED ? responses + RESPONSE(k, sample) : directions + k * UNKNOWNS;
        error *= scale;
        price *= softened(error / SMALL_ERROR) * AT(sample_weights, sample);
        add_square(q, row, scale, price, price * error, known);
    }
    EACH(j, LIMITED) {
        int k = INDEX(limited, j), r = sample * LIMITED + j;
        float scale = AT(limit_scales, r), bounds[2];
        tightened(w, stage, k, state->x[k], w->variance[r], bounds);
        q->below[r] = clamp((bounds[0] - w->path[k]) * scale, -FAR, FAR);
        q->above[r] = clamp((bounds[1] - w->path[k]) * scale, -FAR, FAR);
        EACH(i, TABULATED ? 0 : known) q->rows[RESPONSE(j, sample) + i] = directions[k * UNKNOWNS + i];
    }
}

/* Follow the plan with its derivatives, and add each sample to the programme. */
static APART void condense(const PREFIX_state *state, work *w, programme *q)
{
    float directions[TABULATED ? 1 : UNCERTAIN * UNKNOWNS];
    int sample = 0;
    scratch s;
    if (!TABULATED) zero(directions, UNCERTAIN * UNKNOWNS);
    for (int time = -LATE(state); time < HORIZON; time++) {
        int known = KNOWN(sample);
        follow(state, 0, time, &s, w);
#if !TABULATED
        float forcing[READINGS * UNKNOWNS];
        step_sensitivities(directions, UNKNOWNS, known, forcing, w->entry, &s);
#endif
        if (time == INDEX(sample_times, sample)) add_sample(state, sample++, directions, known, w, q);
    }
}

/* The cost of the moves and of opposition, and the rows that bound the later moves. */
static APART SELDOM void add_moves(const PREFIX_state *state, const work *w, programme *q)
{
    const float *plan = state->plan;
    EACH(i, UNKNOWNS) {
        int own = i % EFFECTS, block = i / EFFECTS;
        float factor = 1 + SURPLUS(state, own), steps = AT(ramps, block), gain = w->gain[own];
        float move = factor * (plan[i] - (block ? plan[i - EFFECTS] : w->last[own]));
        float price = MOVE_WEIGHT / (gain * gain * steps) * softened(move / steps / SMALL_MOVE), pull = price * move;
        float most = factor * AT(max_move, own) / action_range(own) * gain * steps;
        if (is_opposed(plan + i - own, own)) {
            q->hessian[packed(i, i)] += OPPOSED * AT(block_lengths, block);
            q->slope[i] += OPPOSED * AT(block_lengths, block) * factor * (plan[i] - AT(idle_share, own));
        }
        add_move(q, i, price, pull);
        if (!block || !BOUNDED_MOVES) continue;
        int r = LIMIT_ROWS + i - EFFECTS;
        most = clamp(most, 0, 9);
        q->below[r] = -(most + move) * MOVE_SCALE, q->above[r] = (most - move) * MOVE_SCALE;
    }
}

/* The shares that come nearest to holding these readings. */
static APART SELDOM void find_holding(const PREFIX_state *state, const float *seen, float *shares, scratch *s)
{
    programme q;
    EACH(i, EFFECTS) {
        shares[i] = AT(first_guess, i);
        q.least[i] = AT(max_move, i) > 0 ? 0 : shares[i], q.most[i] = AT(max_move, i) > 0 ? 1 : shares[i];
    }
    EACH(round, 3) {
        EACH(i, EFFECTS) s->effect[i] = shares[i] * action_range(i);
        law_at_rest(state, 0, seen, seen + READINGS, s);
        clear(&q);
        EACH(k, READINGS) {
            float by_share[EFFECTS];
            EACH(i, EFFECTS) {
                float slope = LAGS ? s->slopes[k][MEASURED + i] : 0;
                EACH(tap, TAPS) if (INDEX(tap_input, tap) == i) slope += s->slopes[k][UNCERTAIN + tap];
                by_share[i] = slope * action_range(i) / AT(typical_change, k);
            }
            add_scaled(q.slope, by_share, s->change[k] / AT(typical_change, k), EFFECTS);
            add_outer(q.hessian, by_share, 1, EFFECTS);
        }
        EACH(i, EFFECTS) q.hessian[packed(i, i)] *= 1.00001f; /* Where several would do, the nearest. */
        solve(&q, shares, EFFECTS, 0);
    }
}

/* Start from the action in force, or else from the one that holds these readings. */
static void take_over(PREFIX_state *state, const float *seen, scratch *s)
{
    float shares[EFFECTS], slope;
    if (!state->action_known) {
        find_holding(state, seen, shares, s);
        EACH(i, EFFECTS) state->action[i] = through_curve(i, shares[i] * action_range(i), 1, &slope);
    }
    EACH(i, EFFECTS) state->command[i] = state->preferred[i] = state->action[i], state->residue[i] = 0;
    EACH(i, UNKNOWNS) state->plan[i] = clamp(share(i % EFFECTS, state->action[i % EFFECTS]), 0, 1);
}

/* Shift the last plan by a step, and bound its first move. */
static APART SELDOM void prepare(PREFIX_state *state, work *w, programme *q)
{
    float slope;
    EACH(i, UNKNOWNS) {
        state->plan[i] = state->plan[INDEX(shifted, i / EFFECTS) * EFFECTS + i % EFFECTS];
        q->least[i] = 0, q->most[i] = 1;
    }
    EACH(i, EFFECTS) {
        float command = state->command[i], most = clamp(AT(max_move, i), 0, 9 * action_range(i));
        q->least[i] = clamp(share(i, command - most), 0, 1), q->most[i] = clamp(share(i, command + most), 0, 1);
        w->last[i] = through_curve(i, command, 0, &slope) / action_range(i);
        if (TRADES) w->shares[i] = AT(preferred_share, i) >= 0 ? AT(preferred_share, i) : share(i, state->preferred[i]);
        w->gain[i] = clamp(slope, LEAST_SLOPE, FAR);
        for (int entry = i; entry < (most > 0 ? EFFECTS : UNKNOWNS); entry += EFFECTS) {
            q->least[entry] = q->least[i], q->most[entry] = q->most[i]; /* A held action never moves. */
            state->plan[entry] = clamp(state->plan[entry], q->least[i], q->most[i]);
        }
    }
}

/* The plan's first actions. One with levels follows its command in the mean. */
static APART SELDOM void carry_out(PREFIX_state *state)
{
    float slope;
    EACH(i, EFFECTS) {
        float asked = through_curve(i, action_range(i) * state->plan[i], 1, &slope), most = AT(max_move, i);
        /* From an action that was only guessed, any move might be too large. */
        most = state->action_known || most >= FAR ? most : 0;
        asked = clamp(asked, state->command[i] - most, state->command[i] + most);
        state->action[i] = state->command[i] = clamp(asked, AT(action_low, i), AT(action_high, i));
        state->residue[i] += state->command[i];
    }
    nearest_option(state->residue, state->action);
    EACH(i, EFFECTS) state->residue[i] = clamp(state->residue[i] - state->action[i], -action_range(i), action_range(i));
}

/* Whether a setpoint is in a limit's margin, or the plan ends stuck and too slow to arrive. */
static APART SELDOM int is_unreachable(const PREFIX_state *state, const work *w)
{
    int stage = stage_of(HORIZON - 1), stuck = OUTPUTS_OUTNUMBER, unreachable = 0;
    EACH(i, EFFECTS) stuck |= fabsf(state->plan[UNKNOWNS - EFFECTS + i] - 0.5f) > 0.499f;
    EACH(j, LIMITED) {
        int k = INDEX(limited, j), near;
        float bounds[2];
        tightened(w, stage, k, state->x[k], w->variance[LIMIT_ROWS - LIMITED + j], bounds);
        near = w->path[k] < bounds[0] + AT(tolerance, k) || w->path[k] > bounds[1] - AT(tolerance, k);
        stuck |= near && AT(error_weights, stage * READINGS + k) <= 0;
    }
    EACH(i, PREFIX_SETPOINTS) {
        int k = INDEX(outputs, i);
        float slack = AT(tolerance, k), bounds[2];
        wanted_at(state, w->path[k], w->rest_variance[k], HORIZON, i, bounds);
        float asked = BANDS ? clamp(w->path[k], bounds[0], bounds[1]) : bounds[0];
        if (LIMITED) tightened(w, stage, k, state->x[k], 0, bounds);
        float allowed = clamp(LIMITED ? clamp(asked, bounds[0], bounds[1]) : asked, AT(setpoint_low, k), AT(setpoint_high, k));
        float miss = w->path[k] - allowed, kept = clamp(w->pace[k] / (w->earlier_pace[k] + 1e-30f), 0, 0.999f);
        float later = miss + w->pace[k] * kept / (1 - kept);
        unreachable |= fabsf(allowed - asked) > slack;
        unreachable |= stuck && later * miss > 0 && fabsf(miss) > slack && fabsf(later) > slack;
    }
    return unreachable;
}

/* From a plan's shares to the programme's unknowns, or `back`. */
static SELDOM void rescale(const PREFIX_state *state, float *shares, int back)
{
    EACH(i, ADAPTS ? UNKNOWNS : 0) {
        float factor = 1 + SURPLUS(state, i % EFFECTS);
        shares[i] = back ? shares[i] / factor : shares[i] * factor;
    }
}

/* The next action, into the state. Returns whether a setpoint is out of reach. */
static APART int decide(PREFIX_state *state)
{
    programme q;
    work w;
    zero(w.pace, READINGS);
    EACH(i, state->aimed ? 0 : PREFIX_SETPOINTS) state->setpoint[i] = state->x[INDEX(outputs, i)];
    state->aimed = 1;
    prepare(state, &w, &q);
    rescale(state, q.least, 0), rescale(state, q.most, 0);
    EACH(k, READINGS) w.rest_variance[k] = variance_of(state, k) + AT(noise_variance, k);
    if (LIMITED) propagate_variance(state, &w, &q);
    EACH(k, READINGS) w.load[k] = state->load[k];
#if ECONOMIC
    economise(state, &w);
#endif
    if (!PRICED) move_towards(w.last, w.shares); /* Moves count from there, so the return costs no error. */
    EACH(iteration, ITERATIONS) {
        clear(&q);
        condense(state, &w, &q);
        add_moves(state, &w, &q);
        if (PRICED) add_split(state, w.shares, &q);
        rescale(state, state->plan, 0);
        solve(&q, state->plan, UNKNOWNS, ROWS);
        rescale(state, state->plan, 1);
    }
    carry_out(state);
    return is_unreachable(state, &w);
}
