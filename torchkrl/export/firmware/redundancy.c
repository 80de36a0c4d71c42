/* A trade is a move of a few actions that leaves the outputs at rest. All here is in shares. */
static inline float part(int trade, int i) { return AT(trades, trade * ACTIONS + i); }

/* How far action i is from idle along a trade in which it has a part. */
static inline float along(const float *shares, int trade, int i)
{
    return (shares[i] - AT(idle_share, i)) / part(trade, i);
}

/* Whether the others of some trade would cancel this action, so that it should be idle. */
static int is_opposed(const float *shares, int action)
{
    EACH(trade, TRADES) EACH(side, 2) {
        float way = side ? 1.0f : -1.0f, own;
        int last = 1;
        if (fabsf(part(trade, action)) <= 0 || (own = way * along(shares, trade, action)) < -1e-6f) continue;
        EACH(i, ACTIONS) if (i != action && fabsf(part(trade, i)) > 0)
            last &= way * along(shares, trade, i) > clamp(own, 1e-6f, FAR);
        if (last) return 1;
    }
    return 0;
}

/* A little nearer to the preferred shares, by trades that make no actions cancel. */
static void move_towards(float *shares, const float *preferred)
{
    EACH(trade, TRADES) {
        float length = 0, moved[ACTIONS], least = FAR, most = -FAR;
        EACH(i, ACTIONS) length += (preferred[i] - shares[i]) * part(trade, i) / HORIZON;
        EACH(i, ACTIONS) if (fabsf(part(trade, i)) > 0)
            length = (clamp(shares[i] + length * part(trade, i), 0, 1) - shares[i]) / part(trade, i);
        EACH(i, ACTIONS) moved[i] = shares[i] + length * part(trade, i);
        EACH(i, ACTIONS) if (fabsf(part(trade, i)) > 0) {
            least = clamp(along(moved, trade, i), -FAR, least);
            most = clamp(along(moved, trade, i), most, FAR);
        }
        if (least <= 0 && most >= 0) memcpy(shares, moved, sizeof moved);
    }
}
