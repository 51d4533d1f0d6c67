/* cuBLAS, cuDNN and NVML. Every operation has one algorithm, which needs no workspace. */
#include <string.h>

#include "card.h"

#define CREATES(name) int name(void **handle) { return new_handle(handle); }
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cudnnCreate)
CREATES(cudnnCreateActivationDescriptor)
CREATES(cudnnCreateConvolutionDescriptor)
CREATES(cudnnCreateDropoutDescriptor)
CREATES(cudnnCreateFilterDescriptor)
CREATES(cudnnCreatePoolingDescriptor)
CREATES(cudnnCreateReduceTensorDescriptor)
CREATES(cudnnCreateRNNDataDescriptor)
CREATES(cudnnCreateRNNDescriptor)
CREATES(cudnnCreateTensorDescriptor)

/* cuBLAS 12.8 */

int cublasGetVersion_v2(void *handle, int *version) { *version = 120800; return OK; }
int cublasGetProperty(int part, int *value) { *value = (int[]){12, 8, 0}[part]; return OK; }
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return OK; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return OK; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
  memset(results, 0, 96); /* one cublasLtMatmulHeuristicResult_t */
  *count = 1;
  return OK;
}

/* cuDNN 9.20 */

size_t cudnnGetVersion(void) { return 92000; }
size_t cudnnGetCudartVersion(void) { return CUDA_12_8; }
int cudnnGetProperty(int part, int *value) { *value = (int[]){9, 20, 0}[part]; return OK; }
const char *cudnnGetErrorString(int error) { return "dry"; }
int cudnnBackendCreateDescriptor(int type, void **descriptor) { return new_handle(descriptor); }

/* From cudnnBackendAttributeName_t and cudnnBackendAttributeType_t. */
enum { KNOB_CHOICES = 302, ENGINE_COUNT = 802, KNOB_INFO = 1302, NUMERICAL_NOTE = 1303 };
enum { BEHAVIOR_NOTE = 1305, TYPE_INT64 = 3 };

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long wanted, long *count,
                             void *values) {
  int is_empty = name == KNOB_CHOICES || name == KNOB_INFO || name == NUMERICAL_NOTE ||
                 name == BEHAVIOR_NOTE;
  if (count) *count = !is_empty;
  if (values && wanted && type == TYPE_INT64) *(long *)values = name == ENGINE_COUNT;
  return OK;
}

/* NVML, which XLA asks about the bus. */

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(char *id, void **device) { return new_handle(device); }
int nvmlDeviceGetCurrPcieLinkGeneration(void *device, int *value) { *value = 3; return OK; }
int nvmlDeviceGetCurrPcieLinkWidth(void *device, int *value) { *value = 16; return OK; }
const char *nvmlErrorString(int error) { return "not supported"; }
