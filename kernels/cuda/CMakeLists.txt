# cuda_kernels(name files...)
# As on the CPU, only the fusing that the kernels spell out is allowed. A kernel with a stack would
# make the driver allocate at its launch, so that fails the build, and so does a spill.
function(cuda_kernels name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE
    -fmad=false -Xptxas=--warn-on-local-memory-usage,--warn-on-spills,--warning-as-error)
endfunction()

cuda_kernels(cistern_cuda_kernels
  norms.cu overlap.cu positions.cu rows.cu attention/merge_pieces.cu attention/plain_attention.cu
  attention/portable_attention.cu matmul/few_rows.cu quantized/fused_product.cu
  quantized/packed_rows.cu ranks/ranks.cu sampling/sampling.cu)

# CMake 3.25 has no name for this architecture.
cuda_kernels(cistern_hopper_kernels
  attention/hopper_attention.cu matmul/hopper_matmul.cu)
set_target_properties(cistern_hopper_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(cistern_hopper_kernels PRIVATE -gencode=arch=compute_90a,code=sm_90a)

cistern_library(cistern_cuda_backend
  SOURCES calls.cc cuda_arena.cc cuda_backend.cc gpu.cc gpu_setup.cc library_memory.cc probe.cc
          staging.cc step_queue.cc attention/attention.cc attention/attention_check.cc
          attention/context_cuts.cc attention/kv_codes_check.cc matmul/matmul.cc
          matmul/multiplier.cc
          quantized/quantized_check.cc quantized/quantized_matrices.cc
          quantized/quantized_products.cc
          $<TARGET_OBJECTS:cistern_cuda_kernels> $<TARGET_OBJECTS:cistern_hopper_kernels>
  DEPS absl::function_ref cistern_model_spec CUDA::cublasLt CUDA::cudart ${CMAKE_DL_LIBS})

cistern_library(cistern_without_nccl SOURCES ranks/without_nccl.cc DEPS cistern_common CUDA::toolkit)
if(NCCL_INCLUDE_DIR)
  target_sources(cistern_cuda_backend PRIVATE ranks/nccl_communicator.cc)
  target_include_directories(cistern_cuda_backend SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  target_link_libraries(cistern_cuda_backend PRIVATE cistern_without_nccl)
endif()
