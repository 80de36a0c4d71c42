/* The policy: a sum of Gaussians of the inputs, once those are within the box that it was fitted in. */
static void imitate(const float *input, float *action)
{
    float x[DIMS], output[OUTPUTS] = {0};
    EACH(i, DIMS) {
        int function = INDEX(x_function, i);
        float offset = input[INDEX(x_source, i)] - AT(x_middle, i);
        offset = clamp(ANGLES && function ? wrapped(offset) : offset, -AT(x_radius, i), AT(x_radius, i));
        x[i] = (through(function, AT(x_middle, i) + offset) - AT(x_shift, i)) * AT(x_factor, i);
    }
    EACH(feature, FEATURES) {
        int tag = INDEX(tags, feature), kind = tag / (OUTPUTS + 1), owner = tag % (OUTPUTS + 1);
        float distance = 0, term;
        EACH(i, DIMS) {
            float offset = x[i] - AT(centres, feature * DIMS + i);
            distance += AT(precisions, kind * DIMS + i) * offset * offset;
        }
        term = AT(weights, feature) * gaussian(distance);
        EACH(i, OUTPUTS) output[i] += owner == OUTPUTS || owner == i ? term : 0;
    }
#if CANDIDATES
    int best = 0;
    EACH(i, OUTPUTS) best = output[i] > output[best] ? i : best;
    EACH(i, ACTIONS) action[i] = AT(candidates, best * ACTIONS + i);
#else
    EACH(i, ACTIONS) {
        float low = AT(action_low, i), high = AT(action_high, i);
        action[i] = clamp(low + (high - low) * (output[i] + 1) / 2, low, high);
    }
#endif
}
