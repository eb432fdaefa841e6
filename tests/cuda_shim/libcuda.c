// The native half of a stand-in for NVIDIA's driver: symbol look-up, and a grid of threads.
#include <stdlib.h>
#include <ucontext.h>

void *(*find_function)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
  *function = find_function(name);
  if (found) *found = !*function;
  return 0;
}

enum { MAX_THREADS = 1024, STACK_BYTES = 256 << 10 };
struct { unsigned x; } blockIdx, threadIdx;
static ucontext_t scheduler, threads[MAX_THREADS];
static void (*kernel)(void *), *arguments;
static unsigned ended;

void __syncthreads(void) { swapcontext(&threads[threadIdx.x], &scheduler); }

static void run_thread(void) {
  kernel(arguments);
  ended++;
}

// Threads take turns, last first, from barrier to barrier. Fails if only some of them reach one.
int run_grid(void (*entry)(void *), void *record, unsigned blocks, unsigned size, int has_barriers) {
  static char *stacks;
  if (!stacks) stacks = malloc((size_t)MAX_THREADS * STACK_BYTES);
  kernel = entry, arguments = record;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    if (!has_barriers) {
      for (threadIdx.x = size; threadIdx.x--;) kernel(arguments);
      continue;
    }
    for (unsigned i = 0; i < size; i++) {
      getcontext(&threads[i]);
      threads[i].uc_stack = (stack_t){.ss_sp = stacks + (size_t)i * STACK_BYTES, .ss_size = STACK_BYTES};
      threads[i].uc_link = &scheduler;
      makecontext(&threads[i], run_thread, 0);
    }
    for (ended = 0; !ended;)
      for (threadIdx.x = size; threadIdx.x--;) swapcontext(&scheduler, &threads[threadIdx.x]);
    if (ended != size) return 1;
  }
  return 0;
}
