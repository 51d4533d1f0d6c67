/* libcudart. A function lists its arguments only up to the last one that it uses. */
#include <stdlib.h>
#include <string.h>

#include "card.h"
#include "driver_types.h"

int cudaRuntimeGetVersion(int *version) { *version = CUDA_12_8; return OK; }
int cudaDriverGetVersion(int *version) { *version = CUDA_12_8; return OK; }
int cudaGetDeviceCount(int *count) { return (*count = card_count()) ? OK : NO_DEVICE; }
int cudaGetDevice(int *device) { *device = card_current(); return OK; }
int cudaSetDevice(int device) { card_select(device); return OK; }
int cudaDeviceGetAttribute(int *value, int name) { *value = card_attribute(name); return OK; }

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
  memset(card, 0, sizeof *card);
  strcpy(card->name, "Dry GPU");
  card->totalGlobalMem = card_total();
  card->major = card_attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = card_attribute(cudaDevAttrComputeCapabilityMinor);
  card->warpSize = card_attribute(cudaDevAttrWarpSize);
  card->multiProcessorCount = card_attribute(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerBlock = card_attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = card_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->sharedMemPerBlock = card_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = card_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = card_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = card_attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = card_attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = card_attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = card_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return OK;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *card) { return cudaGetDeviceProperties(card); }

/* Memory */

int cudaMalloc(void **pointer, size_t size) { return card_allocate(pointer, size); }
int cudaFree(void *pointer) { return card_release(pointer); }
int cudaMallocHost(void **at, size_t size) { return posix_memalign(at, 4096, size) ? OUT_OF_MEMORY : OK; }
int cudaHostAlloc(void **at, size_t size) { return cudaMallocHost(at, size); }
int cudaMemcpy(void *to, void *from, size_t size, int kind) { return card_copy(to, from, size, kind); }
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) { return card_copy(to, from, size, kind); }

int cudaMemGetInfo(size_t *free, size_t *total) {
  *free = card_free();
  *total = card_total();
  return OK;
}

/* Streams and kernels */

int cudaStreamCreateWithFlags(void **stream) { return new_handle(stream); }
int cudaEventCreateWithFlags(void **event) { return new_handle(event); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return OK; }
int cudaGetFuncBySymbol(void **function) { return new_handle(function); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 1; return OK; }
int cudaLaunchKernel(void) { return card_launch(); }
void **__cudaRegisterFatBinary(void) { return calloc(1, 64); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
  kernel->maxThreadsPerBlock = 1024;
  kernel->ptxVersion = kernel->binaryVersion = 70;
  kernel->sharedSizeBytes = 0;
  kernel->numRegs = 32;
  return OK;
}

int __cudaPopCallConfiguration(int *grid, int *block, size_t *shared, void **stream) {
  for (int axis = 0; axis < 3; axis++) grid[axis] = block[axis] = 1;
  *shared = 0;
  *stream = NULL;
  return OK;
}

const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "error"; }
const char *cudaGetErrorName(int error) { return "error"; }
