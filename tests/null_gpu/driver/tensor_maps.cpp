// Tensor maps, which describe a tensor to the copy engine of sm_90 and later. The rules are those that cuda.h lists.
#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr int kFirstArchitecture = 90;
constexpr unsigned kAlignment = 16;
constexpr unsigned kMapAlignment = 64;
constexpr unsigned kMaxBoxSide = 256;
constexpr uint64_t kMaxSide = uint64_t{1} << 32;
constexpr uint64_t kStrideLimit = uint64_t{1} << 40;

unsigned element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return 8;
    default:
      return 4;
  }
}

unsigned max_row_bytes(CUtensorMapSwizzle swizzle) {
  switch (swizzle) {
    case CU_TENSOR_MAP_SWIZZLE_NONE:
      return UINT32_MAX;
    case CU_TENSOR_MAP_SWIZZLE_32B:
      return 32;
    case CU_TENSOR_MAP_SWIZZLE_64B:
      return 64;
    default:
      return 128;
  }
}

bool is_aligned(const void* pointer, unsigned bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

CUresult refuse(const char* rule) { return as_driver_result(break_rule(rule, cudaErrorInvalidValue)); }

}  // namespace
}  // namespace null_gpu

using namespace null_gpu;

// The innermost axis comes first, and has no entry in `strides`.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sides, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  count("tensor maps");
  if (architecture(current_device()) < kFirstArchitecture) {
    return refuse("a tensor map is made for a device that has none");
  }
  if (!is_aligned(map, kMapAlignment) || !is_aligned(address, kAlignment)) {
    return refuse("a tensor map or its tensor is misaligned");
  }
  for (unsigned axis = 0; axis < rank; axis++) {
    if (sides[axis] == 0 || sides[axis] > kMaxSide) {
      return refuse("a tensor map has an axis that is empty or too long");
    }
    if (box[axis] == 0 || box[axis] > kMaxBoxSide) {
      return refuse("a tensor map has a box that is empty or too large");
    }
    if (axis > 0 && (strides[axis - 1] % kAlignment != 0 || strides[axis - 1] >= kStrideLimit)) {
      return refuse("a tensor map has a stride that is misaligned or too long");
    }
  }
  unsigned row_bytes = box[0] * element_bytes(type);
  if (row_bytes % kAlignment != 0 || row_bytes > max_row_bytes(swizzle)) {
    return refuse("a tensor map has rows that are misaligned or wider than their swizzle");
  }
  return CUDA_SUCCESS;
}
