// Launches the Triton kernels that were compiled ahead of time. It needs no CUDA or TensorRT header, and finds
// the driver at run time.
//
// Tensors are dense and on the GPU; maps are (B, H, W, C). A CUDA context has to be current. Each function
// returns 0, or the driver's error code.
#pragma once

#include <cstddef>
#include <cstdint>

#define REID_API extern "C" __attribute__((visibility("default")))

enum ReidType : int32_t { kReidFloat32 = 0, kReidFloat16 = 1 };

struct ReidMap {
  void const* data;
  int32_t height, width, channels;
};

// u, v and t are (B, N, D); c and out are (B, D); q is (D).
REID_API size_t reid_nca_workspace(int32_t B, int32_t N);
REID_API int reid_nca(ReidType type, void const* u, void const* v, void const* t, void const* c, void const* q,
                      void* out, void* workspace, int32_t B, int32_t N, int32_t D, void* stream);

// c, s and out are (B, D); theta is (B, 2); infrared is (B).
REID_API int reid_mda(ReidType type, void const* c, void const* s, void const* theta, int32_t const* infrared,
                      void* out, int32_t B, int32_t D, void* stream);

// out = [S(a) ; b], where S(a) has `channels` and b's height and width.
REID_API int reid_resize_concat(ReidType type, ReidMap const* a, ReidMap const* b, int32_t channels, void* out,
                                int32_t B, void* stream);

// out = x + S(a) + S(b). b may be null.
REID_API int reid_resize_add(ReidType type, ReidMap const* x, ReidMap const* a, ReidMap const* b, void* out,
                             int32_t B, void* stream);
