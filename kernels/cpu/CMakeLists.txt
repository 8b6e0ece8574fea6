cistern_library(cistern_cpu_backend
  SOURCES cpu_backend.cc elementwise.cc gloo_communicator.cc kernel_choice.cc thread_pool.cc
          attention/attention.cc attention/attention_segment.cc matmul/amx_matmul.cc
          matmul/matmul.cc matmul/pair_matmul.cc matmul/vector_matmul.cc
          matmul/quantized/integer_matmul.cc matmul/quantized/quant_panels.cc
          matmul/quantized/widening_matmul.cc sampling/draw.cc
          sampling/logit_summary.cc sampling/masking.cc sampling/sampling.cc sampling/scoring.cc
  DEPS absl::function_ref cistern_common ${GLOO_LIBRARY} hwy::hwy)

# Kernels are compiled for AVX-512, AVX2 and Highway's portable 128-bit vectors, or on Arm for NEON.
# SVE's vectors have no size, so they cannot form a register tile. Highway would turn the portable
# vectors off before GCC 12.3, for a bug (106322) that was reported on i386, armel, MIPS and PowerPC.
target_compile_definitions(cistern_cpu_backend PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)"
  HWY_BROKEN_EMU128=0)
