/* The economic plan. Its twin is planners/tracking/numba_economy.py. */
enum { RANK_LIMITS, RANK_OUTPUTS, RANK_PRICES, RANK_PREFERRED, RANK_MOVES };
#define FEWEST 14
#define RUNAWAY 1e3f
#define FIRST INDEX(sample_times, 0)
#define START(c, stage) ((stage) ? (c)->ends[(stage) - 1] : 0)

/* Of the action's whole range, for that step. */
static float price_at(const PREFIX_state *state, int step, int i)
{
#if PRICED
    return action_range(i) * (state->prices.count ? entry_at(&state->prices, EFFECTS, step, i) : AT(declared_prices, i));
#else
    return (void)state, (void)step, (void)i, 0.0f;
#endif
}

/* Into stages that grow in proportion to how far ahead they lie. Returns how many. */
static SELDOM int divide(int steps, int most, schedule *c)
{
    int count = 0;
    float left = 0, own = 0;
    for (int time = 1; time < steps; time++) left += 1 / (float)(1 + time);
    for (int time = 1; time < steps && count < most - 1; time++) {
        own += 1 / (float)(1 + time);
        if (own * (float)(most - count) >= left) c->ends[count++] = (int16_t)time, left -= own, own = 0;
    }
    c->ends[count] = (int16_t)steps;
    return count + 1;
}

/* The readings after each stage under the last actions, in spreads, and their derivatives.
 * Returns the stages that come before an unstable law has run away. */
static APART int predict_stages(const PREFIX_state *state, int stages, work *w, schedule *c)
{
    float directions[UNCERTAIN * COLUMNS], forcing[READINGS * COLUMNS];
    int columns = c->columns, stage = 0, newest = 0, entry[TAPS];
    scratch s;
    EACH(i, EFFECTS) s.effect[i] = w->last[i] * action_range(i);
    law_at(state, &s);
    copy(w->about, s.values, VALUES), copy(w->path, state->x, UNCERTAIN), zero(directions, UNCERTAIN * columns);
    for (int time = -LATE(state); stage < stages; time++) {
        newest += newest < stages - 1 && time >= c->ends[newest];
        EACH(tap, TAPS) {
            int which = INDEX(tap_input, tap), when = time - INDEX(tap_delay, tap), own = newest;
            s.values[UNCERTAIN + tap] = !IS_EFFECT(which) ? disturbance_at(state, when + LATE(state), which)
                : felt(state, which, when < 0 ? state->x[UNCERTAIN - EFFECTS + which - when * INPUTS] : s.effect[which]);
            while (own && when < c->ends[own - 1]) own--;
            entry[tap] = when >= 0 && IS_EFFECT(which) ? own * EFFECTS + which : -1;
        }
        step_sensitivities(directions, columns, (newest + 1) * EFFECTS, forcing, entry, &s);
        step_path(1, &s, w);
        if (time + 1 < c->ends[stage] + FIRST) continue;
        EACH(j, SCHEDULED) {
            int k = INDEX(scheduled, j), row = columns + stage * SCHEDULED + j;
            c->value[columns + row] = w->path[k] / AT(spread, k);
            EACH(i, columns) {
                float slope = directions[k * columns + i] * (1 + SURPLUS(state, i % EFFECTS)) / AT(spread, k);
                c->tableau[row * columns + i] = slope;
                if (!(fabsf(slope) < RUNAWAY) && stage) return stage;
            }
        }
        stage++;
    }
    return stages;
}

/* The programme's bounds, and its first point, at which no action moves. */
static SELDOM void start_held(const work *w, schedule *c)
{
    int columns = c->columns;
    EACH(r, c->rows) c->basic[r] = (int16_t)(columns + r), c->least[columns + r] = -FAR, c->most[columns + r] = FAR;
    EACH(v, columns) {
        int i = v % EFFECTS, stage = v / EFFECTS;
        float most = clamp(AT(max_move, i) / action_range(i), 0, 1e9f) * w->gain[i] * (float)(c->ends[stage] - START(c, stage));
        c->free[v] = (int16_t)v, c->value[v] = w->last[i], c->least[v] = 0, c->most[v] = 1;
        c->value[columns + v] = 0, c->least[columns + v] = -most, c->most[columns + v] = most;
        EACH(j, columns) c->tableau[v * columns + j] = (float)((j == v) - (j == v - EFFECTS));
    }
}

/* The intervals and the weights of one rank of the objective. */
static SELDOM void set_costs(const PREFIX_state *state, int rank, float dearest, int stages, int sound, const work *w, schedule *c)
{
    EACH(stage, stages) {
        int start = START(c, stage), end = c->ends[stage], time = end - 1 + FIRST;
        float steps = (float)(end - start);
        EACH(i, EFFECTS) {
            int v = stage * EFFECTS + i, moved = c->columns + v;
            float price = 0;
            for (int step = start; rank == RANK_PRICES && step < end; step++) price += price_at(state, step, i) / dearest;
            if (rank == RANK_PREFERRED && AT(preferred_share, i) >= 0) c->low[v] = AT(preferred_share, i), c->weight[v] = steps;
            else c->low[v] = price > 0 ? -1.0f : 2.0f, c->weight[v] = fabsf(price); /* The distance from one end. */
            c->high[v] = c->low[v];
            c->weight[moved] = rank == RANK_MOVES ? 1 : MOVE_PRICE * fabsf(price) / steps;
            c->low[moved] = c->high[moved] = 0;
        }
        EACH(j, stage < sound ? SCHEDULED : 0) {
            int k = INDEX(scheduled, j), v = 2 * c->columns + stage * SCHEDULED + j;
            float ends[2] = {-FAR, FAR}, later[2], weight = 1, slack = 0;
            if (rank == RANK_LIMITS) {
                tightened(w, stage_of(time), k, state->x[k], 0, ends);
            } else if (rank == RANK_OUTPUTS && j < PREFIX_SETPOINTS) {
                wanted_at(state, c->value[v] * AT(spread, k), w->rest_variance[k], time + 1 + LATE(state), j, ends);
                if (has_band(j)) { /* It may narrow before the next stage ends. */
                    wanted_at(state, 0, w->rest_variance[k], c->ends[stage + (stage < stages - 1)] - 1 + FIRST + LATE(state), j, later);
                    EACH(side, 2) later[side] = clamp(later[side], ends[0], ends[1]);
                    copy(ends, later, 2);
                }
                slack = has_band(j) ? 0 : AT(tolerance, k), weight = AT(error_weights, stage_of(time) * READINGS + k);
            }
            c->low[v] = (ends[0] - slack) / AT(spread, k), c->high[v] = (ends[1] + slack) / AT(spread, k);
            c->weight[v] = weight * steps;
        }
    }
}

/* The outputs at the tracker's samples, on straight lines between the stages' ends. */
static SELDOM void write_reference(const PREFIX_state *state, int sound, work *w, const schedule *c)
{
    int stage = 0;
    EACH(sample, BANDS ? SAMPLES : 0) {
        int steps = INDEX(sample_times, sample) + 1 - FIRST, start;
        while (stage < sound - 1 && c->ends[stage] < steps) stage++;
        start = stage ? c->ends[stage - 1] : -FIRST;
        EACH(i, PREFIX_SETPOINTS) {
            int k = INDEX(outputs, i), v = 2 * c->columns + stage * SCHEDULED + i;
            float before = stage ? c->value[v - SCHEDULED] * AT(spread, k) : state->x[k];
            float share = clamp((float)(steps - start) / (float)(c->ends[stage] - start), 0, 1);
            w->reference[sample * PREFIX_SETPOINTS + i] = before + share * (c->value[v] * AT(spread, k) - before);
        }
    }
}

/* Into the reference, and under prices the split of the actions into the shares. */
static APART SELDOM void economise(const PREFIX_state *state, work *w)
{
    int known = 1, most, stages, sound;
    float dearest = 1e-30f;
    schedule c;
#define LENGTHEN(table, width) if (state->table.count > known) known = state->table.count;
    EACH_TABLE(LENGTHEN)
    known = known < FARTHEST ? known : FARTHEST;
    most = known + FEWEST < MOST_STAGES ? known + FEWEST : MOST_STAGES;
    known = known > HORIZON ? known : HORIZON;
    EACH(time, known) EACH(i, EFFECTS) dearest = clamp(fabsf(price_at(state, time, i)), dearest, FAR);
    stages = divide(known + TAIL, most, &c);
    c.columns = stages * EFFECTS;
    sound = predict_stages(state, stages, w, &c);
    c.rows = c.columns + sound * SCHEDULED;
    start_held(w, &c);
    for (int rank = LIMITED ? RANK_LIMITS : RANK_OUTPUTS; rank <= RANK_MOVES; rank++)
        set_costs(state, rank, dearest, stages, sound, w, &c), minimise(&c);
    write_reference(state, sound, w, &c);
    EACH(v, PRICED ? c.columns : 0) if (START(&c, v / EFFECTS) <= LEAD) w->shares[v % EFFECTS] = c.value[v];
}
