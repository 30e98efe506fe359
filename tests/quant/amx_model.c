/* A model of AMX for processors that lack it: a SIGILL handler decodes each tile instruction and executes it, as
   Intel's manual describes. What the manual makes an exception counts in `faults`. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} Config;

/* `configured` counts the threads that hold a configuration. With `sabotage`, unsigned bytes are read as signed. */
_Atomic long products, faults, configured, sabotage;
static _Thread_local Config config;
static _Thread_local uint8_t tiles[8][16][64];
static struct sigaction previous;

static int usable(int t) { return config.palette && t < 8 && config.rows[t] && config.bytes[t] % 4 == 0; }

static int configure(const Config *given) {
    static const Config none;
    if (!given || !given->palette) given = &none;
    if (given->palette > 1 || given->start_row || memcmp(given->reserved, none.reserved, 14)) return 0;
    for (int t = 0; t < 16; t++)
        if (given->bytes[t] > 64 * (t < 8) || given->rows[t] > 16 || !given->bytes[t] != !given->rows[t]) return 0;
    configured += given->palette - config.palette;
    config = *given;
    memset(tiles, 0, sizeof tiles);
    return 1;
}

static int move(int t, uint8_t *base, int64_t stride, int loads) {
    if (!usable(t)) return 0;
    if (loads) memset(tiles[t], 0, sizeof tiles[t]);
    for (int row = 0; row < config.rows[t]; row++, base += stride)
        memcpy(loads ? tiles[t][row] : base, loads ? base : tiles[t][row], config.bytes[t]);
    return 1;
}

static int tdpbusd(int c, int a, int b) {
    if (!usable(c) || !usable(a) || !usable(b) || c == a || c == b || a == b) return 0;
    if (config.rows[c] != config.rows[a] || config.bytes[c] != config.bytes[b]) return 0;
    if (config.bytes[a] != 4 * config.rows[b]) return 0;
    int is_signed = sabotage;
    for (int m = 0; m < config.rows[c]; m++)
        for (int n = 0; n < config.bytes[c]; n += 4) {
            uint32_t sum;
            memcpy(&sum, &tiles[c][m][n], 4);
            for (int k = 0; k < config.bytes[a]; k++)
                sum += (is_signed ? (int8_t)tiles[a][m][k] : tiles[a][m][k]) * (int8_t)tiles[b][k / 4][n + k % 4];
            memcpy(&tiles[c][m][n], &sum, 4);
        }
    products++;
    return 1;
}

static void handle(int signal, siginfo_t *info, void *context) {
    static const int named[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    int opcode = code[3], prefix = code[2] & 3, done = 0;
    if (code[0] != 0xC4 || (code[1] & 31) != 2 || code[2] & 0x84 || (opcode != 0x49 && opcode != 0x4B && opcode != 0x5E)) {
        sigaction(SIGILL, &previous, 0); /* not VEX.128.0F38.W0 with a tile opcode: it traps again, for good */
        return;
    }
    int high = ~code[1], mod = code[4] >> 6, reg = (code[4] >> 3 & 7) | (high >> 4 & 8), rm = code[4] & 7;
    int has_sib = mod != 3 && rm == 4;
    int64_t base = 0, index = 0;
    if (mod != 3) {
        int sib = has_sib ? *next++ : 0x20 | rm, scaled = (sib >> 3 & 7) | (has_sib ? high >> 3 & 8 : 0);
        int no_base = mod == 0 && (sib & 7) == 5;
        int32_t displacement = mod == 1 ? (int8_t)*next++ : 0;
        if (mod == 2 || no_base) memcpy(&displacement, next, 4), next += 4;
        base = (no_base ? (has_sib ? 0 : (int64_t)next) : registers[named[(sib & 7) | (high >> 2 & 8)]]) + displacement;
        index = scaled == 4 ? 0 : registers[named[scaled]] * (1 << (sib >> 6));
    }
    if (opcode == 0x49 && prefix == NO_PREFIX && reg == 0) /* tilerelease, ldtilecfg */
        done = configure(mod == 3 ? 0 : (const Config *)(base + index));
    else if (opcode == 0x49 && prefix == PREFIX_F2 && mod == 3 && usable(reg)) /* tilezero */
        done = !!memset(tiles[reg], 0, sizeof tiles[reg]);
    else if (opcode == 0x4B && has_sib && prefix >= PREFIX_F3) /* tilestored, tileloadd */
        done = move(reg, (uint8_t *)base, index, prefix == PREFIX_F2);
    else if (opcode == 0x5E && prefix == PREFIX_66 && mod == 3)
        done = tdpbusd(reg, rm | (high >> 2 & 8), ~code[2] >> 3 & 15);
    faults += !done;
    registers[REG_RIP] = (greg_t)next;
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, &previous); }

void uninstall(void) { sigaction(SIGILL, &previous, 0); }
