/* The extended Kalman filter, with a load or with none. Its twin is models/numba_filter.py. */
#define BELIEF (UNCERTAIN + LOADS)
/* The state holds the covariance's lower triangle, row by row. */
#define LOWER(i, j) ((i) * ((i) + 1) / 2 + (j))
#define EITHER(i, j) ((i) > (j) ? LOWER(i, j) : LOWER(j, i))

/* To the change, which then stays within any bounds that the readings have not disproved. */
static void add_load(const float *x, const float *load, scratch *s)
{
    EACH(k, READINGS) {
        float low = AT(reading_low, k) - x[k], high = AT(reading_high, k) - x[k];
        s->change[k] += LOADS ? load[k] : 0;
        if (BOUNDED && (!LOADS || (low <= AT(disproof, k) && high >= -AT(disproof, k))))
            s->change[k] = clamp(s->change[k], low, high);
    }
}

/* One step on, under the action in force. */
static APART SELDOM void predict(PREFIX_state *state)
{
    float *x = state->x, p[BELIEF * BELIEF], forcing[READINGS * BELIEF];
    scratch s;
    effects_of(state->action, s.effect);
    law_at(state, &s);
    add_load(x, state->load, &s);
    step_uncertain(x, s.change, &s);
    for (int i = STATE_SIZE - UNCERTAIN - DISTURBANCES - 1; i >= 0; i--)
        x[UNCERTAIN + DISTURBANCES + i] = history(x, s.effect, i);
    keep_angles(x);

    /* Each column of the covariance moves as a direction does, and then each row. */
    EACH(i, BELIEF) EACH(j, BELIEF) p[i * BELIEF + j] = state->covariance[EITHER(i, j)];
    EACH(side, 2) {
        EACH(i, READINGS * BELIEF) forcing[i] = LOADS ? p[(BELIEF - READINGS) * BELIEF + i] : 0;
        step_directions(p, BELIEF, BELIEF, forcing, &s);
        EACH(i, BELIEF) EACH(j, i) {
            float entry = p[i * BELIEF + j];
            p[i * BELIEF + j] = p[j * BELIEF + i], p[j * BELIEF + i] = entry;
        }
    }
    EACH(k, READINGS) EACH(other, READINGS) {
        int rows = MEASURED > READINGS ? 2 : 1;
        EACH(i, rows) EACH(j, rows) p[(k + i * READINGS) * BELIEF + other + j * READINGS] += AT(process, k * READINGS + other);
        if (LOADS) p[(UNCERTAIN + k) * BELIEF + UNCERTAIN + other] += AT(drift, k * READINGS + other);
    }
    EACH(i, BELIEF) EACH(j, i + 1) state->covariance[LOWER(i, j)] = p[i * BELIEF + j];
}

#if LOADS
/* Move to any reading that has jumped. No load does that, so the plant goes on as it did. */
static APART SELDOM void rebase(PREFIX_state *state, const float *seen, const unsigned char *known, const float *most)
{
    int jumped = 0;
    scratch s;
    effects_of(state->action, s.effect);
    EACH(k, READINGS) jumped |= known[k] && fabsf(seen[k] - state->x[k]) > AT(most, k);
    EACH(after, jumped ? 2 : 0) {
        law_at(state, &s);
        EACH(k, READINGS) {
            state->load[k] += after ? -s.change[k] : s.change[k];
            if (known[k] && fabsf(seen[k] - state->x[k]) > AT(most, k)) state->x[k] = seen[k];
        }
    }
}
#endif

HELPER float variance_of(const PREFIX_state *state, int k)
{
    return clamp(state->covariance[LOWER(k, k)], 0, FAR);
}

/* The sensors' errors are independent, so the `known` readings are taken in one at a time. */
static APART SELDOM void correct(PREFIX_state *state, const float *seen, const unsigned char *known)
{
    float *p = state->covariance, column[BELIEF];
    EACH(k, READINGS) if (known[k]) {
        float error = apart(k, seen[k], state->x[k]), total = variance_of(state, k) + AT(sensor, k);
        EACH(i, BELIEF) column[i] = p[EITHER(i, k)];
        EACH(i, BELIEF) {
            float gain = column[i] / total;
            *(i < UNCERTAIN ? &state->x[i] : &state->load[i - UNCERTAIN]) += gain * error;
            EACH(j, i + 1) {
                /* In this form, an exact sensor's row is free of cancellation. */
                float own = (i == k ? column[j] : column[i]) / total * AT(sensor, k);
                p[LOWER(i, j)] = i == k || j == k ? own : p[LOWER(i, j)] - gain * column[j];
            }
        }
    }
    EACH(i, DISTURBANCES) state->x[UNCERTAIN + i] = seen[READINGS + i];
    keep_angles(state->x);
}

/* At rest under the scratch's effect, with whatever load that takes. */
static void start(PREFIX_state *state, const float *seen, scratch *s)
{
    put_at_rest(state->x, seen, s->effect);
    EACH(i, LOWER(BELIEF, 0)) state->covariance[i] = STEADY ? AT(steady, i) : 0;
    EACH(i, STEADY ? 0 : UNCERTAIN) state->covariance[LOWER(i, i)] = AT(start_variance, i);
    if (LOADS) law_at(state, s);
    EACH(k, LOADS) {
        state->load[k] = -s->change[k];
        if (!STEADY) state->covariance[LOWER(UNCERTAIN + k, UNCERTAIN + k)] = s->change[k] * s->change[k] + AT(start_load_variance, k);
    }
}

static int is_lost(const PREFIX_state *state)
{
    int sound = 1;
    EACH(i, UNCERTAIN) sound &= is_number(&state->x[i]);
    EACH(i, LOWER(BELIEF, 0)) sound &= is_number(&state->covariance[i]);
    return !sound;
}
