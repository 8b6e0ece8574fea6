add_subdirectory(pieces)

# XGrammar takes a minute to compile, and the sanitizers cannot run within this program's limits. So
# a sanitized build uses the program of the plain build that it is in.
if(CISTERN_SANITIZE)
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  file(CREATE_LINK ../../bin/cistern-grammar ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/cistern-grammar SYMBOLIC)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

add_executable(cistern-grammar
  confinement.cc main.cc server.cc compile/compile_lane.cc compile/compiler.cc
  compile/packed_grammar.cc match/fiber.cc match/grammar_cache.cc match/heap_meter.cc
  match/matcher.cc match/request_table.cc match/suspect.cc)
target_link_libraries(cistern-grammar PRIVATE cistern_grammar_pieces cistern_grammar_protocol xgrammar)
cistern_use_headers(cistern-grammar cistern_headers)

# The libraries that are linked in ask for their notices to go with the program.
include(GNUInstallDirs)
install(TARGETS cistern-grammar COMPONENT base)
file(STRINGS ${xgrammar_source}/3rdparty/picojson/picojson.h picojson_licence LIMIT_COUNT 26)
list(JOIN picojson_licence "\n" picojson_licence)
file(CONFIGURE OUTPUT LICENSE.picojson CONTENT "${picojson_licence}\n" @ONLY)
install(FILES ${xgrammar_source}/LICENSE ${xgrammar_source}/NOTICE
              ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.picojson
        DESTINATION ${CMAKE_INSTALL_DOCDIR}/xgrammar COMPONENT base)
