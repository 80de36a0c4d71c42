/* The caller's tables of what is to come. Their twin is policies/preview.py. */
static SELDOM int are_numbers(const float *rows, int count)
{
    EACH(i, count) if (!is_number(&rows[i])) return 0;
    return count >= 0;
}

HELPER int take(PREFIX_table *table, const float *rows, int count, int width)
{
    if (!are_numbers(rows, count * width)) return PREFIX_BAD_SETPOINT;
    table->rows = rows, table->count = count;
    return 0;
}

SELDOM int PREFIX_profile(PREFIX_state *state, const float *setpoints, int rows) { return take(&state->profile, setpoints, rows, PREFIX_SETPOINTS); }

#if DISTURBANCES
SELDOM int PREFIX_forecast(PREFIX_state *state, const float *disturbances, int rows) { return take(&state->forecast, disturbances, rows, DISTURBANCES); }
#endif

#if PRICED
SELDOM int PREFIX_prices(PREFIX_state *state, const float *prices, int rows) { return take(&state->prices, prices, rows, EFFECTS); }
#endif

#if BANDS
SELDOM int PREFIX_band(PREFIX_state *state, const float *low, const float *high, int rows)
{
    if (!are_numbers(low, rows * BANDS) || !are_numbers(high, rows * BANDS)) return PREFIX_BAD_SETPOINT;
    EACH(i, rows * BANDS) if (low[i] > high[i]) return PREFIX_BAD_SETPOINT;
    state->band_low.rows = low, state->band_high.rows = high, state->band_low.count = state->band_high.count = rows;
    return 0;
}
#endif

/* By a row. A table's last row holds. */
HELPER void advance(PREFIX_state *state)
{
#define ADVANCE(table, width) if (state->table.count > 1) state->table.rows += width, state->table.count--;
    EACH_TABLE(ADVANCE)
}
