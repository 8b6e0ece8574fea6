# Compiler and linker settings for every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# A compiler that fuses a multiply and an add in one copy of a loop but not in another would make
# results depend on the batch, so only the fusing that the kernels spell out is allowed.
set(cxx_options -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -pthread)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${cxx_options}>")

# A switch over an enum must handle every value, so a new type cannot be forgotten anywhere.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>
                    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>)

# g++ 12 mistakes a long std::string's characters for its 16-byte inline buffer.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-stringop-overflow;-Wno-stringop-overread>")
endif()

# Kernels are compiled for AVX-512, AVX2 and Highway's portable 128-bit vectors, or on Arm for NEON.
# SVE's vectors have no size, so they cannot form a register tile. Highway would turn the portable
# vectors off before GCC 12.3, for a bug (106322) that was reported on i386, armel, MIPS and PowerPC.
set(CISTERN_HIGHWAY_DEFINITIONS
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)"
  HWY_BROKEN_EMU128=0)

if(CISTERN_FUZZ)
  set(CISTERN_SANITIZE address,undefined)
endif()

if(CISTERN_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
  add_compile_options(-fsanitize=${CISTERN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${CISTERN_SANITIZE})
  # The portable kernels are too slow to test under a sanitizer, so they are not compiled either.
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_compile_definitions(HWY_BASELINE_TARGETS=HWY_AVX2)
  endif()
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # Without the last two settings, ccache gives up on precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

find_program(MOLD mold)
if(MOLD AND NOT CISTERN_SANITIZE)
  add_link_options(-fuse-ld=mold)
endif()
add_link_options(-Wl,--as-needed)
