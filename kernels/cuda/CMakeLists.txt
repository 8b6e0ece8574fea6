add_library(cistern_cuda_kernels OBJECT
  attention.cu norms.cu plain_attention.cu positions.cu ranks.cu rows.cu sampling.cu)
target_include_directories(cistern_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})

# As on the CPU, only the fusing that the kernels spell out is allowed. A kernel with a stack would
# make the driver allocate at its launch, so that fails the build, and so does a spill.
target_compile_options(cistern_cuda_kernels PRIVATE
  -fmad=false -Xptxas=--warn-on-local-memory-usage,--warn-on-spills,--warning-as-error)

cistern_library(cistern_cuda_backend
  SOURCES attention_check.cc calls.cc cuda_arena.cc cuda_backend.cc gpu.cc matmul.cc staging.cc
          step_queue.cc $<TARGET_OBJECTS:cistern_cuda_kernels>
  DEPS absl::function_ref cistern_model_spec CUDA::cublasLt CUDA::cudart)

cistern_library(cistern_without_nccl SOURCES without_nccl.cc DEPS cistern_common CUDA::toolkit)
if(NCCL_INCLUDE_DIR)
  target_sources(cistern_cuda_backend PRIVATE nccl_communicator.cc)
  target_include_directories(cistern_cuda_backend SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(cistern_cuda_backend PRIVATE ${CMAKE_DL_LIBS})
else()
  target_link_libraries(cistern_cuda_backend PRIVATE cistern_without_nccl)
endif()
