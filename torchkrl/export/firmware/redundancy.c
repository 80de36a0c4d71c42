/* Planning with actions to spare. Its twin is planners/tracking/numba_redundancy.py.
 * A trade is a move of a few actions that leaves the outputs at rest. All here is in shares. */
#define PART(trade, i) AT(trades, (trade) * EFFECTS + (i))

/* How far action i is from idle along a trade in which it has a part. */
HELPER float along(float share, int trade, int i) { return (share - AT(idle_share, i)) / PART(trade, i); }

/* Whether the others of some trade would cancel this action, so that it should be idle. */
static int is_opposed(const float *shares, int action)
{
    EACH(trade, TRADES) EACH(side, INDEX(idles, trade) && fabsf(PART(trade, action)) > 0 ? 2 : 0) {
        float way = side ? 1.0f : -1.0f, own = way * along(shares[action], trade, action);
        int last = own >= -1e-6f;
        EACH(i, EFFECTS) if (i != action && fabsf(PART(trade, i)) > 0)
            last &= way * along(shares[i], trade, i) > clamp(own, 1e-6f, FAR);
        if (last) return 1;
    }
    return 0;
}

/* A little nearer to the preferred shares, by trades that make no actions cancel. */
static void move_towards(float *shares, const float *preferred)
{
    EACH(trade, TRADES) {
        float length = 0, least = FAR, most = -FAR;
        EACH(i, EFFECTS) length += (preferred[i] - shares[i]) * AT(pulls, trade * EFFECTS + i);
        EACH(i, EFFECTS) if (fabsf(PART(trade, i)) > 0)
            length = (clamp(shares[i] + length * PART(trade, i), 0, 1) - shares[i]) / PART(trade, i);
        EACH(i, EFFECTS) if (fabsf(PART(trade, i)) > 0) {
            float distance = along(shares[i] + length * PART(trade, i), trade, i);
            least = clamp(distance, -FAR, least), most = clamp(distance, most, FAR);
        }
        if ((least <= 0 && most >= 0) || !INDEX(idles, trade)) EACH(i, EFFECTS) shares[i] += length * PART(trade, i);
    }
}

/* The cost of how far each block is from these shares along each trade. */
HELPER void add_split(const PREFIX_state *state, const float *split, programme *q)
{
    EACH(block, BLOCKS) EACH(trade, TRADES) {
        int at = block * EFFECTS;
        float distance = 0;
        EACH(i, EFFECTS) distance += PART(trade, i) * (state->plan[at + i] - split[i]);
        EACH(i, EFFECTS) {
            float own = SWITCHING * AT(block_lengths, block) * PART(trade, i) / (1 + SURPLUS(state, i));
            q->slope[at + i] += own * distance;
            EACH(j, i + 1) q->hessian[packed(at + i, at + j)] += own * PART(trade, j) / (1 + SURPLUS(state, j));
        }
    }
}
