# What `cpack` makes in build/packages: a Debian package for each component of install.cmake.

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_CONTACT "The Cistern authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference server that takes all its memory at start-up")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)

# Left to itself, CPack ignores the settings of a component that is the only one.
set(CPACK_COMPONENTS_ALL base)
set(CPACK_DEBIAN_BASE_PACKAGE_NAME cistern)
set(CPACK_DEBIAN_BASE_DESCRIPTION "The scheduler, its command line, the CPU worker and the grammar process.")
set(CPACK_DEBIAN_BASE_PACKAGE_DEPENDS ca-certificates)  # For the hub.

if(CISTERN_HAS_CUDA)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
  set(CPACK_DEBIAN_CUDA_PACKAGE_NAME cistern-cuda)
  set(CPACK_DEBIAN_CUDA_DESCRIPTION "The worker for NVIDIA GPUs.")
  # A worker speaks only its own release's protocol. NVIDIA's packages are named here because
  # dpkg-shlibdeps finds them only if the toolkit was installed from them.
  set(toolkit ${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS
      "cistern (= ${PROJECT_VERSION}), cuda-cudart-${toolkit}, libcublas-${toolkit}")
  set(CPACK_DEBIAN_CUDA_PACKAGE_RECOMMENDS libnccl2)
endif()

include(CPack)
