cistern_library(cistern_cpu_backend
  SOURCES cpu_backend.cc elementwise.cc gloo_communicator.cc kernel_choice.cc thread_pool.cc
          attention/attention.cc attention/attention_segment.cc attention/write_codes.cc
          matmul/amx_matmul.cc matmul/matmul.cc matmul/pair_matmul.cc matmul/vector_matmul.cc
          matmul/quantized/integer_matmul.cc matmul/quantized/quant_panels.cc
          matmul/quantized/unpack_panels.cc
          matmul/quantized/widening_matmul.cc sampling/draw.cc
          sampling/logit_summary.cc sampling/masking.cc sampling/sampling.cc sampling/scoring.cc
  DEPS absl::function_ref cistern_common ${GLOO_LIBRARY} hwy::hwy)

target_compile_definitions(cistern_cpu_backend PUBLIC ${CISTERN_HIGHWAY_DEFINITIONS})
