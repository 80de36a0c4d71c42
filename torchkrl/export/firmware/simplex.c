/* The simplex method for piecewise-linear costs. Its twin is planners/tracking/numba_simplex.py,
 * and `Schedule` in tables.py there says what each name is. */
#define COLUMNS (MOST_STAGES * EFFECTS)
#define TABLEAU_ROWS (COLUMNS + MOST_STAGES * SCHEDULED)
#define VARIABLES (COLUMNS + TABLEAU_ROWS)
#define SLACK 1e-4f
#define LEAST_RATE 1e-4f
#define LEAST_PIVOT 1e-5f
#define MOST_STEPS 4

typedef struct {
    float value[VARIABLES], least[VARIABLES], most[VARIABLES], low[VARIABLES], high[VARIABLES], weight[VARIABLES];
    float rate[COLUMNS], tableau[TABLEAU_ROWS * COLUMNS];
    int16_t basic[TABLEAU_ROWS], free[COLUMNS], ends[MOST_STAGES];
    signed char piece[TABLEAU_ROWS];
    int rows, columns;
} schedule;

/* The piece of its cost on which a variable is, just beyond its value in that direction. */
static int piece_at(const schedule *c, int v, int way)
{
    float value = c->value[v] + (float)way * SLACK;
    return value < c->low[v] ? -1 : value > c->high[v];
}

/* Of that piece in that direction, within the variable's bounds. */
static float end_of(const schedule *c, int v, int piece, int way)
{
    float end = 2 * piece + way < 0 ? c->low[v] : c->high[v];
    return clamp(piece * way > 0 || !(c->weight[v] > 0) ? (float)way * FAR : end, c->least[v], c->most[v]);
}

/* How fast the cost falls as a free variable moves that way, or -FAR if it cannot. */
static float gain_of(const schedule *c, int column, int way)
{
    int v = c->free[column];
    if ((way > 0 ? c->most[v] - c->value[v] : c->value[v] - c->least[v]) <= SLACK) return -FAR;
    return (float)-way * (c->rate[column] + c->weight[v] * (float)piece_at(c, v, way));
}

static void add_rates(schedule *c, int row, int sign)
{
    float slope = (float)(sign * c->piece[row]) * c->weight[c->basic[row]];
    add_scaled(c->rate, c->tableau + row * c->columns, slope, c->piece[row] ? c->columns : 0);
}

/* The free variable of that column becomes basic on that piece, in place of the row's. */
static APART OFTEN void exchange(schedule *c, int row, int column, int piece)
{
    float *pivot = c->tableau + row * c->columns, inverse = 1 / pivot[column];
    int16_t entering = c->free[column];
    add_rates(c, row, -1);
    pivot[column] = -1;
    EACH(j, c->columns) pivot[j] *= -inverse;
    EACH(r, c->rows + 1) {
        float *other = r < c->rows ? c->tableau + r * c->columns : c->rate, entry = other[column];
        if (r == row || !(fabsf(entry) > 0)) continue;
        other[column] = 0;
        add_scaled(other, pivot, entry, c->columns);
    }
    c->free[column] = c->basic[row], c->basic[row] = entering, c->piece[row] = (signed char)piece;
    add_rates(c, row, 1);
}

/* A free variable, until it or a basic one reaches the end of its piece. */
static void move(schedule *c, int column, int way)
{
    int v = c->free[column], piece = piece_at(c, v, way), blocker = -1;
    float length = fabsf(end_of(c, v, piece, way) - c->value[v]), allowed = length;
    EACH(r, c->rows) {
        float speed = (float)way * c->tableau[r * c->columns + column], gap;
        int other = c->basic[r], heading = speed > 0 ? 1 : -1;
        if (!((speed = fabsf(speed)) > LEAST_PIVOT)) continue;
        gap = (float)heading * (end_of(c, other, c->piece[r], heading) - c->value[other]);
        if (gap + SLACK / 2 < allowed * speed) allowed = (gap + SLACK / 2) / speed, length = clamp(gap, 0, FAR) / speed, blocker = r;
    }
    length *= (float)way;
    c->value[v] += length;
    EACH(r, c->rows) c->value[c->basic[r]] += length * c->tableau[r * c->columns + column];
    if (blocker >= 0) exchange(c, blocker, column, piece);
}

/* Narrow the bounds to the points that cost as little as this one. */
static SELDOM void keep_to_best(schedule *c)
{
    EACH(i, c->rows + c->columns) {
        int basic = i < c->rows, v = basic ? c->basic[i] : c->free[i - c->rows];
        float ends[2];
        EACH(side, 2) {
            int way = 2 * side - 1, open = basic || gain_of(c, i - c->rows, way) > -LEAST_RATE;
            ends[side] = open ? end_of(c, v, basic ? c->piece[i] : piece_at(c, v, way), way) : c->value[v];
        }
        c->least[v] = ends[0], c->most[v] = ends[1];
    }
}

/* The cost that the intervals and the weights now give, by Dantzig's rule. */
static APART void minimise(schedule *c)
{
    zero(c->rate, c->columns);
    EACH(r, c->rows) c->piece[r] = (signed char)piece_at(c, c->basic[r], 0), add_rates(c, r, 1);
    EACH(number, MOST_STEPS * (c->rows + c->columns)) {
        float best = LEAST_RATE;
        int chosen = -1;
        EACH(j, 2 * c->columns) {
            float gain = gain_of(c, j / 2, 2 * (j % 2) - 1);
            if (gain > best) best = gain, chosen = j;
        }
        if (chosen < 0) break;
        move(c, chosen / 2, 2 * (chosen % 2) - 1);
    }
    keep_to_best(c);
}
