/* A primal active-set method. Its twin is planners/tracking/numba_qp.py. */
#define UNKNOWNS (BLOCKS * EFFECTS)
#define TRIANGLE (UNKNOWNS * (UNKNOWNS + 1) / 2)
#define LIMIT_ROWS (SAMPLES * LIMITED)
#define ROWS (LIMIT_ROWS + BOUNDED_MOVES)
#define IS_MOVE(r) (!LIMITED || (BOUNDED_MOVES && (r) >= LIMIT_ROWS))
/* Only the first unknowns have acted by a sample, so a reading's responses to them are ragged. */
#define KNOWN(sample) (INDEX(sample_starts, (sample) + 1) - INDEX(sample_starts, sample))
#define RESPONSE(reading, sample) ((reading) * RESPONSES + INDEX(sample_starts, sample))
/* A linear law's are the same for every plan. If TABULATED, they are in flash. */
#define ROW(q, j, sample) (TABULATED ? responses + RESPONSE(INDEX(limited, j), sample) : (q)->rows + RESPONSE(j, sample))
#define ENTRY(row, i) (TABULATED ? AT(row, i) : (row)[i])
#define ON_BOUND 1e-6f
#define ON_LIMIT 1e-4f

/* Minimise d' hessian d + 2 slope' d, plus the square of how far each of `rows` times d lies outside
 * `below` to `above`, for the change d of a plan that stays within `least` and `most`.
 * A row is a limited reading's responses at a sample. It counts times its entry of `limit_scales`.
 * After those come the moves between blocks, which count times MOVE_SCALE. */
typedef struct {
    float hessian[TRIANGLE], slope[UNKNOWNS], least[UNKNOWNS], most[UNKNOWNS];
    float rows[SOME(TABULATED ? 0 : LIMITED * RESPONSES)], below[SOME(ROWS)], above[SOME(ROWS)];
} programme;

HELPER int packed(int i, int j) { return i > j ? i * (i + 1) / 2 + j : j * (j + 1) / 2 + i; }

static OFTEN void add_outer(float *matrix, const float *vector, float weight, int count)
{
    EACH(i, count) {
        float scaled = weight * vector[i];
        EACH(j, i + 1) *matrix++ += scaled * vector[j];
    }
}

static void clear(programme *q)
{
    zero(q->hessian, TRIANGLE);
    zero(q->slope, UNKNOWNS);
}

/* Of a row of responses times `scale`: `weight` times its square, and `pull` times itself. */
static APART OFTEN void add_square(programme *q, const float *row, float scale, float weight, float pull, int known)
{
    float entries[UNKNOWNS];
    EACH(i, known) entries[i] = scale * ENTRY(row, i), q->slope[i] += pull * entries[i];
    add_outer(q->hessian, entries, weight, known);
}

/* The same for the move to unknown i, from the block before it or from the last action. */
static void add_move(programme *q, int i, float weight, float pull)
{
    q->hessian[packed(i, i)] += weight, q->slope[i] += pull;
    if (i < EFFECTS) return;
    q->hessian[packed(i - EFFECTS, i - EFFECTS)] += weight, q->slope[i - EFFECTS] -= pull;
    q->hessian[packed(i, i - EFFECTS)] -= weight;
}

static APART OFTEN float row_times(const programme *q, int r, const float *step)
{
    if (IS_MOVE(r)) return MOVE_SCALE * (step[r - LIMIT_ROWS + EFFECTS] - step[r - LIMIT_ROWS]);
    int sample = r / SOME(LIMITED);
    const float *row = ROW(q, r % SOME(LIMITED), sample);
    float total = 0;
    EACH(i, KNOWN(sample)) total += ENTRY(row, i) * step[i];
    return AT(limit_scales, r) * total;
}

/* While a row is past a limit, its square is part of the hessian and the slope. Side 1 is above. */
static APART void change_side(programme *q, int r, signed char *side, int now)
{
    int sample = r / SOME(LIMITED), was = side[r];
    float pull = (float)((was > 0) - (now > 0)) * q->above[r] + (float)((was < 0) - (now < 0)) * q->below[r];
    float weight = (float)(!was - !now);
    if (IS_MOVE(r)) add_move(q, r - LIMIT_ROWS + EFFECTS, MOVE_SCALE * MOVE_SCALE * weight, MOVE_SCALE * pull);
    else add_square(q, ROW(q, r % SOME(LIMITED), sample), AT(limit_scales, r), weight, pull, KNOWN(sample));
    side[r] = (signed char)now;
}

/* How far unknown i can go in the direction of `way`. */
static float room(const programme *q, const float *plan, int i, float way)
{
    return clamp(way < 0 ? plan[i] - q->least[i] : q->most[i] - plan[i], 0, 1);
}

/* From minus the gradient in `step`, in the unknowns that are not held, by L D L'. */
static APART OFTEN void newton_step(const float *hessian, float *step, const signed char *held, int size)
{
    float factor[TRIANGLE], *row = factor;
    for (int i = 0; i < size; row += ++i, hessian += i) {
        float whole = held[i] ? 1 : hessian[i], pivot = whole, total = held[i] ? 0 : step[i];
        const float *other = factor;
        /* Until the row is complete, it holds L D. */
        for (int j = 0; j < i; other += ++j) row[j] = held[i] || held[j] ? 0 : hessian[j] - product(row, other, j);
        other = factor;
        for (int j = 0; j < i; other += ++j) {
            float entry = row[j] * other[j];
            pivot -= entry * row[j], total -= entry * step[j];
            row[j] = entry;
        }
        row[i] = 1 / clamp(pivot, 1e-6f * whole + 1e-20f, FAR), step[i] = total;
    }
    EACH(i, size) step[i] *= factor[packed(i, i)];
    for (int i = size - 1; i >= 0; i--) add_scaled(step, factor + packed(i, 0), -step[i], i);
}

/* For the first `size` unknowns. Each step goes as far as the first bound or limit. */
static APART OFTEN void solve(programme *q, float *plan, int size, int rows)
{
    float step[UNKNOWNS], rates[SOME(ROWS)];
    signed char held[UNKNOWNS] = {0}, side[SOME(ROWS)] = {0};
    int blocked = 0;
    EACH(number, NEWTON_STEPS) {
        int released = !number, blocker = -1, way = 0;
        float length = 1;
        const float *entry = q->hessian;
        EACH(r, ROWS && !blocked ? rows : 0) {
            int now = q->above[r] < ON_LIMIT ? 1 : q->below[r] > -ON_LIMIT ? -1 : 0;
            if (now != side[r]) change_side(q, r, side, now), released = 1;
        }
        EACH(i, size) step[i] = -q->slope[i];
        EACH(i, blocked ? 0 : size) {
            int stays = room(q, plan, i, step[i]) <= ON_BOUND;
            released |= held[i] && !stays;
            held[i] = (signed char)stays;
        }
        if (!(blocked || released)) break;
        newton_step(q->hessian, step, held, size);
        EACH(i, size) {
            float gap = room(q, plan, i, step[i]);
            if (!is_number(&step[i])) return;
            if (gap < fabsf(step[i]) * length) length = gap / fabsf(step[i]), blocker = i;
        }
        EACH(r, ROWS ? rows : 0) {
            float rate = rates[r] = row_times(q, r, step);
            if (side[r]) continue;
            float gap = clamp(rate > 0 ? q->above[r] : -q->below[r], 0, FAR);
            if (gap < fabsf(rate) * length) length = gap / fabsf(rate), blocker = size + r, way = rate > 0 ? 1 : -1;
        }
        EACH(i, size) {
            float own = step[i] *= length, total = 0;
            EACH(j, i) total += entry[j] * step[j], q->slope[j] += entry[j] * own;
            q->slope[i] += total + entry[i] * own, plan[i] += own;
            entry += i + 1;
        }
        EACH(r, ROWS ? rows : 0) q->below[r] -= length * rates[r], q->above[r] -= length * rates[r];
        blocked = blocker >= 0;
        if (ROWS && blocker >= size) change_side(q, blocker - size, side, way);
        else if (blocked) held[blocker] = 1;
    }
}
