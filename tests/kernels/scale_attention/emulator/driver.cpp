// driver DTYPE PATCHES HEADS QUERIES KEYS HEAD_SIZE SCALE, then four numbers for each of the 4 (forward) or 7 (backward)
// operands: its address modulo 16, and its three strides. Input rows come from stdin, and output rows go to stdout.
//
// Each operand is laid out with the strides given, and what lies around and between its rows is poisoned.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "scale_attention.h"

int main(int argc, char** argv) {
  using namespace chvit;
  constexpr int64_t kMoat = 4096;
  const Dtype dtype = !strcmp(argv[1], "float32")   ? Dtype::kFloat32
                      : !strcmp(argv[1], "float16") ? Dtype::kFloat16
                                                    : Dtype::kBFloat16;
  const Shape shape{atoll(argv[2]), atoi(argv[3]), atoi(argv[4]), atoi(argv[5]), atoi(argv[6]), dtype};
  const int64_t row_bytes = shape.head_size * (dtype == Dtype::kFloat32 ? 4 : 2);
  const int count = (argc - 8) / 4, inputs = count == 4 ? 3 : 4;
  const bool is_query[] = {true, false, false, true, true, false, false};

  std::vector<Operand> o;
  std::vector<char*> outputs;
  for (int i = 0; i < count; ++i) {
    char** numbers = argv + 8 + 4 * i;
    const int64_t patch = atoll(numbers[1]), token = atoll(numbers[2]), head = atoll(numbers[3]);
    const int tokens = is_query[i] ? shape.queries : shape.keys;
    const int64_t extent = (shape.patches - 1) * patch + (tokens - 1) * token + (shape.heads - 1) * head + row_bytes;
    void* memory = mmap(0, extent + 3 * kMoat, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return perror("mmap"), 1;
    o.push_back({static_cast<char*>(memory) + kMoat + atoi(numbers[0]), patch, token, head});

    std::vector<char*> rows;
    for (int64_t p = 0; p < shape.patches; ++p) {
      for (int t = 0; t < tokens; ++t) {
        for (int h = 0; h < shape.heads; ++h) rows.push_back(o[i].data + p * patch + t * token + h * head);
      }
    }
    for (char* row : rows) ASAN_POISON_MEMORY_REGION(row - kMoat, row_bytes + 2 * kMoat);
    for (char* row : rows) {
      ASAN_UNPOISON_MEMORY_REGION(row, row_bytes);
      if (i >= inputs) {
        outputs.push_back(static_cast<char*>(memset(row, 0xff, row_bytes)));
      } else if (fread(row, row_bytes, 1, stdin) != 1) {
        return fputs("too little input\n", stderr), 1;
      }
    }
  }
  try {
    if (count == 4) launch(Forward{o[0], o[1], o[2], o[3]}, shape, atof(argv[7]), 0, nullptr);
    if (count == 7) launch(Backward{o[0], o[1], o[2], o[3], o[4], o[5], o[6]}, shape, atof(argv[7]), 0, nullptr);
  } catch (const std::exception& error) {
    return fprintf(stderr, "%s\n", error.what()), 1;
  }
  for (const char* row : outputs) fwrite(row, row_bytes, 1, stdout);
}
