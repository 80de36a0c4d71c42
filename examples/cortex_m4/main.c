/* Runs controller.c on a bare Cortex-M4 in QEMU's board mps2-an386. The host plays the plant.
 *
 * It sends floats: a command, an observation, setpoints and an action. The answer is the action,
 * the status, the instructions that the command took, and the most bytes of RAM used so far.
 * After a command that looks ahead come a count of rows, a count of floats, and the table itself.
 */
#include <stdint.h>

#include "controller.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define STACK_WORDS 4096
#define TABLE_FLOATS 8192
#define UNTOUCHED 0xdeadbeefu

enum { RESET, STEP, STEP_TO_SETPOINT, APPLIED, SELFTEST, PROFILE, FORECAST, BAND, PRICES };

static uint32_t stack[STACK_WORDS] __attribute__((aligned(8)));

/* A request to the debugger, by semihosting. */
static int host(int request, uint32_t first, const void *second, uint32_t third)
{
    uint32_t arguments[3] = {first, (uint32_t)second, third};
    register int result __asm__("r0") = request;
    register uint32_t *block __asm__("r1") = request == 0x18 ? (uint32_t *)0x20026 : arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
    return result;
}

/* The controller only points to its tables, so they live here. A band's high ends follow its low. */
static float tables[4][TABLE_FLOATS];

static int look_ahead(controller_state *state, int command, int input)
{
    float counts[2], *table = tables[command - PROFILE];
    host(6, input, counts, sizeof counts);
    int rows = (int)counts[0], bytes = 4 * (int)counts[1];
    for (int left = bytes; left > 0;) left = host(6, input, (char *)table + bytes - left, left);
    (void)state, (void)rows;
#if controller_SETPOINTS
    if (command == PROFILE) return controller_profile(state, table, rows);
#endif
#if controller_DISTURBANCES
    if (command == FORECAST) return controller_forecast(state, table, rows);
#endif
#if controller_BANDS
    if (command == BAND) return controller_band(state, table, table + bytes / 8, rows);
#endif
#if controller_PRICES
    if (command == PRICES) return controller_prices(state, table, rows);
#endif
    return -1;
}

__attribute__((noinline)) static void serve(void)
{
    int input = host(1, (uint32_t) ":tt", (void *)0, 3), output = host(1, (uint32_t) ":tt", (void *)4, 3);
    float in[1 + controller_OBSERVATIONS + controller_SETPOINTS + controller_ACTIONS];
    float out[controller_ACTIONS + 3] = {0}, *setpoint = in + 1 + controller_OBSERVATIONS;
    controller_state state;
    uint32_t *top, *deepest;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (deepest = stack; deepest < top; deepest++) *(volatile uint32_t *)deepest = UNTOUCHED;
    while (host(6, input, in, sizeof in) == 0) {
        int command = (int)in[0], status = 0;
        uint32_t started = REGISTER(0xe000e018);
        if (command == RESET) controller_reset(&state);
        else if (command == APPLIED) controller_applied(&state, setpoint + controller_SETPOINTS);
        else if (command == SELFTEST) status = controller_selftest();
        else if (command >= PROFILE) status = look_ahead(&state, command, input);
        else status = controller_step(&state, in + 1, command == STEP ? 0 : setpoint, out);
        /* With -icount shift=0, the 25 MHz timer ticks once in 40 instructions. */
        out[controller_ACTIONS + 1] = (float)(40 * ((started - REGISTER(0xe000e018)) & 0xffffff));
        for (deepest = stack; *deepest == UNTOUCHED;) deepest++;
        out[controller_ACTIONS] = (float)status;
        out[controller_ACTIONS + 2] = (float)(4 * (top - deepest) + sizeof state);
        host(5, output, out, sizeof out);
    }
}

void begin(void)
{
    REGISTER(0xe000ed88) |= 0xfu << 20; /* The floating-point unit. */
    REGISTER(0xe000e014) = 0xffffff, REGISTER(0xe000e010) = 5; /* SysTick, counting down. */
    __asm__ volatile("dsb\nisb");
    serve();
    host(0x18, 0, 0, 0);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*reset)(void);
} vectors = {stack + STACK_WORDS, begin};
