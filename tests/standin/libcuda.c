/* A stand-in for the CUDA driver that keeps "device" memory on the host and hands launches to a callback.
 * It exercises our side of each call: argument order and packing, context discipline and clean-up.
 * It proves nothing about a GPU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEEDS_CONTEXT if (depth < 1) return 201

typedef int (*Launch)(char const* image, unsigned x, unsigned y, void** parameters, void** extra);
Launch standin_launch;
int standin_live;      /* allocations, streams, modules, graphs and context references not yet released */
int standin_capturing;
int standin_graph_launches;
int standin_bytes_uploaded;
void (*standin_replay)(void* graph);
void* standin_graph;
static __thread int depth;

static int setting(char const* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int take(void** handle, size_t size) { NEEDS_CONTEXT; ++standin_live; *handle = calloc(1, size); return 0; }
static int give(void* handle) { NEEDS_CONTEXT; --standin_live; free(handle); return 0; }

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Stand-in"); return 0; }
int cuDeviceTotalMem(size_t* bytes, int device) { *bytes = (size_t)8 << 30; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? setting("STANDIN_ARCH", 87) / 10 : setting("STANDIN_ARCH", 87) % 10;
  return 0;
}
int cuDevicePrimaryCtxRetain(void** context, int device) { ++standin_live; *context = &standin_live; return 0; }
int cuDevicePrimaryCtxRelease(int device) { --standin_live; return 0; }
int cuCtxPushCurrent(void* context) { ++depth; return 0; }
int cuCtxPopCurrent(void** context) { NEEDS_CONTEXT; --depth; return 0; }
int cuCtxGetId(void* context, unsigned long long* id) { NEEDS_CONTEXT; *id = 1; return 0; }
int cuCtxGetDevice(int* device) { NEEDS_CONTEXT; *device = 0; return 0; }
int cuCtxSynchronize(void) { NEEDS_CONTEXT; return 0; }
int cuStreamCreate(void** stream, unsigned flags) { return take(stream, 1); }
int cuStreamDestroy(void* stream) { return give(stream); }
int cuStreamSynchronize(void* stream) { NEEDS_CONTEXT; return standin_capturing ? 900 : 0; }
int cuMemAlloc(void** memory, size_t size) { return size > setting("STANDIN_MEMORY", 1 << 30) ? 2 : take(memory, size); }
int cuMemFree(void* memory) { return give(memory); }
int cuMemAllocHost(void** memory, size_t size) { return take(memory, size); }
int cuMemFreeHost(void* memory) { return give(memory); }
int cuMemcpyHtoDAsync(void* to, void* from, size_t size, void* stream) {
  NEEDS_CONTEXT;
  standin_bytes_uploaded += size;
  memcpy(to, from, size);
  return 0;
}
int cuMemcpyDtoHAsync(void* to, void* from, size_t size, void* stream) { NEEDS_CONTEXT; memcpy(to, from, size); return 0; }

/* Cubins are refused, as by a driver that is too old for them, so a module is the PTX of its kernel. */
int cuModuleLoadData(void** module, char const* image) {
  if (image[0] == 0x7f) return 209;
  int error = take(module, strlen(image) + 1);
  if (!error) strcpy(*module, image);
  return error;
}
int cuModuleUnload(void* module) { return give(module); }
int cuModuleGetFunction(void** function, void* module, char const* name) {
  *function = module;
  return strstr(module, name) ? 0 : 500;
}
int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned rows, unsigned planes,
                   unsigned shared, void* stream, void** parameters, void** extra) {
  NEEDS_CONTEXT;
  return threads == 128 && z * rows * planes == 1 ? standin_launch(function, x, y, parameters, extra) : 1;
}

int cuStreamBeginCapture(void* stream, int mode) { standin_capturing = 1; return take(&standin_graph, 1); }
int cuStreamEndCapture(void* stream, void** graph) { standin_capturing = 0; *graph = standin_graph; return 0; }
int cuGraphDestroy(void* graph) { return give(graph); }
int cuGraphInstantiateWithFlags(void*** runnable, void* graph, unsigned long long flags) {
  int error = take((void**)runnable, sizeof graph);
  if (!error) **runnable = graph;
  return error;
}
int cuGraphExecDestroy(void* runnable) { return give(runnable); }
int cuGraphLaunch(void** runnable, void* stream) { NEEDS_CONTEXT; ++standin_graph_launches; standin_replay(*runnable); return 0; }

/* pycuda links against the driver, under the versioned names that cuda.h gives these calls. */
#define VERSION_2(name) int name##_v2() __attribute__((alias(#name)));
VERSION_2(cuDeviceTotalMem) VERSION_2(cuDevicePrimaryCtxRelease) VERSION_2(cuCtxPushCurrent) VERSION_2(cuCtxPopCurrent)
VERSION_2(cuStreamDestroy) VERSION_2(cuMemAlloc) VERSION_2(cuMemFree)
VERSION_2(cuMemcpyHtoDAsync) VERSION_2(cuMemcpyDtoHAsync)
int cuDeviceComputeCapability(int* major, int* minor, int device) {
  return cuDeviceGetAttribute(major, 75, device) | cuDeviceGetAttribute(minor, 76, device);
}
int cuCtxDetach(void* context) { --standin_live; return 0; }
int cuMemHostAlloc(void** memory, size_t size, unsigned flags) { return take(memory, size); }
int cuModuleLoadDataEx(void** module, char const* image, unsigned count, int* options, void** values) {
  for (unsigned k = 0; k < count; ++k) {
    if (options[k] == 4 || options[k] == 6) values[k] = 0; /* the lengths of the two logs */
  }
  return cuModuleLoadData(module, image);
}
int cuGetErrorString(int error, char const** text) { *text = "stand-in error"; return 0; }

int cuGetProcAddress_v2(char const* name, void** function, int version, unsigned long long flags, int* status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}
