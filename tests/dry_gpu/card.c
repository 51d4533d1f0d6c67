/* Memory is counted, small copies are real, and kernels do nothing. */
#define _GNU_SOURCE
#include "card.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda.h"

enum { MOST_CARDS = 8, MOST_BLOCKS = 65536, CONTEXT_MIB = 102, LARGEST_REAL_COPY = 8 << 20 };
enum { FIRST_CONTEXT = 0x100, CONTEXT_STRIDE = 16, MOST_CONDITIONS = 100 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { void *pointer; size_t size; int device; } blocks[MOST_BLOCKS];
static size_t used[MOST_CARDS];
static __thread void *context;

/* Python reads this, in the order of `Counters`. */
struct { long launches, copies_to_card, bytes_to_card, copies_to_host, bytes_to_host; } dry_counters;

static long setting(const char *name) {
  const char *value = getenv(name);
  return value ? atol(value) : 0;
}

int card_count(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible || !*visible || *visible == '-') return 0;
  int count = 1;
  for (; *visible; visible++) count += *visible == ',';
  return count;
}

size_t card_total(void) { return (size_t)setting("DRY_GPU_MIB") << 20; }

long card_free(void) {
  return card_total() - ((setting("DRY_GPU_TAKEN_MIB") + CONTEXT_MIB) << 20) - used[card_current()];
}

/* A T4's, but for the compute capability. */
int card_attribute(int attribute) {
  switch (attribute) {
#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
    IS(COMPUTE_CAPABILITY_MAJOR): return setting("DRY_GPU_CC") / 10;
    IS(COMPUTE_CAPABILITY_MINOR): return setting("DRY_GPU_CC") % 10;
    IS(MAX_THREADS_PER_BLOCK): IS(MAX_THREADS_PER_MULTIPROCESSOR):
    IS(MAX_BLOCK_DIM_X): IS(MAX_BLOCK_DIM_Y): return 1024;
    IS(MAX_BLOCK_DIM_Z): return 64;
    IS(MAX_GRID_DIM_X): return 2147483647;
    IS(MAX_GRID_DIM_Y): IS(MAX_GRID_DIM_Z): return 65535;
    IS(MAX_SHARED_MEMORY_PER_BLOCK): return 49152;
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR):
    IS(MAX_REGISTERS_PER_BLOCK): IS(MAX_REGISTERS_PER_MULTIPROCESSOR):
    IS(TOTAL_CONSTANT_MEMORY): return 65536;
    IS(WARP_SIZE): return 32;
    IS(CLOCK_RATE): return 1590000;
    IS(MEMORY_CLOCK_RATE): return 5001000;
    IS(GLOBAL_MEMORY_BUS_WIDTH): return 256;
    IS(MULTIPROCESSOR_COUNT): return 40;
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR): return 16;
    IS(L2_CACHE_SIZE): return 4 << 20;
    IS(UNIFIED_ADDRESSING): IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED): return 1;
    default: return 0;
  }
}

void *card_context(void) { return context; }
void card_set_context(void *given) { context = given; }
void card_select(int device) { context = (void *)(long)(FIRST_CONTEXT + CONTEXT_STRIDE * device); }
int card_current(void) { return context ? ((long)context - FIRST_CONTEXT) / CONTEXT_STRIDE : 0; }

/* Pages that nothing touches cost the host nothing. */
int card_allocate(void **pointer, size_t size) {
  if ((long)size > card_free()) return OUT_OF_MEMORY;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, index = 0;
  *pointer = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return OUT_OF_MEMORY;
  pthread_mutex_lock(&lock);
  while (blocks[index].pointer) index++;
  blocks[index].pointer = *pointer;
  blocks[index].size = size;
  blocks[index].device = card_current();
  used[card_current()] += size;
  pthread_mutex_unlock(&lock);
  return OK;
}

int card_release(void *pointer) {
  pthread_mutex_lock(&lock);
  for (int index = 0; pointer && index < MOST_BLOCKS; index++) {
    if (blocks[index].pointer != pointer) continue;
    munmap(pointer, blocks[index].size + 1);
    used[blocks[index].device] -= blocks[index].size;
    blocks[index].pointer = NULL;
    break;
  }
  pthread_mutex_unlock(&lock);
  return OK;
}

/* No kernel computes the condition of a compiled loop, so it may never turn false by itself. */
static int is_endless(size_t size, enum direction direction) {
  static long conditions_read;
  if (direction == TO_CARD) conditions_read = 0;
  return direction == TO_HOST && size == 1 && ++conditions_read > MOST_CONDITIONS;
}

int card_copy(void *target, const void *source, size_t size, enum direction direction) {
  if (direction == TO_CARD) {
    __sync_add_and_fetch(&dry_counters.copies_to_card, 1);
    __sync_add_and_fetch(&dry_counters.bytes_to_card, size);
  } else if (direction == TO_HOST) {
    __sync_add_and_fetch(&dry_counters.copies_to_host, 1);
    __sync_add_and_fetch(&dry_counters.bytes_to_host, size);
  }
  if (size < LARGEST_REAL_COPY) memmove(target, source, size);
  if (is_endless(size, direction)) *(char *)target = 0;
  return OK;
}

int card_launch(void) {
  __sync_add_and_fetch(&dry_counters.launches, 1);
  return OK;
}

/* Streams, events, modules and descriptors need only be distinct. */
int new_handle(void *handle) {
  static long last = 0x1000;
  *(long *)handle = __sync_add_and_fetch(&last, 64);
  return OK;
}
