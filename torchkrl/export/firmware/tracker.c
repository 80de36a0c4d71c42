/* Predictive control. The plan holds each block's effects as shares of their ranges. */
#define UNKNOWNS (BLOCKS * ACTIONS)
#define PACKED(i, j) ((i) > (j) ? (i) * ((i) + 1) / 2 + (j) : (j) * ((j) + 1) / 2 + (i))

/* The cost of a change d in the plan is d' hessian d + 2 slope' d. */
typedef struct {
    float hessian[UNKNOWNS * (UNKNOWNS + 1) / 2], slope[UNKNOWNS];
    float wanted[READINGS], miss[READINGS], pace[READINGS], earlier_pace[READINGS];
    float last[ACTIONS], least[ACTIONS], most[ACTIONS], gain[ACTIONS];
    float path[LIMITED ? SAMPLES : 1][READINGS], length; /* The share of a step that the limits allow. */
    int pressed; /* Whether the plan has met the limit of a reading with no setpoint. */
} problem;

static inline float range(int i) { return AT(action_high, i) - AT(action_low, i); }

static float share(int i, float action, float *slope)
{
    return bent(i, action, 0, slope) / range(i);
}

/* Large errors and moves cost their size, and not its square. */
static inline float softened(float size) { return inverse_root(1 + size * size); }

/* Follow the plan through the model with its derivatives, and add up the cost of the errors.
 * With `checking`, only find how much of the change in the plan keeps within the limits. */
static APART void add_errors(const PREFIX_state *state, problem *q, int checking)
{
    float x[UNCERTAIN][UNKNOWNS + 1] = {{0}}, values[UNCERTAIN + TAPS], about[UNCERTAIN + TAPS] = {0};
    float base[READINGS] = {0}, change[READINGS], slopes[READINGS][UNCERTAIN + TAPS] = {{0}};
    int block[TAPS] = {0}, entry[TAPS], sample = 0, fresh = 1;
    EACH(i, UNCERTAIN) x[i][UNKNOWNS] = state->x[i];
    EACH(time, HORIZON) {
        int known = 0; /* The unknowns from here on have had no effect yet. */
        EACH(i, UNCERTAIN) values[i] = x[i][UNKNOWNS];
        EACH(tap, TAPS) {
            int input = INDEX(tapped, tap) % INPUTS, when = time - INDEX(tapped, tap) / INPUTS;
            block[tap] += when >= INDEX(ends, block[tap]);
            entry[tap] = when >= 0 && input < ACTIONS ? block[tap] * ACTIONS + input : -1;
            known = entry[tap] >= known && !checking ? (block[tap] + 1) * ACTIONS : known;
            values[UNCERTAIN + tap] = entry[tap] >= 0
                ? range(input) * state->plan[entry[tap]]
                : state->x[UNCERTAIN - ACTIONS + input - (when < 0 ? when : 0) * INPUTS];
        }
        /* Between samples, the law is taken to be straight. */
        if (fresh && (LAW_CENTRES || ANGLES || !time)) {
            law(values, base, slopes);
            memcpy(about, values, sizeof about);
        }
        EACH(k, READINGS) {
            change[k] = base[k] + state->load[k];
            EACH(i, UNCERTAIN + TAPS) change[k] += slopes[k][i] * (values[i] - about[i]);
            q->earlier_pace[k] = q->pace[k], q->pace[k] = change[k];
        }
        shift(&x[0][UNKNOWNS], UNKNOWNS + 1, change);
        EACH(column, known) {
            EACH(k, READINGS) {
                float sum = 0;
                EACH(i, UNCERTAIN) sum += slopes[k][i] * x[i][column];
                change[k] = sum;
            }
            shift(&x[0][column], UNKNOWNS + 1, change);
        }
        EACH(tap, TAPS) {
            float span = entry[tap] < 0 ? 0 : range(entry[tap] % ACTIONS);
            int column = entry[tap] < 0 ? 0 : entry[tap];
            EACH(k, READINGS) EACH(row, MEASURED > READINGS ? 2 : 1)
                x[k + row * READINGS][column] += slopes[k][UNCERTAIN + tap] * span;
#if LAGS
            if (tap < LAGS) {
                x[MEASURED + tap][column] += (1 - AT(poles, tap)) * span;
                x[MEASURED + tap][UNKNOWNS] += (1 - AT(poles, tap)) * values[UNCERTAIN + tap];
            }
#endif
        }
        if (!(fresh = time == INDEX(sample_times, sample))) continue;
        EACH(k, READINGS) {
            float y = x[k][UNKNOWNS], now = state->x[k], unit = 1 / AT(spread, k);
            float firm = AT(firmness, sample * READINGS + k);
            float least = AT(limit_low, k), most = AT(limit_high, k), error = y - q->wanted[k];
            float price = AT(error_weights, k) * softened(error * unit / SMALL_ERROR), pull = price * error;
            least += now > least ? (now - least) * SPARE : 0;
            most -= now < most ? (most - now) * SPARE : 0;
            if (checking) {
                /* A little past the limit, so that the next iteration feels it. */
                float before = q->path[LIMITED ? sample : 0][k], past = AT(tolerance, k) / 50;
                float end = clamp(y, (before < least ? before : least) - past, (before > most ? before : most) + past);
                if (firm > 0.1f && fabsf(end - before) < q->length * fabsf(y - before)) q->length = (end - before) / (y - before);
                continue;
            }
            q->path[LIMITED ? sample : 0][k] = y;
            if (y < least || y > most) price += SOFT * firm, pull += SOFT * firm * (y - clamp(y, least, most));
            q->pressed |= AT(error_weights, k) <= 0 && (y < least + AT(tolerance, k) || y > most - AT(tolerance, k));
            unit *= unit * AT(sample_weights, sample);
            q->miss[k] = error;
            float *cell = q->hessian;
            EACH(i, known) {
                float scaled = price * unit * x[k][i];
                q->slope[i] += pull * unit * x[k][i];
                EACH(j, i + 1) *cell++ += scaled * x[k][j];
            }
        }
        sample++;
    }
}

static void add_moves(const PREFIX_state *state, problem *q)
{
    EACH(i, UNKNOWNS) {
        int own = i % ACTIONS, block = i / ACTIONS;
        float move = state->plan[i] - (block ? state->plan[i - ACTIONS] : q->last[own]);
        float steps = AT(ramps, block), gain = q->gain[own];
        float price = MOVE_WEIGHT / (gain * gain * steps) * softened(move / steps / SMALL_MOVE), pull = price * move;
        float most = AT(max_move, own) / range(own) * gain * steps;
#if TRADES
        if (is_opposed(state->plan + block * ACTIONS, own)) {
            float weight = OPPOSED * (float)(INDEX(ends, block) - (block ? INDEX(ends, block - 1) : 0));
            q->hessian[PACKED(i, i)] += weight, q->slope[i] += weight * (state->plan[i] - AT(idle_share, own));
        }
#endif
        if (block && fabsf(move) > most) price += SOFT, pull += SOFT * (move - clamp(move, -most, most));
        q->hessian[PACKED(i, i)] += price, q->slope[i] += pull;
        if (!block) continue;
        q->hessian[PACKED(i - ACTIONS, i - ACTIONS)] += price, q->slope[i - ACTIONS] -= pull;
        q->hessian[PACKED(i, i) - ACTIONS] -= price;
    }
}

/* How far unknown i can go in the direction of `way`. */
static inline float room(const float *plan, const problem *q, int i, float way)
{
    float low = i < ACTIONS ? q->least[i] : 0, high = i < ACTIONS ? q->most[i] : 1;
    return clamp(way < 0 ? plan[i] - low : high - plan[i], 0, 1);
}

/* Newton steps in the unknowns that are off their bounds, each as far as the first bound. */
static APART void descend(float *plan, problem *q)
{
    float factor[UNKNOWNS * (UNKNOWNS + 1) / 2], step[UNKNOWNS];
    unsigned char held[UNKNOWNS] = {0};
    int blocked = 0;
    EACH(round, NEWTON_STEPS) {
        float length = 1, *row = factor;
        int released = !round;
        if (!blocked) EACH(i, UNKNOWNS) {
            int stays = room(plan, q, i, -q->slope[i]) <= 1e-6f;
            released |= round && held[i] && !stays;
            held[i] = (unsigned char)stays;
        }
        if (!(blocked || released)) break;
        /* Cholesky's factor, with the inverses on its diagonal. */
        for (int i = 0; i < UNKNOWNS; row += ++i) {
            const float *other = factor;
            float sum = held[i] ? 0 : -q->slope[i];
            for (int j = 0; j <= i; other += ++j) {
                float entry = held[i] || held[j] ? (float)(i == j) : q->hessian[row - factor + j], whole = entry;
                if (!(held[i] || held[j])) EACH(k, j) entry -= row[k] * other[k];
                row[j] = j < i ? entry * other[j] : inverse_root(clamp(entry, 1e-6f * whole + 1e-20f, FAR));
                sum -= j < i ? row[j] * step[j] : 0;
            }
            step[i] = sum * row[i];
        }
        for (int i = UNKNOWNS - 1; i >= 0; i--) {
            row -= i + 1;
            step[i] *= row[i];
            EACH(j, i) step[j] -= row[j] * step[i];
        }
        EACH(i, UNKNOWNS) {
            float most = room(plan, q, i, step[i]);
            if (most < fabsf(step[i]) * length) length = most / fabsf(step[i]);
        }
        blocked = length < 1;
        EACH(i, UNKNOWNS) if (!held[i] && is_number(&step[i])) {
            plan[i] += length * step[i];
            EACH(j, UNKNOWNS) q->slope[j] += q->hessian[PACKED(i, j)] * length * step[i];
            held[i] = room(plan, q, i, step[i]) <= 1e-6f;
        }
    }
}

/* Start at rest under the action in force, or else under the one that holds these readings. */
static APART void take_over(PREFIX_state *state, const float *seen)
{
    float effect[ACTIONS], change[READINGS], slopes[READINGS][UNCERTAIN + TAPS], slope;
    effects_of(state->action, effect);
    if (!state->told) EACH(i, ACTIONS) effect[i] = AT(typical, i);
    EACH(round, state->told ? 0 : 3) {
        start(state, seen, effect, UNREST);
        law_at(state->x, effect, change, slopes);
        EACH(sweep, 6) EACH(i, ACTIONS) if (AT(max_move, i) > 0) {
            float by_effect[READINGS], overlap = 0, size = 1e-30f, move;
            EACH(k, READINGS) {
                float unit = 1 / (AT(typical_change, k) * AT(typical_change, k));
                by_effect[k] = LAGS ? slopes[k][MEASURED + i] : 0;
                for (int tap = i; tap < TAPS; tap += INPUTS) by_effect[k] += slopes[k][UNCERTAIN + tap];
                overlap += by_effect[k] * change[k] * unit, size += by_effect[k] * by_effect[k] * unit;
            }
            move = clamp(effect[i] - overlap / size, 0, range(i)) - effect[i];
            effect[i] += move;
            EACH(k, READINGS) change[k] += by_effect[k] * move;
        }
    }
    start(state, seen, effect, UNREST);
    law_at(state->x, effect, change, slopes);
    EACH(k, READINGS) {
        float doubt = UNREST * AT(typical_change, k);
        state->load[k] = -change[k];
        state->covariance[(UNCERTAIN + k) * (BELIEF + 1)] = change[k] * change[k] + doubt * doubt;
    }
    EACH(i, ACTIONS) state->wish[i] = state->action[i] = state->told ? state->action[i] : bent(i, effect[i], 1, &slope);
    EACH(i, UNKNOWNS) state->plan[i] = clamp(effect[i % ACTIONS] / range(i % ACTIONS), 0, 1);
#if TRADES
    memcpy(state->preferred, state->action, sizeof state->preferred);
#endif
}

/* Move to any reading that has jumped. No load does that, so the plant goes on changing as it did. */
static APART void rebase(PREFIX_state *state, const float *seen)
{
    float effect[ACTIONS], change[READINGS], slopes[READINGS][UNCERTAIN + TAPS];
    int jumped = 0;
    EACH(k, READINGS) jumped |= fabsf(seen[k] - state->x[k]) > AT(jump, k);
    effects_of(state->action, effect);
    if (!jumped) return;
    EACH(i, UNKNOWNS) state->plan[i] = effect[i % ACTIONS] / range(i % ACTIONS); /* The last plan is no guide. */
    EACH(after, 2) {
        law_at(state->x, effect, change, slopes);
        EACH(k, READINGS) {
            state->load[k] += after ? -change[k] : change[k];
            if (fabsf(seen[k] - state->x[k]) > AT(jump, k)) state->x[k] = seen[k];
        }
    }
}

/* An action with levels follows the wish in the mean. */
static void carry_out(PREFIX_state *state)
{
#if OPTIONS
    float wanted[ACTIONS];
    EACH(i, ACTIONS) wanted[i] = state->wish[i] + state->owed[i];
    nearest_option(wanted, state->action);
    EACH(i, ACTIONS) state->owed[i] = clamp(state->owed[i] + state->wish[i] - state->action[i], -range(i), range(i));
#else
    EACH(i, ACTIONS) state->action[i] = state->wish[i];
#endif
}

static int decide(PREFIX_state *state, const float *observation)
{
    float seen[READINGS + DISTURBANCES], slope;
    int unreachable = 0, stuck = 0;
    problem q;
    readings_of(state, observation, seen);
    if (state->begun) rebase(state, seen), correct(state, seen);
    if (!state->begun || is_lost(state)) take_over(state, seen);

    memset(&q, 0, sizeof q);
    EACH(k, READINGS) q.wanted[k] = state->x[k];
    EACH(i, PREFIX_SETPOINTS) {
        int k = INDEX(outputs, i);
        float asked = state->setpoint[i] = state->aimed ? state->setpoint[i] : seen[k];
        asked = ANGLES && INDEX(is_angle, k) ? state->x[k] + wrapped(asked - state->x[k]) : asked;
        q.wanted[k] = clamp(clamp(asked, AT(setpoint_low, k), AT(setpoint_high, k)), AT(aim_low, k), AT(aim_high, k));
        unreachable |= fabsf(q.wanted[k] - asked) > AT(tolerance, k);
    }
    state->aimed = 1;
    EACH(i, UNKNOWNS) state->plan[i] = state->plan[INDEX(shifted, i / ACTIONS) * ACTIONS + i % ACTIONS];
    EACH(i, ACTIONS) {
        q.least[i] = clamp(share(i, state->wish[i] - clamp(AT(max_move, i), 0, 9 * range(i)), &slope), 0, 1);
        q.most[i] = clamp(share(i, state->wish[i] + clamp(AT(max_move, i), 0, 9 * range(i)), &slope), 0, 1);
        q.last[i] = share(i, state->wish[i], &slope);
        q.gain[i] = clamp(slope, LEAST_SLOPE, FAR);
        state->plan[i] = clamp(state->plan[i], q.least[i], q.most[i]);
    }
#if TRADES
    float preferred[ACTIONS];
    EACH(i, ACTIONS) preferred[i] = share(i, state->preferred[i], &slope);
    move_towards(q.last, preferred); /* Moves count from there, so the return costs no error. */
#endif
    EACH(iteration, ITERATIONS) {
        memset(q.hessian, 0, sizeof q.hessian);
        memset(q.slope, 0, sizeof q.slope);
        float before[UNKNOWNS];
        memcpy(before, state->plan, sizeof before);
        add_errors(state, &q, 0);
        add_moves(state, &q);
        descend(state->plan, &q);
        if (!LIMITED) continue;
        q.length = 1;
        add_errors(state, &q, 1);
        EACH(i, UNKNOWNS) state->plan[i] = before[i] + q.length * (state->plan[i] - before[i]);
    }
    EACH(i, ACTIONS) {
        float asked = bent(i, range(i) * state->plan[i], 1, &slope), most = AT(max_move, i);
        /* From an action that was only guessed, any move might be too large. */
        most = state->told || most >= FAR ? most : 0;
        asked = clamp(asked, state->wish[i] - most, state->wish[i] + most);
        state->wish[i] = clamp(asked, AT(action_low, i), AT(action_high, i));
        stuck |= fabsf(state->plan[UNKNOWNS - ACTIONS + i] - 0.5f) > 0.499f;
    }
    carry_out(state);
    stuck |= q.pressed;
    /* The plan ends against a limit, and the reading is slowing down too soon to arrive later. */
    EACH(i, PREFIX_SETPOINTS) {
        int k = INDEX(outputs, i);
        float kept = clamp(q.pace[k] / (q.earlier_pace[k] + 1e-30f), 0, 0.999f);
        float later = q.miss[k] + q.pace[k] * kept / (1 - kept);
        unreachable |= stuck && later * q.miss[k] > 0 && fabsf(q.miss[k]) > AT(tolerance, k)
            && fabsf(later) > AT(tolerance, k);
    }
    return unreachable ? PREFIX_UNREACHABLE : PREFIX_SOUND;
}
