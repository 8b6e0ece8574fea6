# XGrammar takes minutes to compile, so a sanitized build leaves it out.
if(NOT CISTERN_SANITIZE)
  include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)
endif()

add_subdirectory(pieces)
