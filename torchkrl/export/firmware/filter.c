/* The state x is the readings, their changes, the hidden lags, the disturbances and the past inputs.
 * Readings and disturbances count from their origins, and an action's effect from its lowest. */
#define UNCERTAIN (MEASURED + LAGS)
#define EFFECTS (INPUTS - DISTURBANCES)
#define BELIEF (UNCERTAIN + LOADS)

#if KNOTS
/* An actuator's curve, and with `back` its inverse. Its slope there goes into `slope`. */
static float bent(int which, float value, int back, float *slope)
{
    float low = AT(action_low, which), width = (AT(action_high, which) - low) / (KNOTS - 1);
    int k = 0;
    value -= back ? 0 : low;
    while (k < KNOTS - 2 && value > (back ? AT(curve, which * KNOTS + k + 1) : width * (float)(k + 1))) k++;
    float start = width * (float)k, level = AT(curve, which * KNOTS + k);
    *slope = (AT(curve, which * KNOTS + k + 1) - level) / width;
    return back ? low + (start + (value - level) / *slope) : level + (value - start) * *slope;
}
#else
#define bent(which, value, back, slope) (*(slope) = 1, (value) + ((back) ? 1 : -1) * AT(action_low, which))
#endif

static void effects_of(const float *action, float *effect)
{
    float slope;
#if ONE_HOT
    EACH(i, EFFECTS) effect[i] = fabsf(action[0] - AT(options, i)) < 0.5f;
    (void)slope;
#else
    EACH(i, EFFECTS) effect[i] = bent(i, action[i], 0, &slope);
#endif
}

/* Entry i of the inputs now and before. */
static inline float history(const float *x, const float *effect, int i)
{
    return i < EFFECTS ? effect[i] : x[UNCERTAIN + i - EFFECTS];
}

/* The readings' change, and its derivatives by `values`: the uncertain state, and then the taps. */
static void law(const float *values, float *change, float slopes[READINGS][UNCERTAIN + TAPS])
{
    float z[REGRESSORS], by_z[REGRESSORS];
    EACH(i, REGRESSORS)
        z[i] = (through(INDEX(z_function, i), values[INDEX(z_source, i)]) - AT(z_shift, i)) * AT(z_factor, i);
    EACH(k, READINGS) {
        change[k] = AT(trend, k * (REGRESSORS + 1));
        EACH(i, REGRESSORS) {
            by_z[i] = AT(trend, k * (REGRESSORS + 1) + 1 + i);
            change[k] += by_z[i] * z[i];
        }
#if LAW_CENTRES
        EACH(j, LAW_CENTRES) {
            float distance = 0, pull[REGRESSORS], term;
            EACH(i, REGRESSORS) {
                float offset = AT(law_centres, j * REGRESSORS + i) - z[i];
                pull[i] = AT(law_precisions, k * REGRESSORS + i) * offset;
                distance += pull[i] * offset;
            }
            term = AT(law_weights, k * LAW_CENTRES + j) * gaussian(distance);
            change[k] += term;
            EACH(i, REGRESSORS) by_z[i] += term * pull[i];
        }
#endif
        EACH(i, UNCERTAIN + TAPS) slopes[k][i] = 0;
        EACH(i, REGRESSORS) {
            int function = INDEX(z_function, i), source = INDEX(z_source, i);
            float rate = ANGLES && function ? sine(values[source], 3 - function) : 1;
            slopes[k][source] += by_z[i] * AT(z_factor, i) * rate;
        }
    }
}

static void law_at(const float *x, const float *effect, float *change, float slopes[READINGS][UNCERTAIN + TAPS])
{
    float values[UNCERTAIN + TAPS];
    EACH(i, UNCERTAIN) values[i] = x[i];
    EACH(i, TAPS) values[UNCERTAIN + i] = history(x, effect, INDEX(tapped, i));
    law(values, change, slopes);
}

/* One step of the uncertain state, or of a direction in it, whose entries lie `stride` apart. */
static inline void shift(float *x, int stride, const float *change)
{
    for (int i = MEASURED - 1; i >= READINGS; i--)
        x[i * stride] = i >= 2 * READINGS ? x[(i - READINGS) * stride] : change[i - READINGS];
    EACH(i, READINGS) x[i * stride] += change[i];
#if LAGS
    EACH(i, LAGS) x[(MEASURED + i) * stride] *= AT(poles, i);
#endif
}

static void keep_angles(float *x)
{
    if (ANGLES) EACH(i, READINGS) x[i] = INDEX(is_angle, i) ? wrapped(x[i]) : x[i];
}

static APART void predict(PREFIX_state *state)
{
    float effect[EFFECTS], change[READINGS], slopes[READINGS][UNCERTAIN + TAPS], *x = state->x;
    float *p = state->covariance;
    effects_of(state->action, effect);
    law_at(x, effect, change, slopes);
    EACH(i, READINGS) {
        float wanted = change[i] + (LOADS ? state->load[i] : 0);
        float low = AT(reading_low, i) - x[i], high = AT(reading_high, i) - x[i];
        change[i] = clamp(wanted, low, high);
#if LOADS
        if (low > AT(disproof, i) || high < -AT(disproof, i)) change[i] = wanted;
#endif
    }
    shift(x, 1, change);
#if LAGS
    EACH(i, LAGS) x[MEASURED + i] += (1 - AT(poles, i)) * history(x, effect, INDEX(tapped, i));
#endif
    for (int i = PAST - 1; i >= 0; i--) x[UNCERTAIN + DISTURBANCES + i] = history(x, effect, i);
    keep_angles(x);

    /* The covariance: each column moves as a direction does, and then each row. */
    EACH(side, 2) EACH(line, BELIEF) {
        int stride = side ? 1 : BELIEF;
        float *direction = p + line * (side ? BELIEF : 1);
        EACH(k, READINGS) {
            change[k] = LOADS ? direction[(BELIEF - READINGS + k) * stride] : 0;
            EACH(i, UNCERTAIN) change[k] += slopes[k][i] * direction[i * stride];
        }
        shift(direction, stride, change);
    }
    EACH(k, READINGS) {
        int rows = MEASURED > READINGS ? 2 : 1;
        EACH(i, rows) EACH(j, rows) p[(k + i * READINGS) * BELIEF + k + j * READINGS] += AT(process, k);
#if LOADS
        p[(UNCERTAIN + k) * (BELIEF + 1)] += AT(drift, k);
#endif
    }
}

/* The sensors' errors are independent, so the readings are taken in one at a time. */
static APART void correct(PREFIX_state *state, const float *seen)
{
    float *p = state->covariance, column[BELIEF];
    EACH(k, READINGS) {
        float error = seen[k] - state->x[k], total = clamp(p[k * (BELIEF + 1)], 0, FAR) + AT(sensor, k);
        error = ANGLES && INDEX(is_angle, k) ? wrapped(error) : error;
        EACH(i, BELIEF) column[i] = p[i * BELIEF + k];
        EACH(i, BELIEF) {
            float gain = column[i] / total;
            *(i < UNCERTAIN ? &state->x[i] : &state->load[i - UNCERTAIN]) += gain * error;
            EACH(j, i + 1) {
                /* In this form, an exact sensor's row is free of cancellation. */
                float own = (i == k ? column[j] : column[i]) / total * AT(sensor, k);
                p[i * BELIEF + j] = p[j * BELIEF + i] = i == k || j == k ? own : p[i * BELIEF + j] - gain * column[j];
            }
        }
    }
    keep_angles(state->x);
}

/* Take these readings as they are, after `effect` has long been in force. */
static void start(PREFIX_state *state, const float *seen, const float *effect, float unrest)
{
    EACH(i, MEASURED) state->x[i] = i < READINGS ? seen[i] : 0;
    EACH(i, LAGS + PAST) {
        int input = i % INPUTS, at = i < LAGS ? MEASURED + i : MEASURED + DISTURBANCES + i;
        state->x[at] = input < EFFECTS ? effect[input] : seen[READINGS + input - EFFECTS];
    }
    EACH(i, BELIEF * BELIEF) state->covariance[i] = 0;
    EACH(i, UNCERTAIN) state->covariance[i * (BELIEF + 1)] = AT(first_variance, i) * (i < READINGS ? 1 : unrest * unrest);
}

/* From the observation, in which an angle may be a cosine and a sine, to what the model reads. */
static void readings_of(PREFIX_state *state, const float *observation, float *seen)
{
    EACH(i, READINGS + DISTURBANCES) {
        seen[i] = observation[INDEX(first_source, i)];
#if PAIRS
        if (INDEX(sine_source, i) >= 0) seen[i] = atan2f(observation[INDEX(sine_source, i)], seen[i]);
#endif
    }
    keep_angles(seen);
    EACH(i, DISTURBANCES) state->x[UNCERTAIN + i] = seen[READINGS + i];
}

static int is_lost(const PREFIX_state *state)
{
    int sound = 1;
    EACH(i, UNCERTAIN) sound &= is_number(&state->x[i]);
    EACH(i, BELIEF * BELIEF) sound &= is_number(&state->covariance[i]);
    return !sound;
}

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
