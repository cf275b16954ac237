// probe NAME: one warp runs one primitive of ptx.cuh. It reads 512 words from stdin and writes 128 to stdout, four for
// each lane. The same source is built for the emulator and for the GPU, and both must give the same tests' answers.
#include <cstdio>
#include <cstring>
#include <ptx.cuh>

using namespace chvit::ptx;

struct Memory {
  uint32_t in[512], out[128];
};

enum Primitive { kCopy, kLoad, kLoadTransposed, kMma, kPack, kUnpack, kExp2 };

template <Primitive kPrimitive, class T = Float16>
__global__ void probe(Memory* memory) {
  const int lane = threadIdx.x;
  const uint32_t* in = memory->in + 16 * lane;
  uint4* shared = reinterpret_cast<uint4*>(shared_memory());
  uint32_t out[4] = {};
  if (kPrimitive == kCopy) {  // two groups: half of the result is read after the first, from another lane's copy
    copy_async(shared + lane, in);
    commit_copies();
    copy_async(shared + 32 + lane, in + 4);
    commit_copies();
    wait_copies<1>();
    __syncwarp();
    out[0] = shared[31 - lane].x, out[1] = shared[31 - lane].w;
    wait_copies<0>();
    __syncwarp();
    out[2] = shared[63 - lane].x, out[3] = shared[63 - lane].w;
  } else if (kPrimitive == kLoad || kPrimitive == kLoadTransposed) {  // in[0..3] is row `lane`; in[4] the row to point at
    shared[lane] = {in[0], in[1], in[2], in[3]};
    __syncwarp();
    kPrimitive == kLoad ? load_matrices(out, shared + in[4]) : load_matrices_transposed(out, shared + in[4]);
  } else if (kPrimitive == kMma) {
    const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
    float c[4];
    for (int i = 0; i < 4; ++i) c[i] = __uint_as_float(in[6 + i]);
    mma(T{}, c, a, in[4], in[5]);
    for (int i = 0; i < 4; ++i) out[i] = __float_as_uint(c[i]);
  } else {
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack(T{}, in[i / 2]);
      if (kPrimitive == kPack) out[i] = pack(T{}, __uint_as_float(in[2 * i]), __uint_as_float(in[2 * i + 1]));
      if (kPrimitive == kUnpack) out[i] = __float_as_uint(i % 2 ? pair.y : pair.x);
      if (kPrimitive == kExp2) out[i] = __float_as_uint(chvit::ptx::exp2(__uint_as_float(in[i])));
    }
  }
  for (int i = 0; i < 4; ++i) memory->out[4 * lane + i] = out[i];
}

int main(int, char** argv) {
  const struct {
    const char* name;
    void (*kernel)(Memory*);
  } probes[] = {
      {"copy", probe<kCopy>},             {"exp2", probe<kExp2>},
      {"load", probe<kLoad>},             {"load_transposed", probe<kLoadTransposed>},
      {"mma_float16", probe<kMma>},       {"mma_bfloat16", probe<kMma, BFloat16>},
      {"pack_float16", probe<kPack>},     {"pack_bfloat16", probe<kPack, BFloat16>},
      {"unpack_float16", probe<kUnpack>}, {"unpack_bfloat16", probe<kUnpack, BFloat16>},
  };
  Memory host = {};
  void* device = nullptr;
  void* arguments[] = {&device};
  if (fread(host.in, sizeof host.in, 1, stdin) != 1) return 1;
  for (const auto& entry : probes) {
    if (strcmp(entry.name, argv[1])) continue;
    cudaError_t status = cudaMalloc(&device, sizeof host);
    if (!status) status = cudaMemcpy(device, &host, sizeof host, cudaMemcpyHostToDevice);
    if (!status) status = cudaLaunchKernel(entry.kernel, dim3(1), dim3(32), arguments, 1024, nullptr);
    if (!status) status = cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost);
    if (status) return fprintf(stderr, "%s\n", cudaGetErrorString(status)), 1;
    return fwrite(host.out, sizeof host.out, 1, stdout) != 1;
  }
  return fprintf(stderr, "no probe is called %s\n", argv[1]), 1;
}
