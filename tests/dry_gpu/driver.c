/* libcuda. Whatever is not defined here succeeds and does nothing. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "card.h"
#include "cuda.h"

/* Devices */

CUresult cuInit(unsigned flags) { return card_count() ? OK : NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_12_8; return OK; }
CUresult cuDeviceGetCount(int *count) { *count = card_count(); return OK; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return OK; }
CUresult cuDeviceTotalMem(size_t *size, CUdevice device) { *size = card_total(); return OK; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice from, CUdevice to) { *can = 0; return OK; }

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  snprintf(name, size, "Dry GPU");
  return OK;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
  snprintf(id, size, "0000:00:%02d.0", 4 + device);
  return OK;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = card_attribute(attribute);
  return OK;
}

/* Contexts */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  void *before = card_context();
  card_select(device);
  *context = card_context();
  int fits = card_free() >= 0;
  card_set_context(before);
  return fits ? OK : OUT_OF_MEMORY;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = *active = 0;
  return OK;
}

CUresult cuCtxSetCurrent(CUcontext context) { card_set_context(context); return OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = card_context(); return OK; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = card_current(); return OK; }
CUresult cuCtxGetStreamPriorityRange(int *least, int *most) { *least = *most = 0; return OK; }

/* Memory */

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  *free = card_free();
  *total = card_total();
  return OK;
}

CUresult cuMemAlloc(CUdeviceptr *at, size_t size) { return card_allocate((void **)at, size); }
CUresult cuMemFree(CUdeviceptr at) { return card_release((void *)at); }
CUresult cuMemAddressFree(CUdeviceptr at, size_t size) { return card_release((void *)at); }
CUresult cuMemFreeHost(void *pointer) { free(pointer); return OK; }

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
  return posix_memalign(pointer, 4096, size) ? OUT_OF_MEMORY : OK;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  *size = 2 << 20;
  return OK;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  return (long)size > card_free() ? OUT_OF_MEMORY : new_handle(handle);
}

CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr near,
                             unsigned long long flags) {
  return card_allocate((void **)at, size);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr at) {
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) *(void **)value = card_context();
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int *)value = CU_MEMORYTYPE_DEVICE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = card_current();
  return OK;
}

/* Copies */

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  return card_copy((void *)to, from, size, TO_CARD);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  return card_copy(to, (void *)from, size, TO_HOST);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  return cuMemcpyHtoD(to, from, size);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyDtoH(to, from, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return card_copy((void *)to, (void *)from, size, ON_CARD);
}

/* Streams and events. Everything has finished by the time a call returns. */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return new_handle(stream); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { return new_handle(event); }
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) { *ms = 1; return OK; }

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  return new_handle(stream);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return OK;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  function(argument);
  return OK;
}

/* Kernels */

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return new_handle(module); }
CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) { return new_handle(module); }

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
  for (unsigned i = 0; i < count; i++) {
    int is_log_size = options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
                      options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
    if (is_log_size) values[i] = 0;
  }
  return new_handle(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return new_handle(function);
}

/* XLA's constants live here, outside TensorFlow's allocator. */
CUresult cuModuleGetGlobal(CUdeviceptr *at, size_t *size, CUmodule module, const char *name) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *size = 8 << 20;
  *at = (CUdeviceptr)mmap(NULL, *size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return OK;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return OK;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared) {
  *blocks = 1;
  return OK;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **arguments, void **extra) {
  return card_launch();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
  return card_launch();
}

/* Errors */

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR";
  return OK;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "error";
  return OK;
}
