/* The allowed action that is nearest to the wanted one. The two must not overlap. */
HELPER void nearest_option(const float *wanted, float *action)
{
    float nearest = FAR;
    EACH(option, OPTIONS) {
        float distance = 0;
        EACH(i, ACTIONS) {
            float offset = wanted[i] - AT(options, option * ACTIONS + i);
            distance += offset * offset;
        }
        if (distance >= nearest) continue;
        nearest = distance;
        EACH(i, ACTIONS) action[i] = AT(options, option * ACTIONS + i);
    }
}
