/* Of entry i of an observation: whether it is far from the data, and whether it is past a limit. */
SHARED int is_far(int i, float value) { return value < AT(known_low, i) || value > AT(known_high, i); }

HELPER int is_past(int i, float value)
{
    value = LIMITS && INDEX(wraps, i) ? wrapped(value) : value;
    return LIMITS && (value < AT(declared_low, i) || value > AT(declared_high, i));
}
