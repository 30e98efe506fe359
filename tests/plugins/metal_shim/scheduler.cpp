// Runs a grid on one core. Where threads cooperate each is a coroutine, which runs until it has to wait.
// SIMD-groups take turns, each going as far as it can, so a missing barrier gives a wrong result.
#include <setjmp.h>
#include <ucontext.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

typedef void (*Thread)(void** buffers, const unsigned* group, unsigned own);
enum Outcome { FINE, DIVERGENT_BARRIER, INACTIVE_LANE, DIVERGENT_PRODUCT };

namespace {

constexpr unsigned WIDTH = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 19;
enum State { READY, AT_BARRIER, AT_SHUFFLE, AT_PRODUCT, DONE };

struct Fiber {
  jmp_buf paused;
  bool started;
  State state;
  unsigned offered, lane, received;
  const float* factors;  // this lane's two elements of A, then of B
  float* sums;
} fibers[MAX_THREADS];
alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
jmp_buf scheduler;
Thread thread;
void** buffers;
unsigned group[3], own;

// swapcontext makes a system call each time, so it only starts a fiber, and _longjmp does the switching.
void wait_as(State state) {
  fibers[own].state = state;
  if (!_setjmp(fibers[own].paused)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    thread(buffers, group, own);
    wait_as(DONE);
  }
}

void resume(unsigned index) {
  own = index;
  if (_setjmp(scheduler)) return;
  if (fibers[own].started) _longjmp(fibers[own].paused, 1);
  fibers[own].started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[own], 0, STACK_BYTES};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

// Lane 4 * row + column / 2 holds an element of an 8x8 matrix.
void multiply(Fiber* lanes) {
  for (unsigned row = 0; row < 8; row++)
    for (unsigned column = 0; column < 8; column++)
      for (unsigned k = 0; k < 8; k++)
        lanes[4 * row + column / 2].sums[column % 2] +=
            lanes[4 * row + k / 2].factors[k % 2] * lanes[4 * k + column / 2].factors[2 + column % 2];
}

// Until each of its lanes is done or at a barrier.
Outcome run_simd_group(unsigned first, unsigned end) {
  for (bool waited = true; waited;) {
    waited = false;
    for (unsigned i = first; i < end; i++)
      if (fibers[i].state == READY) resume(i);
    for (unsigned i = first; i < end; i++) {
      if (fibers[i].state != AT_SHUFFLE) continue;
      unsigned source = first + fibers[i].lane;
      if (source >= end || fibers[source].state != AT_SHUFFLE) return INACTIVE_LANE;
      fibers[i].received = fibers[source].offered;
    }
    unsigned multiplying = 0;
    for (unsigned i = first; i < end; i++) multiplying += fibers[i].state == AT_PRODUCT;
    if (multiplying == WIDTH)
      multiply(fibers + first);
    else if (multiplying)
      return DIVERGENT_PRODUCT;
    for (unsigned i = first; i < end; i++)
      if (fibers[i].state == AT_SHUFFLE || fibers[i].state == AT_PRODUCT) fibers[i].state = READY, waited = true;
  }
  return FINE;
}

Outcome run_group(unsigned size) {
  for (;;) {
    for (unsigned i = 0; i < size; i++) fibers[i].state = READY;
    for (unsigned first = 0; first < size; first += WIDTH)
      if (Outcome bad = run_simd_group(first, first + WIDTH < size ? first + WIDTH : size)) return bad;
    unsigned done = 0;
    for (unsigned i = 0; i < size; i++) done += fibers[i].state == DONE;
    if (done) return done == size ? FINE : DIVERGENT_BARRIER;
  }
}

Outcome run_grid(const unsigned* grid, unsigned size, bool cooperates) {
  for (group[2] = 0; group[2] < grid[2]; group[2]++)
    for (group[1] = 0; group[1] < grid[1]; group[1]++)
      for (group[0] = 0; group[0] < grid[0]; group[0]++) {
        if (!cooperates)
          for (unsigned i = 0; i < size; i++) thread(buffers, group, i);
        else if (Outcome bad = run_group(size))
          return bad;
      }
  return FINE;
}

}  // namespace

extern "C" void shim_barrier() { wait_as(AT_BARRIER); }

extern "C" unsigned shim_shuffle(unsigned value, unsigned lane) {
  fibers[own].offered = value;
  fibers[own].lane = lane;
  wait_as(AT_SHUFFLE);
  return fibers[own].received;
}

extern "C" unsigned shim_lane() { return own % WIDTH; }

extern "C" void shim_multiply(const float* factors, float* sums) {
  fibers[own].factors = factors;
  fibers[own].sums = sums;
  wait_as(AT_PRODUCT);
}

extern "C" bool shim_fails_spuriously() {
  static unsigned calls;
  return calls++ % 2 == 0;
}

extern "C" int shim_dispatch(Thread body, void** bound, const unsigned* grid, unsigned size, bool cooperates) {
  thread = body;
  buffers = bound;
#if defined(__x86_64__)
  unsigned modes = _mm_getcsr();
  _mm_setcsr(modes | 0x8040);  // Apple's GPUs flush subnormal floats to zero
#endif
  Outcome outcome = run_grid(grid, size, cooperates);
#if defined(__x86_64__)
  _mm_setcsr(modes);
#endif
  if (outcome)
    for (Fiber& fiber : fibers) fiber.started = false;
  return outcome;
}
