// Compiled once for each instruction set, with CHVIT_SET as the name of its table.
#include "kernels.h"

#include "attention.h"
#include "rows.h"

namespace chvit::cpu {

const Kernels CHVIT_SET{walk<Forward>, walk<Backward>, gelu_forward, gelu_backward, norm_forward, norm_backward};

}  // namespace chvit::cpu
