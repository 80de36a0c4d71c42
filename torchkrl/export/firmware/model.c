/* A model's law and the shift of its lags. Its twin is models/numba_model.py.
 *
 * The state x is the readings, their changes, the hidden lags, the disturbances and the past inputs.
 * Readings and disturbances count from their origins, and an action's effect from its lowest. */
#define DISTURBANCES (INPUTS - EFFECTS)
#define IS_EFFECT(input) (!DISTURBANCES || (input) < EFFECTS)
#define VALUES (UNCERTAIN + TAPS)
/* The corrections to the model: each gain's factor less 1, and the added dead time. */
#if ADAPTS
#define SURPLUS(state, i) ((state)->used_surplus[i])
#define PIVOT(state, i) ((state)->pivot[i])
#define LATE(state) ((int)(state)->used_late[0])
#else
#define SURPLUS(state, i) ((void)(state), (void)(i), 0.0f)
#define PIVOT(state, i) 0.0f
#define LATE(state) 0
#endif

/* The law's values, which are the uncertain state and then the taps, and what it makes of them. */
typedef struct {
    float values[VALUES], change[READINGS], slopes[READINGS][VALUES], effect[EFFECTS];
} scratch;

HELPER float action_range(int i) { return AT(action_high, i) - AT(action_low, i); }

/* From an action to its effect or `back`. The curve's slope there goes into `slope`. */
HELPER float through_curve(int i, float value, int back, float *slope)
{
    float low = AT(action_low, i), width = action_range(i) / (KNOTS - 1);
    int k = 0;
    *slope = 1;
    value -= back ? 0 : low;
    if (KNOTS == 2) return back ? low + value : value;
    while (k < KNOTS - 2 && value > (back ? AT(curve, i * KNOTS + k + 1) : width * (float)(k + 1))) k++;
    float start = width * (float)k, level = AT(curve, i * KNOTS + k);
    *slope = (AT(curve, i * KNOTS + k + 1) - level) / width;
    return back ? low + (start + (value - level) / *slope) : level + (value - start) * *slope;
}

static void effects_of(const float *action, float *effect)
{
    float slope;
    EACH(i, EFFECTS) effect[i] = ONE_HOT ? fabsf(action[0] - AT(options, i)) < 0.5f : through_curve(i, action[i], 0, &slope);
}

/* An effect under the corrected gain. */
HELPER float felt(const PREFIX_state *state, int i, float effect)
{
    return ADAPTS ? effect + SURPLUS(state, i) * (effect - PIVOT(state, i)) : effect;
}

/* Entry i of the inputs now and before. */
HELPER float history(const float *x, const float *effect, int i)
{
    return i < EFFECTS ? effect[i] : x[UNCERTAIN + i - EFFECTS];
}

/* The readings' change at the values, and its derivatives by them. */
static APART void law(int scenario, scratch *s)
{
    float z[REGRESSORS], by_z[REGRESSORS];
    EACH(i, REGRESSORS)
        z[i] = (through(INDEX(z_function, i), s->values[INDEX(z_source, i)]) - AT(z_shift, i)) * AT(z_factor, i);
    EACH(k, READINGS) {
        int row = scenario * READINGS + k;
        float change = AT(trend, row * (REGRESSORS + 1));
        EACH(i, REGRESSORS) {
            by_z[i] = AT(trend, row * (REGRESSORS + 1) + 1 + i);
            change += by_z[i] * z[i];
        }
        EACH(j, LAW_CENTRES) {
            float distance = 0, pull[REGRESSORS], term;
            EACH(i, REGRESSORS) {
                float offset = AT(law_centres, i * LAW_CENTRES + j) - z[i];
                pull[i] = AT(law_precisions, k * REGRESSORS + i) * offset;
                distance += pull[i] * offset;
            }
            term = AT(law_weights, row * LAW_CENTRES + j) * gaussian(distance);
            change += term;
            EACH(i, REGRESSORS) by_z[i] += term * pull[i];
        }
        s->change[k] = change;
        EACH(i, VALUES) s->slopes[k][i] = 0;
        EACH(i, REGRESSORS) {
            int function = INDEX(z_function, i), source = INDEX(z_source, i);
            float rate = ANGLES && function ? sine(s->values[source], 3 - function) : 1;
            s->slopes[k][source] += by_z[i] * AT(z_factor, i) * rate;
        }
    }
}

/* As they were so many steps `back`, with or without the corrections to the model. */
static SELDOM void read_taps(const PREFIX_state *state, int back, int corrected, scratch *s)
{
    EACH(tap, TAPS) {
        int which = INDEX(tap_input, tap), own = corrected && IS_EFFECT(which);
        float value = history(state->x, s->effect, (INDEX(tap_delay, tap) + back + (own ? LATE(state) : 0)) * INPUTS + which);
        s->values[UNCERTAIN + tap] = own ? felt(state, which, value) : value;
    }
}

/* At the estimate, under the scratch's effect. */
static void law_at(const PREFIX_state *state, scratch *s)
{
    copy(s->values, state->x, UNCERTAIN);
    read_taps(state, 0, 1, s);
    law(0, s);
}

/* At these readings and disturbances, after the scratch's effect has long been in force. */
HELPER void law_at_rest(const PREFIX_state *state, int scenario, const float *readings, const float *disturbances, scratch *s)
{
    EACH(i, VALUES) {
        int which = i < UNCERTAIN ? i - MEASURED : INDEX(tap_input, i - UNCERTAIN);
        s->values[i] = i < READINGS ? readings[i] : i < MEASURED ? 0 : IS_EFFECT(which) ? felt(state, which, s->effect[which]) : disturbances[which - EFFECTS];
    }
    law(scenario, s);
}

/* One step of the uncertain state, but for what the inputs add to the hidden lags.
 * `x` and `change` have rows of `stride` entries, and the first `count` columns move. */
HELPER void shift(float *x, int stride, int count, const float *change)
{
    EACH(j, count) {
        for (int i = MEASURED - 1; i >= READINGS; i--)
            x[i * stride + j] = (i >= 2 * READINGS ? x : change)[(i - READINGS) * stride + j];
        EACH(i, READINGS) x[i * stride + j] += change[i * stride + j];
        EACH(i, LAGS) x[(MEASURED + i) * stride + j] *= AT(poles, i);
    }
}

/* One step of the uncertain state, under the taps among the values. */
HELPER void step_uncertain(float *x, const float *change, const scratch *s)
{
    shift(x, 1, 1, change);
    EACH(i, LAGS) x[MEASURED + i] += (1 - AT(poles, i)) * s->values[UNCERTAIN + i];
}

/* One step of small deviations of the state, to whose changes `forcing` is added. */
HELPER void step_directions(float *x, int stride, int count, float *forcing, const scratch *s)
{
    EACH(j, count) EACH(k, READINGS) {
        float sum = forcing[k * stride + j];
        EACH(i, UNCERTAIN) sum += s->slopes[k][i] * x[i * stride + j];
        forcing[k * stride + j] = sum;
    }
    shift(x, stride, count, forcing);
}

/* The difference of two values of reading k. An angle's is the short way round. */
HELPER float apart(int k, float one, float other)
{
    return ANGLES && INDEX(is_angle, k) ? wrapped(one - other) : one - other;
}

HELPER void keep_angles(float *x)
{
    EACH(i, ANGLES ? READINGS : 0) x[i] = INDEX(is_angle, i) ? wrapped(x[i]) : x[i];
}

/* The state after these readings, disturbances and effects have long been the same. */
static void put_at_rest(float *x, const float *seen, const float *effect)
{
    EACH(i, MEASURED) x[i] = i < READINGS ? seen[i] : 0;
    EACH(i, DISTURBANCES) x[UNCERTAIN + i] = seen[READINGS + i];
    EACH(i, STATE_SIZE - MEASURED - DISTURBANCES) {
        int which = i % INPUTS, at = MEASURED + i + (i >= LAGS ? DISTURBANCES : 0);
        x[at] = IS_EFFECT(which) ? effect[which] : seen[READINGS + which - EFFECTS];
    }
}
